// A causal depthwise convolution over a ragged batch. A thread slides a window of eight channels
// along the tokens.
//
// The first blocks take one request each. They alone touch its state, so they compute the outputs
// that depend on it and then replace it. The others take kTileTokens rows each, whoever owns them,
// and compute the outputs whose whole window lies in their request.
#include "common/chunk.cuh"
#include "common/state_batch.cuh"
#include "common/threads.cuh"
#include "short_conv/params.h"

using namespace kiln::short_conv;

constexpr int kPast = kTaps - 1;
constexpr int kBlocksAcross = ceil_div(kChannels, kThreads* kChunkElements);

using Row = Pairs<kChunkElements>;

KILN_DEVICE Row load_row_if(bool condition, const Element* source) {
  return condition ? Row::load(source) : Row{};
}

// Weights of either type, as they are stored. Nothing waits for them until they are widened.
template <int kCount>
class StoredWeights {
 public:
  KILN_DEVICE StoredWeights(const Weights& weights, int first) : is_float_(weights.is_float) {
    if (weights.data == nullptr) return;
    const Element* source = static_cast<const Element*>(weights.data) + (is_float_ ? 2 : 1) * first;
    halves_[0] = Pairs<kCount>::load(source);
    if (is_float_) halves_[1] = Pairs<kCount>::load(source + kCount);
  }

  KILN_DEVICE Floats<kCount> widened() const {
    Floats<kCount> floats = widen(halves_[0]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (is_float_) floats[i] = __uint_as_float(halves_[2 * i / kCount][i % (kCount / 2)]);
    }
    return floats;
  }

 private:
  Pairs<kCount> halves_[2] = {};
  bool is_float_;
};

struct StoredFilter {
  StoredWeights<kChunkElements * kTaps> weights;
  StoredWeights<kChunkElements> bias;
};

KILN_DEVICE StoredFilter fetch_filter(const Params& params, int channel) {
  return {{params.weight, channel * kTaps}, {params.bias, channel}};
}

struct Filter {
  Floats<kChunkElements * kTaps> weights;
  Floats<kChunkElements> bias;

  KILN_DEVICE explicit Filter(const StoredFilter& stored)
      : weights(stored.weights.widened()), bias(stored.bias.widened()) {}

  // `window` has kTaps rows, oldest first.
  KILN_DEVICE Row apply(const Row* window) const {
    Floats<kChunkElements> sums = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const Floats<kChunkElements> inputs = widen(window[tap]);
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        sums[i] = fmaf(weights[i * kTaps + tap], inputs[i], sums[i]);
      }
    }
    if constexpr (kSilu) {
#pragma unroll
      for (float& sum : sums.values) sum = silu(sum);
    }
    return narrow(sums);
  }
};

// A thread's channels of one slot, as kPast rows.
class State {
 public:
  KILN_DEVICE State(const Params& params, int slot, int channel)
      : tap_stride_(params.tap_stride),
        data_(params.state + slot * params.slot_stride + channel * (is_compact() ? kPast : 1)) {}

  KILN_DEVICE void load(Row* rows) const {
    Row stored[kPast];
#pragma unroll
    for (int i = 0; i < kPast; ++i) rows[i] = stored[i] = Row::load(address(i));
    if (is_compact()) transpose<kChunkElements, kPast>(stored, rows);
  }

  KILN_DEVICE void store(const Row* rows) const {
    Row stored[kPast];
#pragma unroll
    for (int i = 0; i < kPast; ++i) stored[i] = rows[i];
    if (is_compact()) transpose<kPast, kChunkElements>(rows, stored);
#pragma unroll
    for (int i = 0; i < kPast; ++i) stored[i].store(address(i));
  }

 private:
  KILN_DEVICE bool is_compact() const { return tap_stride_ == 0; }
  KILN_DEVICE Element* address(int i) const {
    return data_ + i * (is_compact() ? kChunkElements : tap_stride_);
  }

  // `from` holds [kRows, kColumns] elements.
  template <int kRows, int kColumns>
  static KILN_DEVICE void transpose(const Row* from, Row* to) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; i += 2) {
      const int low = i % kRows * kColumns + i / kRows;
      const int high = (i + 1) % kRows * kColumns + (i + 1) / kRows;
      to[i / 8][i % 8 / 2] = __byte_perm(from[low / 8][low % 8 / 2], from[high / 8][high % 8 / 2],
                                         0x5410 + low % 2 * 0x22 + high % 2 * 0x2200);
    }
  }

  i64 tap_stride_;
  Element* data_;
};

KILN_DEVICE void convolve_request_start(const Params& params, int index, int channel) {
  if (channel >= kChannels) return;
  const StoredFilter fetched = fetch_filter(params, channel);
  const StateRequest request = load_state_request(params.batch, index);
  if (request.length() == 0) return;

  Row rows[2 * kPast] = {};  // the state, then the first inputs
  Row latest[kPast];
#pragma unroll
  for (int i = 0; i < kPast; ++i) {
    const int early = request.begin + i, late = request.end - kPast + i;
    rows[kPast + i] = load_row_if(early < request.end, row_of(params.x, early) + channel);
    latest[i] = load_row_if(request.length() > kPast, row_of(params.x, late) + channel);
  }
  const State state(params, request.slot, channel);
  if (request.has_state) state.load(rows);
  const Filter filter(fetched);

#pragma unroll
  for (int i = 0; i < kPast; ++i) {
    if (i >= request.length()) break;
    filter.apply(rows + i).store(row_of(params.out, request.begin + i) + channel);
    if (i + 1 != request.length()) continue;
#pragma unroll
    for (int past = 0; past < kPast; ++past) latest[past] = rows[i + 1 + past];
  }
  state.store(latest);
}

// Whether `token` has kPast tokens of its own request before it.
KILN_DEVICE bool is_inner_token(const StateBatch& batch, int token) {
  const StateRequest request = request_near(batch, token);
  return token - kPast >= request.begin && token < request.end;
}

KILN_DEVICE void convolve_tile(const Params& params, int first, int channel) {
  static_assert(kTileTokens <= 32);
  // The loads are under way while the search finds which of them count.
  Row rows[kPast + kTileTokens];
#pragma unroll
  for (int i = 0; i < kPast + kTileTokens; ++i) {
    const int token = first - kPast + i;
    rows[i] = load_row_if(channel < kChannels && u32(token) < u32(params.batch.tokens),
                          row_of(params.x, token) + channel);
  }
  const StoredFilter fetched = fetch_filter(params, min(channel, kChannels - kChunkElements));
  const u32 inner =
      __ballot_sync(kAllLanes, is_inner_token(params.batch, first + lane_index() % kTileTokens));
  if (inner == 0 || channel >= kChannels) return;
  const Filter filter(fetched);
#pragma unroll
  for (int i = 0; i < kTileTokens; ++i) {
    const Row result = filter.apply(rows + i);
    if (inner >> i & 1) result.store(row_of(params.out, first + i) + channel);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    short_conv(const __grid_constant__ Params params) {
  join_kernel_chain();
  const int channel = (blockIdx.x % kBlocksAcross * kThreads + threadIdx.x) * kChunkElements;
  const int task = blockIdx.x / kBlocksAcross;
  if (task < params.batch.requests) {
    convolve_request_start(params, task, channel);
  } else {
    convolve_tile(params, (task - params.batch.requests) * kTileTokens, channel);
  }
}
