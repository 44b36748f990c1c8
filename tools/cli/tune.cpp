#include <fmt/format.h>

#include "commands.h"
#include "inputs.h"
#include "ops/edits.h"
#include "output.h"
#include "tuner/tuner.h"

namespace kiln::cli {
namespace {

void print_report(const std::string& bucket, const BucketReport& report) {
  if (!report.winner) {
    fmt::print("{}: not tuned: {}\n", bucket, report.failure);
  } else {
    fmt::print("{}: {} {}\n", bucket, report.candidates.empty() ? "kept" : "recorded",
               is_edited(*report.winner) ? config_changes(*report.winner, Json::object())
                                         : report.winner->dump());
  }
  for (const Candidate& candidate : report.candidates) {
    const std::string label = config_changes(candidate.config, report.candidates.front().config);
    if (candidate.result.passed()) {
      const bool won = report.winner && candidate.config == *report.winner;
      fmt::print("  {} {:8.1f} us  {}\n", won ? '*' : ' ', candidate.result.us, label);
    } else {
      fmt::print("{:17}{}  {}\n", "", label, first_line(describe(candidate.result)));
    }
  }
}

}  // namespace

Exit tune_command(const Options& options) {
  const std::unique_ptr<Operation> operation = read_operation(options);
  const Target target = gpu_target(options);
  cache::Store store = open_store(options);
  const std::vector<Bucket> buckets = operation->buckets();

  Json reports = Json::array();
  bool all_tuned = true;
  tune(*operation, target, options.device, store,
       {.budget = options.budget, .force = options.force, .limits = options.limits},
       [&](const BucketReport& report) {
         const std::string& name = buckets[report.bucket].name;
         all_tuned &= report.winner.has_value();
         reports.push_back({{"name", name},
                            {"config", report.winner.value_or(Json())},
                            {"failure", report.failure},
                            {"candidates", candidates_json(report.candidates)}});
         if (!options.json) print_report(name, report);
       });
  if (options.json) print_json({{"gpu", target.gpu}, {"buckets", reports}});
  return all_tuned ? Exit::kDone : Exit::kFailed;
}

}  // namespace kiln::cli
