#include "ops/mamba/schedule.h"

#include <algorithm>
#include <limits>

#include "ops/mamba/candidates.h"
#include "ops/resources.h"

namespace kiln::mamba {
namespace {

// A span composes the summaries before it one by one.
constexpr int kMostSummaries = 31;
constexpr std::int64_t kMostSummaryBytes = 32 << 20;
constexpr int kMostWholeSpans = 1024;
constexpr int kLeastSpanTokens = 128;
constexpr int kSpanMultiple = 64;  // of whole chunks and tiles

// Times, in that which a block takes for a token.
struct CostModel {
  int blocks_per_span;
  int sm_count;
  double overhead_tokens;  // a block's start and end
  double idle_blocks;      // the latency that an SM's blocks do not hide from each other
  double summary_share;    // of the time of a token with outputs

  [[nodiscard]] double pass(int spans, double tokens) const {
    if (spans == 0) return 0;
    const auto per_sm = ceil_div<std::int64_t>(std::int64_t{spans} * blocks_per_span, sm_count);
    return (static_cast<double>(per_sm) + idle_blocks) * (tokens + overhead_tokens);
  }
};

CostModel cost_model(const Descriptor& descriptor, const Tiles& tiles, int sm_count) {
  const int blocks = scan_blocks_per_span(descriptor, tiles);
  // Mamba-1's blocks share an SM, and its first pass has all the exponentials of its second.
  if (descriptor.version == 1) return {blocks, sm_count, 64, 0.6, 0.85};
  return {blocks, sm_count, 192, 0, 0.6};
}

}  // namespace

int most_summaries(const Descriptor& descriptor, std::int64_t tokens) {
  const std::int64_t summary_bytes = std::int64_t{8} * descriptor.slot_values();
  const std::int64_t most =
      std::min(tokens / kLeastSpanTokens - 1, kMostSummaryBytes / summary_bytes);
  return static_cast<int>(std::clamp<std::int64_t>(most, 0, kMostSummaries));
}

Schedule schedule_for(const Descriptor& descriptor, const Tiles& tiles, const Limits& batch,
                      int max_q_len, int sm_count) {
  const auto tokens = static_cast<int>(batch.max_tokens);
  const auto requests = static_cast<int>(batch.max_requests);
  const int if_none_is_empty = std::max(tokens - requests + 1, 1);
  const int longest = max_q_len > 0 ? std::min(max_q_len, tokens) : if_none_is_empty;
  // Either kernel is right for any length, so one that runs alone takes every request.
  if (longest <= kLongestStepped) return {.longest_stepped = std::numeric_limits<int>::max()};

  Schedule best;
  double least_cost = std::numeric_limits<double>::infinity();
  const auto consider = [&](int span_tokens, bool cuts_requests, double cost) {
    if (cost >= least_cost) return;
    least_cost = cost;
    best = {.longest_stepped = requests > 1 ? kLongestStepped : 0,
            .spans = ceil_div(tokens, span_tokens),
            .span_tokens = span_tokens,
            .cuts_requests = cuts_requests};
  };
  const CostModel model = cost_model(descriptor, tiles, sm_count);
  for (int cuts = 0; cuts <= most_summaries(descriptor, tokens); ++cuts) {
    const int span_tokens = round_up(ceil_div(tokens, cuts + 1), kSpanMultiple);
    const int spans = ceil_div(tokens, span_tokens);
    consider(span_tokens, true,
             model.pass(spans, span_tokens) +
                 model.pass(spans - 1, model.summary_share * std::min(span_tokens, longest)));
  }
  // About a span for each request. At worst the tokens are all in requests of the longest kind.
  const int span_tokens =
      std::max(ceil_div(tokens, std::min(requests, kMostWholeSpans)), kSpanMultiple);
  const int piece = std::max(span_tokens, longest);
  consider(span_tokens, false, model.pass(ceil_div(tokens, piece), piece));
  return best;
}

}  // namespace kiln::mamba
