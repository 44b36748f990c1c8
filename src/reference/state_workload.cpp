#include "reference/state_workload.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"

namespace kiln::reference {
namespace {

constexpr int kMaxTotal = 1 << 24;
constexpr Fields::Range kLengths{.min = 0, .max = kMaxTotal};

std::vector<int> parse_lengths(const Json& workload) {
  const auto batch = workload.find("batch");
  if (batch == workload.end() || !batch->is_array()) {
    fail(KILN_INVALID_ARGUMENT, R"(the workload needs a "batch", as in [{{"count": 8, "q": 1}}])");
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

}  // namespace

int StateWorkload::tokens() const {
  return std::reduce(lengths.begin(), lengths.end(), padded_tokens);
}

StateWorkload parse_state_workload(const Json& workload, const Fields& options) {
  StateWorkload parsed{.lengths = parse_lengths(workload),
                       .state_slots = options.boolean("state_slots", true),
                       .padding = options.boolean("padding", false),
                       .has_state = options.choice("has_state", {"all", "bool", "int32"}),
                       .strided = options.boolean("strided", false),
                       .padded_tokens = options.integer("padded_tokens", kLengths, 0)};
  const bool ragged = parsed.padded_tokens > 0 ||
                      std::ranges::any_of(parsed.lengths, [](int length) { return length != 1; });
  parsed.q_starts = options.boolean("q_starts", ragged);
  if (ragged && !parsed.q_starts) options.invalid("q_starts", "this batch needs them");
  if (parsed.padding && !parsed.state_slots) options.invalid("padding", "it needs state_slots");
  return parsed;
}

Json state_workload(const char* name, const std::vector<int>& lengths, const Json& options) {
  Json batch = Json::array();
  for (const int length : lengths) batch.push_back({{"q", length}});
  return {{"name", name}, {"batch", batch}, {"options", options}};
}

}  // namespace kiln::reference
