#include "reference/mamba_workload.h"

#include <algorithm>

namespace kiln::reference {

MambaWorkload parse_mamba_workload(const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "mamba workload's options",
                      {"q_starts", "state_slots", "padding", "has_state", "strided",
                       "padded_tokens", "decay", "bare", "limited", "float_norm", "max_q_len"});
  MambaWorkload parsed{.batch = parse_state_workload(workload, fields),
                       .decay = fields.choice("decay", {"typical", "weak", "strong", "erratic"}),
                       .bare = fields.boolean("bare", false),
                       .limited = fields.boolean("limited", false),
                       .float_norm = fields.boolean("float_norm", false)};
  const std::vector<int>& lengths = parsed.batch.lengths;
  const int longest = lengths.empty() || !options.empty() ? 0 : std::ranges::max(lengths);
  parsed.max_q_len = fields.integer("max_q_len", {.min = 0, .max = 1 << 24}, longest);
  return parsed;
}

std::vector<Json> mamba_edge_workloads() {
  const std::vector<int> ragged = {1, 63, 0, 65, 2, 8, 9, 0, 64, 128, 17, 1};
  const std::vector<int> steps(11, 1);
  // More requests than a warp looks at together lie before and between the prompts.
  std::vector<int> sparse(80, 0);
  sparse[3] = sparse[50] = 1;
  sparse[35] = sparse[79] = 40;
  // With few heads, spans start within requests and between them.
  const std::vector<int> lengthy = {700, 3, 321, 1024, 40, 1500};
  return {
      state_workload("1-token", {1}),
      state_workload("no-requests", {}),
      state_workload("no-tokens", {0, 0}),
      state_workload("steps", steps, {{"padding", true}, {"has_state", "bool"}, {"strided", true}}),
      state_workload("short", {4, 0, 8, 1, 3}, {{"max_q_len", 8}, {"limited", true}}),
      state_workload("1-prompt", {200}, {{"state_slots", false}, {"bare", true}}),
      state_workload("1-token-in-padding", {1}, {{"padded_tokens", 20}}),
      state_workload("ragged", ragged, {{"has_state", "bool"}, {"float_norm", true}}),
      state_workload("wrong-hint", {30, 1, 70}, {{"max_q_len", 1}}),
      state_workload("sparse", sparse, {{"max_q_len", 40}}),
      state_workload(
          "padded", ragged,
          {{"padding", true}, {"padded_tokens", 40}, {"strided", true}, {"has_state", "int32"}}),
      state_workload("strong", {63, 0, 65, 1}, {{"decay", "strong"}}),
      state_workload("erratic", {300, 5, 90}, {{"decay", "erratic"}}),
      state_workload("limited", {150, 1}, {{"decay", "erratic"}, {"limited", true}}),
      state_workload("lengthy", lengthy, {{"decay", "weak"}, {"has_state", "bool"}}),
      state_workload("whole-prompts", {90, 130, 1, 20, 9, 0, 125, 64, 128, 11, 100},
                     {{"max_q_len", 130}, {"has_state", "bool"}, {"padded_tokens", 10}}),
      state_workload("whole-by-wrong-hint", {12, 400, 30, 1, 200}, {{"max_q_len", 20}}),
      state_workload("1-lengthy", {2500}, {{"padded_tokens", 300}}),
  };
}

}  // namespace kiln::reference
