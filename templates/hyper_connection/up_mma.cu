// The up projection for any GPU. A step takes kColumns columns of all four streams. The copy
// reorders the weight's rows, so that a lane gets all four gates of neighbouring columns.
#include "hyper_connection/panel_mma.cuh"
#include "hyper_connection/up.cuh"

constexpr int kStages = 2;
constexpr int kOutputs = kStreams * kColumns;
constexpr int kLanePairs = kColumns / 8;
using Weights = PanelTile<kOutputs>;
using Task = UpTask<kColumns>;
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

KILN_DEVICE void copy_weights(const Params& params, const Task& task, int step) {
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
  commit_copies();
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
        const int token = task.token(half);
        streams[half][s] =
            Pairs::load_if(token < params.tokens, params.streams.at(token, s) + column);
      }
      norm_weight[s] = Pairs::load_if(true, params.norm_weight + s * kHidden + column);
    }
  }

  KILN_DEVICE Pairs mix(const float* logits, const float* factors, int half) const {
    Pairs mixed;
#pragma unroll
    for (int pair = 0; pair < kLanePairs; ++pair) {
      float2 sum{};
#pragma unroll
      for (int s = 0; s < kStreams; ++s) {
        const float* logit = logits + 4 * (s * kLanePairs + pair) + 2 * half;
        add_gated(sum, {logit[0], logit[1]}, streams[half][s].bits[pair], norm_weight[s].bits[pair],
                  factors[s]);
      }
      mixed.bits[pair] = pack(sum.x, sum.y);
    }
    return mixed;
  }
};

KILN_DEVICE Activations load_activations(const Params& params, const Task& task) {
  Activations activations(params, task.token(0));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const i64 token = min(task.token(half), params.tokens - 1);
    const auto* chunks = reinterpret_cast<const uint4*>(params.activations + token * (kRank / 2));
#pragma unroll
    for (int piece = 0; piece < kRank / kPieceColumns; ++piece) {
      activations.set(piece, half, chunks[4 * piece + lane_index() % 4]);
    }
  }
  return activations;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_up_mma(const __grid_constant__ Params params) {
  const Task task(params);
  copy_weights(params, task, 0);
  join_kernel_chain();
  const Activations activations = load_activations(params, task);

#pragma unroll 1
  for (int step = 0; step < task.steps; ++step) {
    const int column = task.column(step) + lane_index() % 4 * 2 * kLanePairs;
    const Epilogue epilogue(params, task, column);
    wait_for_copies<0>();
    __syncthreads();
    if (step + 1 < task.steps) copy_weights(params, task, step + 1);
    float logits[kOutputs / 2] = {};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      multiply_panel<kOutputs>(logits, activations.a + 4 * kPanelSteps * panel,
                               weights_of(step).row_address(panel, 0));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Pairs mixed = epilogue.mix(logits, activations.factors[half], half);
      if (task.token(half) < params.tokens) {
        *reinterpret_cast<Pairs*>(params.out.at(task.token(half)) + column) = mixed;
      }
    }
  }
}
