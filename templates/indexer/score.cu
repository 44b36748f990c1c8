// The indexer's scores, on sm_80 and later. The tensor cores bound prompts, and memory decodes.
//
// The first warpgroup streams keys through a ring. Each of the others holds some of a tile's
// queries, and takes a step in parts of 64 rows: it multiplies, then reduces and writes while
// another multiplies.
#include "common/table_prefetch.cuh"
#include "indexer/block_max.cuh"
#include "indexer/head_sum.cuh"
#include "indexer/share.cuh"

static_assert(kThreads == kGroupThreads * (1 + kConsumers));
constexpr int kConsumerTokens = kTileTokens / kConsumers;

// Of the 168 registers a thread that such a block starts with.
constexpr bool kMovesRegisters = kWgmma && kConsumers == 2 && kBlocksPerSm == 1;
constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;

// Left alone, consumers may fall into step, and leave the tensor cores idle while both reduce.
struct Turns {
  int consumer;

  KILN_DEVICE void await() const {
    if constexpr (kTakeTurns) named_barrier_sync(1 + consumer, 2 * kGroupThreads);
  }
  KILN_DEVICE void pass() const {
    if constexpr (kTakeTurns) {
      named_barrier_arrive(consumer == kConsumers - 1 ? 1 : 2 + consumer, 2 * kGroupThreads);
    }
  }
};

template <typename Scorer>
KILN_DEVICE void consume(const Params& params, const Share& share, int consumer) {
  const auto sync_consumer = [&] { named_barrier_sync(1 + kConsumers + consumer, kGroupThreads); };
  const Turns turns{consumer};
  KeyRing ring = Shared::ring();
  Scorer scorer;
  if (consumer == kConsumers - 1) turns.pass();

  share.for_each_tile(params, [&](const Tile& tile, int first_key, int end_key) {
    const int skipped = consumer * kConsumerTokens;
    const Queries queries{tile.first_token + skipped, min(tile.tokens - skipped, kConsumerTokens),
                          tile.first_position + skipped, tile.keys};
    sync_consumer();  // no warp still reads the last tile's queries
    copy_queries<Scorer>(params, queries, Shared::queries(consumer));
    commit_copies();
    scorer.begin(params, queries);
    wait_for_copies<0>();
    if constexpr (kWgmma) fence_async_proxy();
    sync_consumer();

#pragma unroll 1
    for (int key = first_key; key < end_key; key += kStepKeys) {
      ring.wait_until_full();
      if constexpr (kWgmma) fence_async_proxy();  // for what cp.async wrote
#pragma unroll 1
      for (int part = 0; part < Scorer::kParts; ++part) {
        turns.await();
        if (!Scorer::has_part(queries, part)) {
          turns.pass();
          continue;
        }
        scorer.issue(Shared::queries(consumer), ring.stage, part);
        turns.pass();
        scorer.dots.finish();
        scorer.write(params, queries, key, part);
      }
      __syncwarp();
      ring.release();
    }
  });
}

template <bool kByBlock = (kColumnKeys > 1)>
KILN_DEVICE void score_share(const Params& params, const Share& share, int consumer) {
  if constexpr (kByBlock) {
    consume<BlockMax<kByBlock ? kStepKeys : 0>>(params, share, consumer);
  } else {
    consume<HeadSum<kByBlock ? 0 : kQueryRows>>(params, share, consumer);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    indexer_score(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    if constexpr (kWgmma) trap_unless_shared_base_holds();
    Shared::ring().init(kGroupThreads, 4 * kConsumers);
  }
  const PagedBatch& batch = params.batch;
  prefetch_table(batch.page_ids, batch.requests, batch.table_row_words, params.max_keys / kPageSize,
                 batch.table_entry_words);
  if (kPlannedTokens > 0 && blockIdx.x == 0 && threadIdx.x == 32 && batch.requests > 0) {
    prefetch_to_l2(batch.q_starts);
    prefetch_to_l2(params.kv_lens);
  }
  join_kernel_chain();
  const Share share(params);  // whose barrier publishes the ring's

  const int group = warp_index() / 4;
  if (group == 0) {
    if constexpr (kMovesRegisters) give_registers_down_to<kProducerRegisters>();
    KeyRing ring = Shared::ring();
    share.for_each_tile(params, [&](const Tile& tile, int first_key, int end_key) {
      load_keys(params, tile, first_key, end_key, ring);
    });
    // The arrivals that this thread's copies still owe must not outlive it.
    commit_copies();
    wait_for_copies<0>();
  } else {
    if constexpr (kMovesRegisters) take_registers_up_to<kConsumerRegisters>();
    score_share(params, share, group - 1);
  }
}
