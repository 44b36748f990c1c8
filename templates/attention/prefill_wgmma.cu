// Attention for long queries on Hopper, bound by the tensor cores. The grid is persistent.
//
// The first warps schedule, load and convert; each other warpgroup attends 64 rows of the tile. A
// step issues Q K' for the next keys and P V for the last ones, and starts the softmax while P V
// runs. That pipeline never drains between tiles: a tile's first Q K' goes out with its
// predecessor's last P V.
#include "attention/prefill_softmax.cuh"
#include "attention/prefill_store.cuh"
#include "attention/prefill_wgmma_convert.cuh"
#include "attention/prefill_wgmma_load.cuh"

// The block starts with 65,536 / kThreads registers a thread, rounded down to 8, and cannot end up
// with more: asking for them would hang. Two warpgroups have enough from the start.
constexpr bool kMovesRegisters = kThreads > 256;
constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kWidens ? 216 : 232;
static_assert(!kMovesRegisters ||
              kProducerWarps * kProducerRegisters + kConsumerWarps * kConsumerRegisters <=
                  65536 / kThreads / 8 * 8 * (kThreads / 32));

constexpr int kOutputs = kValueDim / 2;
constexpr int kStepValues = 32 / kQBytes;  // that one wgmma sums over
constexpr int kDimSteps = ceil_div(kHeadDim, kStepValues);
constexpr int kKeySteps = kKeyTile / kStepValues;

// Looking for maxima takes a tenth of a step, and the sums come free. But E4M3 has no range to
// spare, and a bias may grow along the keys so fast that every step would be weighed twice.
constexpr bool kChecksSums = !kFp8Products && !kAlibi && !kScoreCode;

// How many scores are weighed while P V runs. If sums are checked, each takes a register beside its
// score. Those weighed later hide the packing among their exponentials, which gains more in FP8,
// and where a third warpgroup keeps the tensor cores busy.
constexpr int kEarlyScores = kFp8Products                    ? 0
                             : !kChecksSums                  ? kScores
                             : kConsumers == 3               ? 0
                             : kSpareRegisters < kScores / 2 ? kSpareRegisters / 8 * 8
                                                             : kScores / 2;

template <bool kConverted>
KILN_DEVICE auto ring_to_read(KvRing loaded, ConvertedRing converted) {
  if constexpr (kConverted) {
    return converted;
  } else {
    return loaded;
  }
}

KILN_DEVICE auto key_ring() {
  return ring_to_read<kWidens>(Shared::k_ring(), Shared::converted_k_ring());
}

KILN_DEVICE auto value_ring() {
  return ring_to_read<kConvertsV>(Shared::v_ring(), Shared::converted_v_ring());
}

struct Consumer {
  const PrefillParams& params;
  const int warp;  // among the consumers
  TileRing tiles = Shared::tile_ring();
  TileRing unclosed_tiles = Shared::tile_ring();
  QRing q_ring = Shared::q_ring();
  decltype(key_ring()) k_ring = key_ring();
  decltype(value_ring()) v_ring = value_ring();

  Tile tile;
  u32 notes_read = 0;
  TileSoftmax softmax;
  u32 q[kQInRegisters ? 4 * kDimSteps : 1];
  float scores[kScores];
  u32 probabilities[4 * kKeySteps];
  float out[kOutputs];

  KILN_DEVICE void run() {
    open_tile();
    if (tile.steps == 0) return;
    if (warpgroup() == kConsumers - 1) pass_turn();

    begin_tile();
    issue_scores();
    pass_turn();
    await_scores<0>(0);
    pack_probabilities(weigh_first_step());

    while (true) {
      for (int step = 1; step < tile.steps; ++step) {
        issue_scores();
        issue_outputs(step > 1);
        pass_turn();
        await_scores<1>(step);
        weigh_later_step();
      }

      const bool has_sums = tile.steps > 1;
      const RowSoftmax ending_rows[2] = {softmax.rows[0], softmax.rows[1]};
      open_tile();
      if (tile.steps == 0) {
        issue_outputs(has_sums);
        await_outputs();
        close_tile(ending_rows);
        return;
      }
      if (!keeps_queries()) q_ring.advance();
      begin_tile();
      issue_scores();
      issue_outputs(has_sums);
      pass_turn();
      await_scores<1>(0);
      const StepWeights weights = weigh_first_step();
      await_outputs();
      pack_probabilities(weights);
      close_tile(ending_rows);
    }
  }

 private:
  KILN_DEVICE int warpgroup() const { return warp / 4; }

  KILN_DEVICE bool keeps_queries() const { return kCutsKeys && tile.resumes; }

  KILN_DEVICE bool frees_queries(int step) const {
    if constexpr (kQInRegisters) return step == 0 && !keeps_queries();
    return step == tile.steps - 1 && !(kCutsKeys && tile.continues);
  }

  // Warpgroups take turns at the tensor cores, so that one's softmax meets another's products.
  KILN_DEVICE void await_turn() const {
    if constexpr (kTakeTurns) named_barrier_sync(1 + warpgroup(), 256);
  }

  KILN_DEVICE void pass_turn() const {
    if constexpr (kTakeTurns) {
      named_barrier_arrive(warpgroup() == kConsumers - 1 ? 1 : 2 + warpgroup(), 256);
    }
  }

  KILN_DEVICE void open_tile() {
    tiles.wait_until_full();
    tile = Shared::tile(tiles.stage);
    tiles.advance();
  }

  // The ending tile's record stays in shared memory, since registers are scarcest where two
  // overlap.
  KILN_DEVICE void close_tile(const RowSoftmax* rows) {
    WarpStash& stash = kStashInShared ? Shared::stash(warp) : stash_in_workspace(params, warp);
    store_tile(params, Tile(Shared::tile(unclosed_tiles.stage)), warp, stash, rows, out);
    __syncwarp();
    unclosed_tiles.release();
  }

  KILN_DEVICE void begin_tile() {
    softmax.begin(params.scoring, tile, warp);
    if (keeps_queries()) return;
    q_ring.wait_until_full();
    if constexpr (kQInRegisters) {
      const int lane = lane_index();
#pragma unroll
      for (int step = 0; step < kDimSteps; ++step) {
        load_matrices(q + 4 * step, Shared::q(q_ring.stage).row_address(step / 4, warp * 16) +
                                        swizzled(lane % 16, step % 4 * 2 + lane / 16));
      }
    }
  }

  // This is a template only so that the wrapper not in use is not looked up.
  template <bool kFromRegisters = kQInRegisters>
  KILN_DEVICE void issue_scores() {
    using Product = Wgmma<kKeyTile, kFromRegisters, false>;
    k_ring.wait_until_full();
    await_turn();
    const KvTile k = kWidens ? Shared::converted_k(k_ring.stage) : Shared::k(k_ring.stage);
    // The shift gives 0, but not provably: descriptors lifted out of the loop would cause spills.
    const int q_row = warpgroup() * 64 + (k_ring.stage >> 8);
    const QTile own_q{Shared::q(q_ring.stage).row_address(0, q_row)};
    if constexpr (kFromRegisters) pin<4 * kDimSteps>(q);
    pin<kScores>(scores);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kDimSteps; ++step) {
      if constexpr (kFromRegisters) {
        Product::run(scores, q + 4 * step, k.along_rows(step), step > 0);
      } else {
        Product::run(scores, own_q.along_rows(step), k.along_rows(step), step > 0);
      }
    }
    wgmma_commit();
  }

  KILN_DEVICE void issue_outputs(bool accumulate) {
    v_ring.wait_until_full();
    const KvTile v = kConvertsV ? Shared::converted_v(v_ring.stage) : Shared::v(v_ring.stage);
    pin<4 * kKeySteps>(probabilities);
    pin<kOutputs>(out);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) multiply_values(v, step, accumulate || step > 0);
    wgmma_commit();
  }

  template <int kFirstDim = 0>
  KILN_DEVICE void multiply_values(KvTile v, int step, bool accumulate) {
    constexpr int kDims = kFirstDim == 0 ? kProductDims : kValueDim - kFirstDim;
    const u64 operand =
        kFp8Products ? TransposedTile{v.address}.along_rows(step, kFirstDim)
                     : KvTile{v.row_address(kFirstDim / kPanelElements, 0)}.across_rows(step);
    Wgmma<kDims, true, !kFp8Products>::run(out + kFirstDim / 2, probabilities + 4 * step, operand,
                                           accumulate);
    if constexpr (kFirstDim + kDims < kValueDim) multiply_values<kDims>(v, step, accumulate);
  }

  template <int kGroupsInFlight>
  KILN_DEVICE void await_scores(int step) {
    const KeyStep keys = kJudgesSteps ? KeyStep::unpacked(Shared::step_note(notes_read++))
                                      : KeyStep{tile.keys_begin + step * kKeyTile};
    wgmma_wait<kGroupsInFlight>();
    pin<kScores>(scores);
    k_ring.release();
    if (frees_queries(step) && lane_index() == 0) q_ring.empty().arrive();
    softmax.prepare(params.scoring, tile, warp, keys, scores);
  }

  KILN_DEVICE StepWeights weigh_first_step() {
    StepWeights weights;
    softmax.follow_maxima(scores);
    softmax.weigh(scores, weights);
    softmax.add_to_denominators(weights);
    pin<kScores>(weights.values);
    return weights;
  }

  KILN_DEVICE void weigh_later_step() {
    StepWeights weights;
    if constexpr (!kChecksSums) softmax.follow_maxima(scores);
    if constexpr (kEarlyScores > 0) {
      softmax.weigh<0, kEarlyScores>(scores, weights);
      pin<kEarlyScores>(weights.values);
      pin<2>(weights.sums);
    }
    await_outputs<(kEarlyScores > 0)>();
    if constexpr (!kChecksSums) softmax.rescale_outputs<kOutputs>(out);
    softmax.weigh<kEarlyScores>(scores, weights);
    pack_probabilities(weights);
    if (kChecksSums && !weights.all_fit()) [[unlikely]] {
      softmax.raise_unfit_rows(scores, weights);
      softmax.rescale_outputs<kOutputs>(out);
      softmax.weigh(scores, weights);
      pack_probabilities(weights);
    }
    softmax.add_to_denominators(weights);
  }

  template <bool kAfterWeighing = true>
  KILN_DEVICE void await_outputs() {
    // This wait passes at once. Its branch keeps ptxas from lifting the next one above the softmax,
    // which would cost 4%.
    if constexpr (kAfterWeighing) v_ring.wait_until_full();
    wgmma_wait<0>();
    pin<kOutputs>(out);
    v_ring.release();
  }

  KILN_DEVICE void pack_probabilities(const StepWeights& weights) {
#pragma unroll
    for (int i = 0; i < 4 * kKeySteps; ++i) {
      if constexpr (kFp8Products) {
        const float* first = weights.values + i / 2 * 8 + i % 2 * 2;
        probabilities[i] = pack_e4m3(first[0], first[1], first[4], first[5]);
      } else {
        probabilities[i] = pack(weights.values[2 * i], weights.values[2 * i + 1]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_prefill(const __grid_constant__ WgmmaPrefillParams params) {
  if (threadIdx.x == 0) {
    trap_unless_shared_base_holds();
    prefetch_tensor_map(params.q);
    prefetch_tensor_map(params.k);
    prefetch_tensor_map(params.v);
    Shared::init_barriers();
  }
  publish_barriers();
  // The inputs are older than the plan kernel. If only its ticket counter is needed, the scheduling
  // warp waits for that.
  if (starts_from_plan(params.common)) join_kernel_chain();

  const int warp = warp_index();
  if (warp < kProducerWarps) {
    if constexpr (kMovesRegisters) give_registers_down_to<kProducerRegisters>();
    if (warp == 0) schedule_tiles(params);
    if (warp == 1) load_k(params);
    if (warp == 2) load_v(params);
    if (kFp8Products && warp == 3) transpose_v();
    if (kWidens && warp >= 4) widen_cache(warp - 4);
  } else {
    if constexpr (kMovesRegisters) take_registers_up_to<kConsumerRegisters>();
    Consumer consumer{params.common, warp - kProducerWarps};
    consumer.run();
  }
}
