// The chunk kernel for batches that would leave most SMs idle. A cluster serves each value head:
// its first block carries the state and writes the output, and the others prepare the chunks and
// copy each into a stage of the first. chunk.cu has the algebra.
#include "common/cluster.cuh"
#include "delta_rule/chunk_item.cuh"
#include "delta_rule/chunk_prepare.cuh"
#include "delta_rule/chunk_state.cuh"

constexpr int kHelpingBlocks = kTeamBlocks - 1;
constexpr int kHelpers = kHelpingBlocks * kAllStages;
constexpr int kSentBytes = Stage::kKeyScores;
static_assert(kValueSplits == 1 && kAllStages <= kThreads / 32);
// So a helper is asked for a chunk only after it has sent its last.
static_assert(kHelpers >= kStages);

// A stage's warp in a helping block. The first block arrives on both of its barriers.
struct Helper {
  int index;

  KILN_DEVICE u32 rank() const { return 1 + index % kHelpingBlocks; }
  KILN_DEVICE Stage stage() const { return {index / kHelpingBlocks}; }
  KILN_DEVICE Barrier wanted() const { return stage().prepared(); }
  KILN_DEVICE Barrier received() const { return stage().finished(); }
};

KILN_DEVICE void send_chunks(const Helper& helper, const Params& params, const Share& share,
                             u32& parity) {
  const Gate gate(params, params.a_log[share.value_head]);
  const Stage stage = helper.stage();
  for (int chunk = helper.index;; chunk += kHelpers) {
    const TokenRange range(share.request, chunk);
    if (range.count <= 0) return;
    load_keys(stage, params, share, range);
    load_values(stage, params, share, range);
    prepare_chunk(stage, params, share, gate, range);
    fence_async_proxy();
    __syncwarp();

    helper.wanted().wait(parity);
    if (lane_index() == 0) {
      const Stage target{chunk % kStages};
      copy_to_block(0, address_at(target[0]), address_at(stage[0]), kSentBytes, target.prepared());
    }
    helper.received().wait(parity);
    parity ^= 1;
    __syncwarp();
  }
}

KILN_DEVICE void receive_chunks(const Stage& stage, const Params& params, const Share& share,
                                u32& parity) {
  for (int chunk = stage.index;; chunk += kStages) {
    const TokenRange range(share.request, chunk);
    if (range.count <= 0) return;
    const Helper helper{chunk % kHelpers};
    if (lane_index() == 0) {
      stage.prepared().arrive_expecting(kSentBytes);
      arrive_in_block(helper.wanted(), helper.rank());
      stage.prepared().wait(parity);
      arrive_in_block(helper.received(), helper.rank());
    }
    __syncwarp();
    stage.finished().wait(parity);
    parity ^= 1;
    store_outputs(stage, params, share, range);
    fence_async_proxy();
    __syncwarp();
  }
}

// No block signals one that may have ended: each signal is waited for.
extern "C" __global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kTeamBlocks, 1, 1)
    delta_rule_chunk_team(const __grid_constant__ Params params) {
  const int rank = blockIdx.x % kTeamBlocks;
  if (threadIdx.x < kAllStages) {
    const Stage stage{static_cast<int>(threadIdx.x)};
    stage.prepared().init(1);
    stage.finished().init(rank == 0 ? kStateWarps : 1);
  }
  publish_barriers();
  cluster_sync();
  join_kernel_chain();

  // Items are dealt out in turn, since a team's blocks must agree and there are few.
  const int team = blockIdx.x / kTeamBlocks;
  const auto deal = [](int item) { return item + gridDim.x / kTeamBlocks; };
  if (rank != 0) {
    serve_items(params, team, false, deal, [&](const Share& share, u32& parity) {
      const int warp = warp_index();
      if (warp < kAllStages) send_chunks({warp * kHelpingBlocks + rank - 1}, params, share, parity);
    });
  } else if (warp_index() < kStateWarps) {
    serve_items(params, team, true, deal, [&](const Share& share, u32& parities) {
      carry_state(warp_index(), params, share, parities);
    });
  } else {
    serve_items(params, team, true, deal, [&](const Share& share, u32& parity) {
      receive_chunks({warp_index() - kStateWarps}, params, share, parity);
    });
  }
}
