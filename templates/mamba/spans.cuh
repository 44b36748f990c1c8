// The pieces of requests that one span holds, and the states in which they start and end.
//
// A stretch of tokens maps a state h to exp(a * elapsed) * h + reached. The first pass, kSummarize,
// finds that map for each span; the second composes those before its own, and writes the outputs.
#pragma once

#include "mamba/recurrence.cuh"

struct Piece {
  int begin;
  int end;  // equals begin once the span has no more
  int slot;
  int first_span;  // of its request
  bool has_state;
  bool ends_request;
};

// Every lane of a warp holds the same cursor.
class PieceCursor {
 public:
  KILN_DEVICE PieceCursor(const Params& params, int span)
      : params_(params),
        begin_(span * params.spans.tokens),
        end_(begin_ + min(params.spans.tokens, params.batch.tokens - begin_)) {}

  KILN_DEVICE Piece next() {
    const StateBatch& batch = params_.batch;
    const bool cut = params_.spans.cut_requests;
    while (unseen_ > 0) {
      const int index = batch.requests - unseen_ + min(lane_index(), unseen_ - 1);
      const StateRequest request = load_state_request(batch, index);
      const bool reaches =
          cut ? request.end > (kSummarize ? end_ : begin_) : request.begin >= begin_;
      const bool wanted =
          request.length() > params_.longest_stepped && request.begin < end_ && reaches;
      const u32 found = __ballot_sync(kAllLanes, wanted);
      if (found == 0) {
        unseen_ = __any_sync(kAllLanes, request.begin >= end_) ? 0 : unseen_ - 32;
        continue;
      }
      const int lane = __ffs(found) - 1;
      const auto of_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
      const int begin = of_lane(request.begin), end = of_lane(request.end);
      unseen_ = end >= end_ ? 0 : unseen_ - lane - 1;
      return {.begin = max(begin, begin_),
              .end = cut ? min(end, end_) : end,
              .slot = of_lane(request.slot),
              .first_span = begin / params_.spans.tokens,
              .has_state = of_lane(request.has_state) != 0,
              .ends_request = !cut || end <= end_};
    }
    return {};
  }

 private:
  const Params& params_;
  int begin_;
  int end_;
  int unseen_ = params_.batch.requests;
};

// A thread's part of a state: Layout::kParts runs of Layout::kRun values. Layout gives its `first`
// place in a slot, each run's offset(part) from there and head(part), and each value's rate(part,
// i), which is a * log2(e).
template <typename Layout>
struct CarriedState {
  Layout layout;
  float values[Layout::kParts * Layout::kRun];

  KILN_DEVICE void enter(const Params& params, int span, const Piece& piece) {
    const Spans& spans = params.spans;
    if (piece.first_span == span && (kSummarize || piece.ends_request)) {
      clear();
      if (piece.has_state) load(pooled_state(params, piece.slot, layout.first));
      // In the second pass, a later span may already have put the final state in the pool.
      if constexpr (kSummarize) store(of_span(spans.initial, span));
    } else if constexpr (!kSummarize) {
      load(of_span(spans.initial, piece.first_span));
#pragma unroll 1
      for (int earlier = piece.first_span; earlier < span; ++earlier) pass_through(spans, earlier);
    }
    if constexpr (kSummarize) clear();
  }

  KILN_DEVICE void leave(const Params& params, int span, const Piece& piece) const {
    if constexpr (kSummarize) {
      store(of_span(params.spans.reached, span));
    } else if (piece.ends_request) {
      store(pooled_state(params, piece.slot, layout.first));
    }
  }

 private:
  static constexpr int kRun = Layout::kRun;

  KILN_DEVICE StateValues<true> of_span(float* states, int span) const {
    return {states, i64{span} * kChannels * kStateDim + layout.first};
  }

  KILN_DEVICE void clear() {
#pragma unroll
    for (float& value : values) value = 0;
  }

  template <bool kFloat>
  KILN_DEVICE void load(const StateValues<kFloat>& source) {
#pragma unroll
    for (int part = 0; part < Layout::kParts; ++part) {
      const Floats<kRun> run = source.template load<kRun>(Layout::offset(part));
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[part * kRun + i] = run[i];
    }
  }

  template <bool kFloat>
  KILN_DEVICE void store(const StateValues<kFloat>& target) const {
#pragma unroll
    for (int part = 0; part < Layout::kParts; ++part) {
      Floats<kRun> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = values[part * kRun + i];
      target.store(Layout::offset(part), run);
    }
  }

  KILN_DEVICE void pass_through(const Spans& spans, int span) {
    const StateValues<true> reached = of_span(spans.reached, span);
#pragma unroll
    for (int part = 0; part < Layout::kParts; ++part) {
      const float elapsed = spans.elapsed[span * kHeads + layout.head(part)];
      const Floats<kRun> run = reached.template load<kRun>(Layout::offset(part));
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& value = values[part * kRun + i];
        value = fmaf(value, fast_exp2(elapsed * layout.rate(part, i)), run[i]);
      }
    }
  }
};
