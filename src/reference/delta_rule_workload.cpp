#include "reference/delta_rule_workload.h"

#include <algorithm>
#include <numeric>

#include "descriptor/fields.h"
#include "support/error.h"

namespace kiln::reference {
namespace {

constexpr int kMaxTotal = 1 << 24;
constexpr Fields::Range kLengths{.min = 0, .max = kMaxTotal};

std::vector<int> parse_lengths(const Json& workload) {
  const auto batch = workload.find("batch");
  if (batch == workload.end() || !batch->is_array()) {
    fail(KILN_INVALID_ARGUMENT,
         R"(a delta_rule workload needs a "batch", as in [{{"count": 8, "q": 1024}}])");
  }
  std::vector<int> lengths;
  std::int64_t total = 0;
  for (const Json& entry : *batch) {
    const Fields fields(entry, "batch entry", {"count", "q"});
    const int count = fields.integer("count", kLengths, 1);
    const int length = fields.integer("q", kLengths);
    total += std::int64_t{count} * std::max(length, 1);
    if (total > kMaxTotal) {
      fail(KILN_INVALID_ARGUMENT, "\"batch\" holds over {} tokens; shorten it", kMaxTotal);
    }
    lengths.insert(lengths.end(), count, length);
  }
  return lengths;
}

Json named(const char* name, const std::vector<int>& lengths, const char* options = "{}") {
  Json batch = Json::array();
  for (const int length : lengths) batch.push_back({{"q", length}});
  return {{"name", name}, {"batch", batch}, {"options", Json::parse(options)}};
}

}  // namespace

Limits DeltaRuleWorkload::limits() const {
  return {.max_tokens = std::reduce(lengths.begin(), lengths.end(), padded_tokens),
          .max_requests = std::ssize(lengths)};
}

DeltaRuleWorkload parse_delta_rule_workload(const Json& workload) {
  std::vector<int> lengths = parse_lengths(workload);
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "delta_rule workload's options",
                      {"decays", "betas", "alike_keys", "states", "strided", "padding", "implicit",
                       "padded_tokens", "drafts", "max_q_len", "scale"});
  DeltaRuleWorkload parsed{
      .lengths = std::move(lengths),
      .decays = fields.choice("decays", {"normal", "strongest", "weak", "none", "erratic"}),
      .betas = fields.choice("betas", {"normal", "full", "faint"}),
      .alike_keys = fields.boolean("alike_keys", false),
      .states = fields.choice("states", {"all", "some", "none"}),
      .strided = fields.boolean("strided", false),
      .padding = fields.boolean("padding", false),
      .implicit = fields.boolean("implicit", false),
      .padded_tokens = fields.integer("padded_tokens", kLengths, 0),
      .drafts = fields.integer("drafts", kLengths, 0),
      .max_q_len = fields.integer("max_q_len", {.min = -1, .max = kMaxTotal}, -1),
      .scale = static_cast<float>(fields.number("scale", 0, 1e3, 0))};
  if (parsed.implicit && (parsed.padding || parsed.padded_tokens > 0 ||
                          std::ranges::any_of(parsed.lengths, [](int q) { return q != 1; }))) {
    fields.invalid("implicit", "it needs requests of one token each, and no padding");
  }
  return parsed;
}

std::vector<Json> delta_rule_edge_workloads(const delta_rule::Descriptor& descriptor) {
  const std::vector<int> ragged = {63, 0, 65, 1, 300, 5};
  std::vector<Json> workloads = {
      named("one-decode", {1}),
      named("implicit-decodes", {1, 1, 1, 1, 1}, R"({"implicit": true, "states": "some"})"),
      named("first-tokens", {1, 2, 3, 0}, R"({"states": "none"})"),
      named("one-prompt", {700}, R"({"states": "none", "max_q_len": 0})"),
      named("no-requests", {}),
      named("no-tokens", {0, 0, 0}, R"({"states": "some"})"),
      named("chunk-edges", {15, 16, 17, 31, 32, 33, 127, 128, 129, 257}, R"({"states": "some"})"),
      named("graph-padding", {1, 40, 1, 1, 3, 90, 0, 0, 0},
            R"({"padding": true, "padded_tokens": 21, "max_q_len": 0})"),
      named("wrong-max-q-len", {1, 70, 2}, R"({"max_q_len": 1})"),
      named("strided-custom-scale", ragged, R"({"strided": true, "scale": 0.5})"),
      named("strongest-decay", ragged, R"({"decays": "strongest"})"),
      named("erratic-decay", ragged, R"({"decays": "erratic"})"),
      named("no-decay", {1500, 9}, R"({"decays": "none"})"),
      named("alike-keys", {400, 9}, R"({"decays": "weak", "betas": "full", "alike_keys": true})"),
  };
  // More items than a GPU has SMs.
  std::vector<int> many(300 / descriptor.value_heads + 2);
  for (std::size_t i = 0; i < many.size(); ++i) many[i] = 17 + static_cast<int>(i * 37 % 150);
  workloads.push_back(named("many-prompts", many, R"({"states": "some"})"));
  if (descriptor.draft_tokens > 0) {
    workloads.push_back(named("drafts", {8, 1, 0, 4, 2, 3, 8, 0, 5, 6, 1, 7},
                              R"({"drafts": 7, "states": "some"})"));
    workloads.push_back(named("drafts-among-prompts", {4, 50, 4, 90, 0, 33, 4, 20},
                              R"({"drafts": 7, "strided": true})"));
  }
  return workloads;
}

}  // namespace kiln::reference
