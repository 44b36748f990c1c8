#include "reference/delta_rule_workload.h"

#include <algorithm>

namespace kiln::reference {

DeltaRuleWorkload parse_delta_rule_workload(const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(
      options, "delta_rule workload's options",
      {"q_starts", "state_slots", "padding", "has_state", "strided", "padded_tokens", "decays",
       "betas", "alike_keys", "drafts", "max_q_len", "scale"});
  constexpr Fields::Range kLengths{.min = 0, .max = 1 << 24};
  const StateWorkload batch = parse_state_workload(workload, fields);
  const int longest = batch.lengths.empty() ? 0 : std::ranges::max(batch.lengths);
  return {.batch = batch,
          .decays = fields.choice("decays", {"normal", "strongest", "weak", "none", "erratic"}),
          .betas = fields.choice("betas", {"normal", "full", "faint"}),
          .alike_keys = fields.boolean("alike_keys", false),
          .drafts = fields.integer("drafts", kLengths, 0),
          .max_q_len = fields.integer("max_q_len", kLengths, longest),
          .scale = static_cast<float>(fields.number("scale", 0, 1e3, 0))};
}

std::vector<Json> delta_rule_edge_workloads(const delta_rule::Descriptor& descriptor) {
  const auto named = [](const char* name, const std::vector<int>& lengths,
                        const char* options = "{}") {
    return state_workload(name, lengths, Json::parse(options));
  };
  const std::vector<int> ragged = {63, 0, 65, 1, 300, 5};
  // More items than a GPU has SMs.
  std::vector<int> many(300 / descriptor.value_heads + 2);
  for (std::size_t i = 0; i < many.size(); ++i) many[i] = 17 + static_cast<int>(i * 37 % 150);

  std::vector<Json> workloads = {
      named("one-decode", {1}, R"({"q_starts": true})"),
      named("decodes", {1, 1, 1, 1, 1}, R"({"state_slots": false, "has_state": "bool"})"),
      named("many-decodes", std::vector(2 * many.size(), 1), R"({"padding": true})"),
      named("first-tokens", {1, 1, 2, 2, 3, 3, 0, 0}, R"({"has_state": "int32"})"),
      named("one-prompt", {700}, R"({"has_state": "bool", "max_q_len": 0})"),
      named("no-requests", {}),
      named("no-tokens", {0, 0, 0}, R"({"has_state": "bool"})"),
      named("chunk-edges", {15, 16, 17, 31, 32, 33, 127, 128, 129, 257},
            R"({"has_state": "bool"})"),
      named("graph-padding", {1, 50, 40, 1, 3, 90, 0, 0, 0},
            R"({"padding": true, "padded_tokens": 21, "max_q_len": 0})"),
      named("wrong-max-q-len", {1, 70, 2}, R"({"max_q_len": 1})"),
      named("strided-custom-scale", ragged, R"({"strided": true, "scale": 0.5})"),
      named("strongest-decay", ragged, R"({"decays": "strongest"})"),
      named("erratic-decay", ragged, R"({"decays": "erratic"})"),
      named("no-decay", {1500, 9}, R"({"decays": "none"})"),
      named("alike-keys", {400, 9}, R"({"decays": "weak", "betas": "full", "alike_keys": true})"),
      named("many-prompts", many, R"({"has_state": "bool"})"),
  };
  if (descriptor.draft_tokens > 0) {
    workloads.push_back(named("drafts", {8, 1, 2, 0, 4, 2, 3, 0, 8, 0, 5, 6, 1, 7},
                              R"({"drafts": 7, "has_state": "bool"})"));
    workloads.push_back(named("drafts-without-tokens", {0, 0, 0, 0, 0, 0}, R"({"drafts": 7})"));
    workloads.push_back(named("drafts-among-prompts", {4, 50, 4, 90, 0, 33, 4, 20},
                              R"({"drafts": 7, "strided": true})"));
  }
  return workloads;
}

}  // namespace kiln::reference
