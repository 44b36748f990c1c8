#include "deploy/shipped_records.h"

#include <fmt/ranges.h>

#include <cmath>

#include "ops/edits.h"
#include "runtime/serving_plan.h"
#include "tuner/trial.h"

namespace kiln {
namespace {

// Timings hold no more.
double four_digits(double value) { return std::stod(fmt::format("{:.4g}", value)); }

// The JSON merge patch that turns one flat config into another.
Json changes(const Config& from, const Config& to) {
  Json patch = Json::object();
  for (const auto& field : from.items()) {
    if (!to.contains(field.key())) patch[field.key()] = nullptr;
  }
  for (const auto& field : to.items()) {
    if (from.value(field.key(), Json()) != field.value()) patch[field.key()] = field.value();
  }
  return patch;
}

// What most candidates have, and so what the file leaves out.
Json usual_result() { return {{"outcome", Outcome::kPassed}, {"detail", ""}}; }

Json compact_candidates(const Json& candidates, const Config& winner) {
  Json compact = Json::array();
  for (const Json& candidate : candidates) {
    if (candidate.at("outcome").get<Outcome>() == Outcome::kNotRun) continue;
    Json& entry = compact.emplace_back(changes(usual_result(), candidate));
    entry["config"] = changes(winner, candidate.at("config"));
    for (Json& value : entry) {
      if (value.is_number_float()) value = four_digits(value);
    }
  }
  return compact;
}

Json whole_candidates(const Json& compact, const Config& winner) {
  Json candidates = Json::array();
  for (const Json& entry : compact) {
    Json& candidate = candidates.emplace_back(usual_result());
    candidate.emplace("worst_row_error", nullptr);  // as an infinite one is written
    candidate.update(entry);
    candidate["config"] = winner;
    candidate["config"].merge_patch(entry.at("config"));
  }
  return candidates;
}

bool is_current(const cache::TuningRecord& record, const Placement& placement) {
  return record.key.template_version == std::to_string(placement.operation->template_version());
}

}  // namespace

std::string format_records(std::span<const cache::TuningRecord> records) {
  std::vector<std::string> lines;
  for (const cache::TuningRecord& record : records) {
    const Config winner = Json::parse(record.config);
    const Json line = {{"descriptor", Json::parse(record.key.descriptor)},
                       {"bucket", record.key.bucket},
                       {"gpu", record.key.gpu},
                       {"sm_count", record.key.sm_count},
                       {"template_version", record.key.template_version},
                       {"config", winner},
                       {"us", four_digits(record.time_us)},
                       {"floor_us", four_digits(record.floor_us)},
                       {"compiler_version", record.compiler_version},
                       {"candidates", compact_candidates(Json::parse(record.candidates), winner)}};
    lines.push_back("\n" + line.dump());
  }
  return fmt::format("{{\"tunings\":[{}\n]}}\n", fmt::join(lines, ","));
}

std::vector<cache::TuningRecord> parse_records(std::string_view text) {
  const Json file = Json::parse(text);
  std::vector<cache::TuningRecord> records;
  for (const Json& line : file.at("tunings")) {
    records.push_back(
        {.key = {.descriptor = line.at("descriptor").dump(),
                 .bucket = line.at("bucket"),
                 .gpu = line.at("gpu"),
                 .sm_count = line.at("sm_count"),
                 .template_version = line.at("template_version")},
         .config = line.at("config").dump(),
         .time_us = line.at("us"),
         .floor_us = line.at("floor_us"),
         .candidates = whole_candidates(line.at("candidates"), line.at("config")).dump(),
         .compiler_version = line.at("compiler_version")});
  }
  return records;
}

std::vector<cache::TuningRecord> adoptable_records(std::span<const cache::TuningRecord> offered,
                                                   std::span<const Placement> placements,
                                                   const cache::Store& store) {
  std::vector<cache::TuningRecord> adoptable;
  for (const Placement& placement : placements) {
    if (placement.target.arch != kShippedArch) continue;
    const Operation& operation = *placement.operation;
    const std::string descriptor = operation.descriptor().dump();
    for (const cache::TuningRecord& record : offered) {
      if (record.key.descriptor != descriptor || !is_current(record, placement)) continue;
      if (store.find_tuning(record.key)) continue;
      const std::optional<Config> winner = legal_config(record, operation, placement.target);
      if (winner && compiler_versions(store, operation.kernels(*winner, placement.target),
                                      placement.target) == record.compiler_version) {
        adoptable.push_back(record);
      }
    }
  }
  return adoptable;
}

std::vector<cache::TuningRecord> shippable_records(std::span<const Placement> placements,
                                                   const cache::Store& store) {
  std::vector<cache::TuningRecord> records;
  for (const Placement& placement : placements) {
    if (placement.target.arch != kShippedArch) continue;
    const Operation& operation = *placement.operation;
    for (cache::TuningRecord& record : store.list_tunings(operation.descriptor().dump())) {
      if (!is_current(record, placement)) continue;
      const std::optional<Config> winner = legal_config(record, operation, placement.target);
      if (winner && !is_edited(*winner)) records.push_back(std::move(record));
    }
  }
  return records;
}

}  // namespace kiln
