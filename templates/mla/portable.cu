// MLA on mma.sync, for any GPU from sm_80 on. The grid is persistent. On Hopper, it may load by
// TMA.
//
// The block shares each tile of keys, and a step has three phases. Warps first split the scores, by
// key and by dimension, so that Q stays in registers; threads then add those slices and take the
// softmax; last, each warp multiplies the probabilities by its own panel of the tile.
#include "common/mma.cuh"
#include "common/tma.cuh"
#include "mla/accumulator.cuh"
#include "mla/head_start.cuh"
#include "mla/query_norm.cuh"

constexpr int kSlices = 4;  // each is 16 dimensions of every panel
constexpr int kWarpKeys = kKeys / 2;
constexpr int kRowTiles = kRows / 16;
constexpr int kPassKeys = kThreads / kRowLanes;
constexpr int kPasses = kKeys / kPassKeys;
constexpr int kPaddedKeys = kKeys + 8;  // spreads rows over the banks
static_assert(kThreads == 32 * (kValueDim / 64) && kKeys % kPassKeys == 0 &&
              (kRows == 16 || kRows == 32));

struct Shared {
  unsigned char tiles[kStages][kTileBytes];
  float scores[kSlices][kRows][kPaddedKeys];
  Element probabilities[kRows][kPaddedKeys];
  RowSoftmax totals[kRows];
  Rescale rescale[kRows];
  bool listed[kStages][kKeys];   // sparse only: the key is in the cache
  u64 landed_barriers[kStages];  // with TMA only
  ScheduleScratch scratch;
  Schedule schedule;
};
static_assert(sizeof(Shared) <= kSharedBytes);

KILN_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(dynamic_shared); }
KILN_DEVICE u32 tile_address(int stage) { return shared_address(shared().tiles[stage]); }

KILN_DEVICE Barrier landed(int stage) { return {shared_address(shared().landed_barriers + stage)}; }

KILN_DEVICE RowLane place_in_pass(int pass) {
  return {pass * kPassKeys + int(threadIdx.x / kRowLanes), int(threadIdx.x % kRowLanes)};
}

// Runs kStages - 1 steps ahead of the arithmetic, across segments. A load returns only after the
// copies issued before it, so look-ups are rare where they can be, and go out ahead of the copies.
struct Loader {
  // Then one look-up serves 32 steps, a step for each lane.
  static constexpr bool kOnePagePerStep = !kSparse && kPageKeys % kKeys == 0;

  Schedule schedule;
  Segment rest{};  // the steps of a segment that are still to load
  int entries[kPasses];
  int next_lane = 0;

  KILN_DEVICE void look_up(const Params& params) {
    const bool opens = rest.steps == 0;
    if (opens) rest = schedule.next(params, threadIdx.x == 0);
    if constexpr (kOnePagePerStep) {
      if (!opens && next_lane < 32) return;
      entries[0] = entry_of_key(params, rest, rest.first_key + lane_index() * kKeys);
      next_lane = 0;
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        entries[pass] = entry_of_key(params, rest, rest.first_key + place_in_pass(pass).row);
      }
    }
  }

  KILN_DEVICE void load_step(const Params& params, int stage) {
    if (rest.steps > 0) {
      const int first_key = rest.first_key;
      const bool by_tma = kUsesTma && first_key + kKeys <= rest.kv_len;
      int own[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        own[pass] = kOnePagePerStep ? __shfl_sync(kAllLanes, entries[0], next_lane) : entries[pass];
        if (kOnePagePerStep && first_key + place_in_pass(pass).row >= rest.kv_len) own[pass] = -1;
      }
      ++next_lane;
      --rest.steps;
      rest.first_key += kKeys;
      if (by_tma) load_boxes(params, stage, own, first_key);
      look_up(params);
      if (!by_tma) gather(params, stage, own, first_key);
    }
    if constexpr (!kUsesTma) commit_copies();
  }

  KILN_DEVICE void publish_if_done() {
    if (threadIdx.x == 0) schedule.publish_if_done();
    __syncwarp();
  }

 private:
  static KILN_DEVICE void gather(const Params& params, int stage, const int* own, int first_key) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const RowLane at = place_in_pass(pass);
      copy_key(params, tile_address(stage), at, own[pass], first_key);
      if (kSparse && at.lane == 0) {
        shared().listed[stage][at.row] = in_cache(params, own[pass], first_key);
      }
    }
    if constexpr (kUsesTma) landed(stage).arrive_after_copies();
  }

  // The warps whose rows lie in a box deal out its panels.
  static KILN_DEVICE void load_boxes(const Params& params, int stage, const int* pages,
                                     int first_key) {
    if constexpr (kUsesTma) {
      constexpr int kBoxWarps = kUsesTma ? kBoxKeys * kRowLanes / 32 : 1;
      static_assert(kBoxKeys <= kPassKeys);
      landed(stage).arrive_expecting(kTileBytes / kThreads);
      const int warp = threadIdx.x / 32;
      const int panel = warp % kBoxWarps + lane_index() * kBoxWarps;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kPassKeys + warp / kBoxWarps * kBoxKeys;
        if (panel > kRopePanel) continue;
        tma_load(tile_address(stage) + panel * kPanelBytes + row * 128,
                 panel < kRopePanel ? params.latent_map : params.rope_map, landed(stage),
                 params.evict_first ? kEvictFirst : kEvictNormal, panel % kRopePanel * 64,
                 u32(first_key + row) % kPageKeys, pages[pass]);
      }
      __syncwarp();
    }
  }
};

struct Attention {
  const Params& params;
  const Segment& segment;
  const int warp;

  u32 q[kRowTiles][kRopePanel + 1][4];
  RowSoftmax softmax[kRowTiles];  // of row threadIdx.x / 16, over this thread's keys only
  float row_scales[kRowTiles];    // of the same row
  Accumulator<64> out[kRowTiles];
  StoredAngle angle;

  KILN_DEVICE void begin(AngleReader& angle_reader, float scale) {
    if constexpr (kRotates) angle = angle_reader.read(params, segment.request, lane_index());
    const int first_pair = warp % kSlices * 8 + lane_index() % 4;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      out[tile].clear();
      row_scales[tile] = scale;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = tile * 16 + lane_index() / 4 + 8 * half;
        const auto pairs_of = [&](const RowTensor& tensor) {
          return reinterpret_cast<const u32*>(query_row(tensor, segment.first_row + row));
        };
        const u32* latent = pairs_of(params.q_latent) + first_pair;
        const u32* rope = pairs_of(params.q_rope) + first_pair;
#pragma unroll
        for (int panel = 0; panel <= kRopePanel; ++panel) {
          const u32* pairs = panel < kRopePanel ? latent + panel * 32 : rope;
          q[tile][panel][half] = row < segment.rows ? pairs[0] : 0;
          q[tile][panel][half + 2] = row < segment.rows ? pairs[4] : 0;
        }
      }
    }
  }

  // Waits for what begin() loads.
  KILN_DEVICE void prepare_queries() {
    const int lane = lane_index();
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (kQNorm && warp < kSlices) {
        SquareSums squares;
#pragma unroll
        for (const auto& pairs : q[tile]) squares.add(pairs);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float sum = squares.of_row(half, lane);
          if (lane % 4 == 0) square_sum(warp, tile * 16 + lane / 4 + 8 * half) = sum;
        }
      }
      if constexpr (kRotateQ) {
        rotate_queries(q[tile][kRopePanel], warp % kSlices, angle.widen(params), lane);
      }
    }
  }

  // After a barrier.
  KILN_DEVICE void fold_norm_into_scales() {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      float sum = 0.0f;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        sum += square_sum(slice, tile * 16 + threadIdx.x / 16);
      }
      row_scales[tile] = normed_scale(params, row_scales[tile], sum);
    }
  }

  KILN_DEVICE void score(int stage) {
    const int lane = lane_index();
    const int slice = warp % kSlices;
#pragma unroll
    for (int run = 0; run < kWarpKeys; run += 16) {
      const int first_key = warp / kSlices * kWarpKeys + run;
      const u32 keys = tile_address(stage) +
                       swizzled(first_key + lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2);
      float scores[kRowTiles][8] = {};
#pragma unroll
      for (int panel = 0; panel <= kRopePanel; ++panel) {
        u32 k[4];
        load_matrices(k, keys + panel * kPanelBytes);
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma(scores[tile], q[tile][panel], k);
          mma(scores[tile] + 4, q[tile][panel], k + 2);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* row = shared().scores[slice][tile * 16 + lane / 4 + i % 2 * 8];
          *reinterpret_cast<float2*>(row + first_key + i / 2 * 8 + lane % 4 * 2) = {
              scores[tile][2 * i], scores[tile][2 * i + 1]};
        }
      }
    }
  }

  // Sixteen lanes share a row, each with a pair of every 32 keys.
  KILN_DEVICE void weigh(int stage, int step) {
    const int lane_key = threadIdx.x % 16 * 2;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      const int row = tile * 16 + threadIdx.x / 16;
      const float scale = row_scales[tile];
      float2 scores[kKeys / 32];
      float top = minus_infinity();
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        scores[i] = masked_scores(stage, step, row, lane_key + 32 * i);
        top = fmaxf(top, fmaxf(scores[i].x, scores[i].y));
      }
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) {
        top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
      }
      const Rescale rescale = softmax[tile].raise(top, scale);
      if (lane_key == 0) shared().rescale[row] = rescale;
#pragma unroll
      for (int i = 0; i < kKeys / 32; ++i) {
        const float first = softmax[tile].weigh(scores[i].x, scale);
        const float second = softmax[tile].weigh(scores[i].y, scale);
        *reinterpret_cast<u32*>(&shared().probabilities[row][lane_key + 32 * i]) =
            pack(first, second);
      }
    }
  }

  KILN_DEVICE void accumulate(int stage) {
    const int lane = lane_index();
    const u32 panel = tile_address(stage) + warp * kPanelBytes;
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) out[tile].rescale(shared().rescale + tile * 16);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      u32 p[kRowTiles][4];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const Element* row = shared().probabilities[tile * 16 + lane % 16];
        load_matrices(p[tile], shared_address(row + key + lane / 16 * 8));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 v[4];
        load_matrices_transposed(v, panel + swizzled(key + lane % 16, 2 * i + lane / 16));
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma(out[tile].sums + 8 * i, p[tile], v);
          mma(out[tile].sums + 8 * i + 4, p[tile], v + 2);
        }
      }
    }
  }

  KILN_DEVICE void finish() {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      RowSoftmax total = softmax[tile];
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) {
        total.denominator += __shfl_xor_sync(kAllLanes, total.denominator, distance);
      }
      if (threadIdx.x % 16 == 0) shared().totals[tile * 16 + threadIdx.x / 16] = total;
      if (kUnrotateOut && warp == kRopePanel) out[tile].unrotate(angle.widen(params));
    }
    __syncthreads();
    // NVRTC would not unroll a loop here, and would move the sums to local memory.
    out[0].finish(params, segment, shared().totals, 0, warp * 64);
    if constexpr (kRowTiles == 2) {
      out[kRowTiles - 1].finish(params, segment, shared().totals, 16, warp * 64);
    }
  }

 private:
  // In the padding of the slice's scores.
  static KILN_DEVICE float& square_sum(int slice, int row) {
    return shared().scores[slice][row][kKeys];
  }

  KILN_DEVICE float2 masked_scores(int stage, int step, int row, int key) const {
    float2 sum = {0.0f, 0.0f};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float2 part = *reinterpret_cast<const float2*>(&shared().scores[slice][row][key]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    const int end = segment.keys_end(row) - segment.first_key - step * kKeys;
    const auto visible = [&](int each) {
      return kSparse ? shared().listed[stage][each] : each < end;
    };
    return {visible(key) ? sum.x : minus_infinity(), visible(key + 1) ? sum.y : minus_infinity()};
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    mla_portable(const __grid_constant__ Params params) {
  if constexpr (kUsesTma) {
    if (threadIdx.x < kStages) landed(threadIdx.x).init(kThreads);
    prefetch_cache_maps(params);
    publish_barriers();
  }
  wait_for_previous_kernel();
  const float scale = params.scale_log2 * cache_scale(params);
  take_head_start(params);
  start_schedule(params, shared().schedule, shared().scratch);
  Schedule schedule = shared().schedule;

  Loader loader{schedule};
  loader.look_up(params);
  AngleReader angle_reader;
  if (kRotates && loader.rest.steps > 0)
    angle_reader.look_up(params, loader.rest.request, lane_index());
  loader.publish_if_done();
  // Loads of queries would return only after earlier copies, but TMA's do not hold them up.
  constexpr int kLoadsBeforeQueries = kUsesTma ? 1 : 0;
  if constexpr (kUsesTma) loader.load_step(params, 0);

  const int warp = warp_index();
  int stage = 0;
  u32 parity = 0;
  for (int loaded = kLoadsBeforeQueries;; loaded = kStages - 1) {
    const Segment segment = schedule.next(params, false);
    if (segment.steps == 0) break;
    Attention attention{params, segment, warp};
    attention.begin(angle_reader, scale);
#pragma unroll 1
    for (int each = loaded; each < kStages - 1; ++each) loader.load_step(params, each);
    loader.publish_if_done();
    attention.prepare_queries();
#pragma unroll 1
    for (int step = 0; step < segment.steps; ++step) {
      if constexpr (!kUsesTma) wait_for_copies<kStages - 2>();
      if constexpr (kFp8) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          widen_key(tile_address(stage), place_in_pass(pass));
        }
      }
      __syncthreads();
      loader.load_step(params, stage == 0 ? kStages - 1 : stage - 1);
      if constexpr (kUsesTma) landed(stage).wait(parity);
      attention.score(stage);
      __syncthreads();
      if (kQNorm && step == 0) attention.fold_norm_into_scales();
      attention.weigh(stage, step);
      __syncthreads();
      attention.accumulate(stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (stage == 0) parity ^= 1;
    }
    attention.finish();
  }
  loader.publish_if_done();
}
