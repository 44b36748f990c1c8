#include "render/render.h"

#include <fmt/ranges.h>

#include <set>

#include "commands.h"
#include "inputs.h"
#include "output.h"
#include "runtime/serving_plan.h"
#include "support/error.h"

namespace kiln::cli {
namespace {

std::vector<KernelSpec> chosen_specs(const Operation& operation, const Options& options) {
  const Target target = compile_target(options);
  if (!options.config.empty())
    return operation.kernels(given_config(operation, options, target), target);
  const ServingPlan plan = plan_serving(open_store(options), operation, target);
  if (options.bucket.empty()) return plan.specs;
  return operation.kernels(plan.configs[named_bucket(operation, options)], target);
}

}  // namespace

Exit render_command(const Options& options) {
  std::set<std::string> entries;
  std::set<std::string> sources;
  Json kernels = Json::array();
  for (const KernelSpec& spec : chosen_specs(*read_operation(options), options)) {
    entries.insert(spec.entry);
    if (!options.kernel.empty() && spec.entry != options.kernel) continue;
    const auto [source, is_new] = sources.insert(render(spec));
    if (!is_new) continue;
    kernels.push_back({{"entry", spec.entry}, {"source", *source}});
    if (!options.json) fmt::print("// ==== {} ====\n{}\n", spec.entry, *source);
  }
  if (kernels.empty()) {
    fail(KILN_INVALID_ARGUMENT, "--kernel is \"{}\"; use one of {}", options.kernel,
         fmt::join(entries, ", "));
  }
  if (options.json) print_json({{"kernels", kernels}});
  return Exit::kDone;
}

}  // namespace kiln::cli
