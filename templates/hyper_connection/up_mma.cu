// The up projection, with the gates and the mean over the streams as its epilogue. A tile of tokens
// keeps its activations in registers, and takes kColumns columns of all four streams a step. The
// copy reorders the weight's rows, so that a lane gets all four gates of neighbouring columns.
#include "hyper_connection/params.h"
#include "hyper_connection/product.cuh"
#include "residual/arithmetic.cuh"

using namespace kiln::hyper_connection;

constexpr int kOutputs = kStreams * kColumns;
constexpr int kPanels = kRank / kPanelElements;
constexpr int kLanePairs = kColumns / 8;
constexpr int kLineSteps = 64 / kColumns;
using Weights = PanelTile<kOutputs>;
static_assert(kSharedBytes == kStages * kPanels * Weights::kPanelBytes);

// A lane's columns of one row.
struct alignas(4 * kLanePairs) Pairs {
  u32 bits[kLanePairs];

  static KILN_DEVICE Pairs load_if(bool wanted, const Element* source) {
    return wanted ? *reinterpret_cast<const Pairs*>(source) : Pairs{};
  }
};

KILN_DEVICE Weights weights_of(u32 step) {
  return {shared_address(dynamic_shared) + step % kStages * kPanels * Weights::kPanelBytes};
}

struct Task {
  int first_column;
  int steps;
  int token;  // the first of this lane's two

  KILN_DEVICE explicit Task(const Params& params)
      : first_column(blockIdx.x % params.groups * params.group_steps * kColumns),
        steps(min(params.group_steps, (kHidden - first_column) / kColumns)),
        token(blockIdx.x / params.groups * kTileTokens + accumulator_row()) {}

  // From the back, where L2 still holds what the down projection read last.
  KILN_DEVICE int column(int step) const { return first_column + (steps - 1 - step) * kColumns; }
  KILN_DEVICE int lane_column(int step) const {
    return column(step) + lane_index() % 4 * 2 * kLanePairs;
  }
};

KILN_DEVICE void copy_weights(const Params& params, const Task& task, int step) {
  if (step < task.steps) {
#pragma unroll
    for (int pass = 0; pass < kOutputs / kCopyRows; ++pass) {
      const int row = copy_row(pass);
      const int column = row % 8 / 2 * 2 * kLanePairs + row % kColumns / 8 * 2 + row % 2;
      const Element* source =
          params.up_weight.at(row / kColumns * kHidden + task.column(step) + column) +
          copy_chunk() * kChunkElements;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_chunk_async(weights_of(step).row_address(panel, 0) + swizzled(row, copy_chunk()),
                         source + panel * kPanelElements, true);
      }
    }
  }
  commit_copies();
}

// A step reads only part of a line from each row, which DRAM serves badly. So each lane asks for
// kPrefetchLines lines at a time, of one stream of its two tokens.
KILN_DEVICE void prefetch_streams(const Params& params, const Task& task, int first_step) {
  if constexpr (kPrefetchLines > 0) {
    if (first_step % (kPrefetchLines * kLineSteps) != 0) return;
#pragma unroll
    for (int token = task.token; token < task.token + 16; token += 8) {
#pragma unroll
      for (int line = 0; line < kPrefetchLines; ++line) {
        const int step = first_step + line * kLineSteps;
        if (token >= params.tokens || step >= task.steps) continue;
        prefetch_to_l2(params.streams.at(token, lane_index() % kStreams) + task.column(step));
      }
    }
  }
}

struct Activations {
  u32 a[kRank / 4];
  float factors[2][kStreams];  // the inverse RMS, over the count of streams

  KILN_DEVICE Activations(const Params& params, const Task& task) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const i64 token = min(task.token + 8 * half, params.tokens - 1);
      const auto* chunks = reinterpret_cast<const uint4*>(params.activations + token * (kRank / 2));
#pragma unroll
      for (int i = 0; i < kRank / 32; ++i) {
        const uint4 bits = chunks[4 * i + lane_index() % 4];
        a[8 * i + half] = bits.x;
        a[8 * i + 2 + half] = bits.y;
        a[8 * i + 4 + half] = bits.z;
        a[8 * i + 6 + half] = bits.w;
      }
#pragma unroll
      for (int s = 0; s < kStreams; ++s) {
        factors[half][s] = params.inverse_rms[token * kStreams + s] / kStreams;
      }
    }
  }
};

template <int kN = kOutputs>
KILN_DEVICE void start_product(float* sums, u32* a, const Weights& weights) {
  if constexpr (kWgmma) {
    pin<kN / 2>(sums);
    pin<kRank / 4>(a);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kRank / kMmaDepth; ++k) {
      Wgmma<kN, true, false>::run(sums, a + 4 * k, weights.along_rows(k), k > 0);
    }
    wgmma_commit();
  } else {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) sums[i] = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      multiply_panel_by_mma<kN>(sums, a + 4 * kPanelSteps * panel, weights.row_address(panel, 0));
    }
  }
}

// The tanh takes one special-function instruction for two, and its error is too small for bf16.
KILN_DEVICE float gate_of(float logit) {
  return kIsBf16 ? fmaf(fast_tanh(0.5f * logit), 0.5f, 0.5f) : sigmoid(logit);
}

// What a step's epilogue reads, which arrives during its product.
struct Epilogue {
  Pairs streams[2][kStreams];
  Pairs norm_weight[kStreams];

  KILN_DEVICE Epilogue(const Params& params, const Task& task, int column) {
#pragma unroll
    for (int s = 0; s < kStreams; ++s) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = task.token + 8 * half;
        streams[half][s] =
            Pairs::load_if(token < params.tokens, params.streams.at(token, s) + column);
      }
      norm_weight[s] = Pairs::load_if(true, params.norm_weight + s * kHidden + column);
    }
  }

  KILN_DEVICE Pairs mix(const float* logits, const float* factors, int half, float offset) const {
    Pairs mixed;
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      float2 sum{};
#pragma unroll
      for (int s = 0; s < kStreams; ++s) {
        const float* logit = logits + 4 * (s * kLanePairs + pair) + 2 * half;
        const float2 value = unpack(streams[half][s].bits[pair]);
        const float2 weight = unpack(norm_weight[s].bits[pair]);
        sum.x = fmaf(gate_of(logit[0]), value.x * (weight.x + offset) * factors[s], sum.x);
        sum.y = fmaf(gate_of(logit[1]), value.y * (weight.y + offset) * factors[s], sum.y);
      }
      mixed.bits[pair] = pack(sum.x, sum.y);
    }
    return mixed;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_up(const __grid_constant__ Params params) {
  const Task task(params);
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) copy_weights(params, task, step);
  finish_operands();
  join_kernel_chain();
  prefetch_streams(params, task, 0);
  Activations activations(params, task);

  float logits[kOutputs / 2] = {};
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    const Epilogue epilogue(params, task, task.lane_column(step));
    __syncthreads();
    copy_weights(params, task, step + kStages - 1);
    prefetch_streams(params, task, step + kLineSteps);
    start_product(logits, activations.a, weights_of(step));
    finish_product<kOutputs>(logits);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pairs mixed = epilogue.mix(logits, activations.factors[half], half, params.norm_offset);
      const int token = task.token + 8 * half;
      if (token < params.tokens) {
        *reinterpret_cast<Pairs*>(params.out.at(token) + task.lane_column(step)) = mixed;
      }
    }
    finish_operands();
  }
}
