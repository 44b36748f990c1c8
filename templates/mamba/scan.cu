// Mamba-1 over long requests. Each value of the state has its own decay, so there is no matrix
// product, and the exponentials bound the time: one for each token, channel and state value.
//
// A block takes kBlockChannels channels of one span, kTileTokens tokens at a time. First its
// threads stage the tile's steps and inputs, each a quad of four channels at a time. Then each
// thread scans kLaneStates values of kLaneChannels channels through the tile, while the next tile's
// loads are under way. Last, the quads' threads add up the partial outputs.
#include "common/memory.cuh"
#include "mamba/spans.cuh"

constexpr int kBlocksAcross = kChannels / kBlockChannels;
constexpr int kStateParts = kStateDim / kLaneStates;
constexpr int kPartThreads = kBlockChannels / kLaneChannels;
constexpr int kQuadsAcross = kBlockChannels / 4;
constexpr int kQuads = kTileTokens * kQuadsAcross / kThreads;  // of one thread
constexpr int kStateQuads = ceil_div(kTileTokens * kStateDim / 4, kThreads);
static_assert(kThreads == kStateParts * kPartThreads && kThreads % kQuadsAcross == 0);
static_assert(kTileTokens * kQuadsAcross % kThreads == 0 && kTileTokens % kBurstTokens == 0);

struct Tile {
  float steps[kTileTokens][kBlockChannels];
  float inputs[kTileTokens][kBlockChannels];  // step * x
  float b[kTileTokens][kStateDim];
  float c[kTileTokens][kStateDim];
  float outputs[kStateParts][kTileTokens][kBlockChannels];  // not in the first pass
};
static_assert(sizeof(Tile) - (kSummarize ? sizeof(Tile::outputs) : 0) == kSharedBytes);

KILN_DEVICE int quad_column() { return threadIdx.x % kQuadsAcross * 4; }
KILN_DEVICE int quad_row(int quad) {
  return quad * (kThreads / kQuadsAcross) + threadIdx.x / kQuadsAcross;
}
// Among a tile's values of b or c.
KILN_DEVICE u32 state_quad_start(int quad) { return (quad * kThreads + threadIdx.x) * 4; }

// A thread's quads of one tile, as they are stored. Rows past the piece's end repeat its last,
// which spares the loads a branch.
struct Quads {
  Pairs<4> x[kQuads], dt[kQuads], z[kQuads];
  Pairs<4> b[kStateQuads], c[kStateQuads];

  KILN_DEVICE Quads(const Params& params, int first_channel, int first, const Piece& piece) {
    const auto load = [&](const TokenRows& rows, int row, int column) {
      return Pairs<4>::load(Columns(rows, column)[min(first + row, piece.end - 1)]);
    };
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const int channel = first_channel + quad_column();
      x[i] = load(params.x, quad_row(i), channel);
      dt[i] = load(params.dt, quad_row(i), channel);
      if constexpr (kGate && !kSummarize) z[i] = load(params.z, quad_row(i), channel);
    }
#pragma unroll
    for (int i = 0; i < kStateQuads; ++i) {
      const int row = state_quad_start(i) / kStateDim, column = state_quad_start(i) % kStateDim;
      b[i] = load(params.b, row, column);
      if constexpr (!kSummarize) c[i] = load(params.c, row, column);
    }
  }
};

struct QuadWeights {
  Floats<4> bias, skip;

  KILN_DEVICE QuadWeights(const Params& params, int first_channel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bias[i] = value_or_zero(params.dt_bias, first_channel + quad_column() + i);
      skip[i] = value_or_zero(params.skip, first_channel + quad_column() + i);
    }
  }
};

// A step of 0 leaves the state as it is, so the tile's tail needs no other mask.
KILN_DEVICE void stage(const Params& params, const QuadWeights& weights, const Quads& quads,
                       int tokens, Tile& tile) {
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const int row = quad_row(quad);
    Floats<4> steps = widen(quads.dt[quad]), inputs = widen(quads.x[quad]);
    const float most = row < tokens ? params.dt_max : 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      steps[i] = step_size(steps[i] + weights.bias[i], params.dt_min, most);
      inputs[i] *= steps[i];
    }
    steps.store(&tile.steps[row][quad_column()]);
    inputs.store(&tile.inputs[row][quad_column()]);
  }
#pragma unroll
  for (int quad = 0; quad < kStateQuads; ++quad) {
    const u32 start = state_quad_start(quad);
    if (kTileTokens * kStateDim < 4 * kThreads && start >= kTileTokens * kStateDim) break;
    widen(quads.b[quad]).store(tile.b[0] + start);
    if constexpr (!kSummarize) widen(quads.c[quad]).store(tile.c[0] + start);
  }
}

// Predicated: the compiler would move all of a quad's arithmetic into a branch of its own.
KILN_DEVICE void store_quad_if(bool condition, void* target, const Pairs<4>& quad) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v2.b32 [%1], {%2, %3};\n"
      "}" ::"r"(int{condition}),
      "l"(target), "r"(quad[0]), "r"(quad[1])
      : "memory");
}

KILN_DEVICE void write_outputs(const Params& params, const QuadWeights& weights, const Quads& quads,
                               const Tile& tile, int first_channel, int first, int tokens) {
  Pairs<4> results[kQuads];
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const int row = quad_row(quad);
    Floats<4> y = Floats<4>::load(&tile.outputs[0][row][quad_column()]);
#pragma unroll
    for (int part = 1; part < kStateParts; ++part) {
      const Floats<4> partial = Floats<4>::load(&tile.outputs[part][row][quad_column()]);
#pragma unroll
      for (int i = 0; i < 4; ++i) y[i] += partial[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      y[i] = fmaf(weights.skip[i], widen(quads.x[quad])[i], y[i]);
      if constexpr (kGate) y[i] *= silu(widen(quads.z[quad])[i]);
    }
    results[quad] = narrow(y);
  }
  const Columns out(params.out, first_channel + quad_column());
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    store_quad_if(quad_row(quad) < tokens, out[first + quad_row(quad)], results[quad]);
  }
}

// A warp's lanes hold the same values of different channels, so they read the same b and c.
KILN_DEVICE int scanned_column() { return threadIdx.x % kPartThreads * kLaneChannels; }
KILN_DEVICE int scanned_part() { return threadIdx.x / kPartThreads; }

struct ScanLayout {
  static constexpr int kParts = kLaneChannels;
  static constexpr int kRun = kLaneStates;

  int channel;
  int first;
  Floats<kLaneStates> rates[kLaneChannels];

  KILN_DEVICE ScanLayout(const Params& params, int first_channel)
      : channel(first_channel + scanned_column()),
        first(channel * kStateDim + scanned_part() * kLaneStates) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      rates[part] = Floats<kLaneStates>::load(params.a + first + offset(part));
#pragma unroll
      for (float& rate : rates[part].values) rate *= kLog2E;
    }
  }

  KILN_DEVICE int head(int part) const { return channel + part; }
  static KILN_DEVICE int offset(int part) { return part * kStateDim; }
  KILN_DEVICE float rate(int part, int i) const { return rates[part][i]; }
};

using Channels = Floats<kLaneChannels>;

// A burst's outputs are stored together, since no load could pass a store.
KILN_DEVICE void scan_burst(CarriedState<ScanLayout>& state, Channels& elapsed, Tile& tile,
                            int first_row) {
  Channels outputs[kBurstTokens] = {};
#pragma unroll
  for (int token = 0; token < kBurstTokens; ++token) {
    const int row = first_row + token;
    const Channels steps = Channels::load(&tile.steps[row][scanned_column()]);
    const Channels inputs = Channels::load(&tile.inputs[row][scanned_column()]);
    const auto b = Floats<kLaneStates>::load(&tile.b[row][scanned_part() * kLaneStates]);
    const auto c = Floats<kLaneStates>::load(&tile.c[row][scanned_part() * kLaneStates]);
#pragma unroll
    for (int channel = 0; channel < kLaneChannels; ++channel) {
      if constexpr (kSummarize) elapsed[channel] += steps[channel];
#pragma unroll
      for (int i = 0; i < kLaneStates; ++i) {
        float& value = state.values[channel * kLaneStates + i];
        const float decay = fast_exp2(steps[channel] * state.layout.rate(channel, i));
        value = fmaf(value, decay, inputs[channel] * b[i]);
        outputs[token][channel] = fmaf(value, c[i], outputs[token][channel]);
      }
    }
  }
#pragma unroll
  for (int token = 0; !kSummarize && token < kBurstTokens; ++token) {
    outputs[token].store(&tile.outputs[scanned_part()][first_row + token][scanned_column()]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    mamba_scan(const __grid_constant__ Params params) {
  join_kernel_chain();
  Tile& tile = *reinterpret_cast<Tile*>(dynamic_shared);
  const int span = blockIdx.x / kBlocksAcross;
  const int first_channel = blockIdx.x % kBlocksAcross * kBlockChannels;
  const QuadWeights weights(params, first_channel);
  CarriedState<ScanLayout> state{{params, first_channel}};

  PieceCursor cursor(params, span);
  for (Piece piece = cursor.next(); piece.begin < piece.end; piece = cursor.next()) {
    Quads next(params, first_channel, piece.begin, piece);
    state.enter(params, span, piece);
    Channels elapsed = {};
    for (int first = piece.begin; first < piece.end;) {
      const int tokens = min(piece.end - first, kTileTokens);
      const Quads quads = next;
      stage(params, weights, quads, tokens, tile);
      __syncthreads();
      next = Quads(params, first_channel, first + tokens, piece);
#pragma unroll 1
      for (int row = 0; row < tokens; row += kBurstTokens) scan_burst(state, elapsed, tile, row);
      __syncthreads();
      if constexpr (!kSummarize) {
        write_outputs(params, weights, quads, tile, first_channel, first, tokens);
      }
      first += tokens;
    }
    state.leave(params, span, piece);
    if (kSummarize && scanned_part() == 0) {
      elapsed.store(params.spans.elapsed + span * kHeads + state.layout.channel);
    }
  }
}
