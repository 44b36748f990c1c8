#include "ops/mamba/schedule.h"

#include <algorithm>
#include <limits>

#include "ops/mamba/candidates.h"
#include "ops/resources.h"

namespace kiln::mamba {
namespace {

// A span composes the summaries before it one by one.
constexpr int kMostSpans = 32;
constexpr int kLeastSpanTokens = 128;
constexpr int kSpanMultiple = 64;  // of whole chunks and tiles
constexpr std::int64_t kMostSummaryBytes = 32 << 20;
// A block's start and end take about as long as this many tokens.
constexpr double kOverheadTokens = 192;

// In the time that one block takes for a token.
double cost_of(const Descriptor& descriptor, const Tiles& tiles, const Schedule& schedule,
               int longest, int sm_count) {
  const bool mamba1 = descriptor.version == 1;
  const int at_once = sm_count * (mamba1 ? tiles.scan.blocks_per_sm : 1);
  const auto waves = [&](int spans) {
    return ceil_div(spans * scan_blocks_per_span(descriptor, tiles), at_once);
  };
  // Mamba-1's first pass has all the exponentials of its second.
  const double summarized = (mamba1 ? 0.85 : 0.6) * std::min(schedule.span_tokens, longest);
  return waves(schedule.spans) * (schedule.span_tokens + kOverheadTokens) +
         waves(schedule.spans - 1) * (summarized + kOverheadTokens);
}

}  // namespace

int most_spans(const Descriptor& descriptor, std::int64_t tokens) {
  const std::int64_t span_bytes = std::int64_t{2} * sizeof(float) * descriptor.slot_values();
  const std::int64_t spans =
      std::min(tokens / kLeastSpanTokens, 1 + kMostSummaryBytes / span_bytes);
  return static_cast<int>(std::clamp<std::int64_t>(spans, 1, kMostSpans));
}

Schedule schedule_for(const Descriptor& descriptor, const Tiles& tiles, const Limits& batch,
                      int max_q_len, int sm_count) {
  const auto tokens = static_cast<int>(batch.max_tokens);
  const int if_none_is_empty = std::max(tokens - static_cast<int>(batch.max_requests) + 1, 1);
  const int longest = max_q_len > 0 ? std::min(max_q_len, if_none_is_empty) : if_none_is_empty;
  // Either kernel is right for any length, so one that runs alone takes every request.
  if (longest <= kLongestStepped) return {.longest_stepped = std::numeric_limits<int>::max()};

  Schedule best;
  double least_cost = std::numeric_limits<double>::infinity();
  for (int spans = 1; spans <= most_spans(descriptor, tokens); ++spans) {
    const int span_tokens = round_up(ceil_div(tokens, spans), kSpanMultiple);
    const Schedule schedule{.longest_stepped = batch.max_requests > 1 ? kLongestStepped : 0,
                            .spans = ceil_div(tokens, span_tokens),
                            .span_tokens = span_tokens};
    const double cost = cost_of(descriptor, tiles, schedule, longest, sm_count);
    if (cost < least_cost) {
      least_cost = cost;
      best = schedule;
    }
  }
  return best;
}

}  // namespace kiln::mamba
