// The Hopper kernel's scoring warpgroup: Q K' and the softmax. Its first thread also schedules,
// between segments, when the registers of Q are free.
#pragma once

#include "mla/hopper_layout.cuh"
#include "mla/query_norm.cuh"

constexpr int kLatentSteps = kLatentDim / kMmaDepth;
// ptxas gives wgmma no register below 24 and keeps two more, which leaves 158 for Q and the scores.
constexpr int kMostHeldSteps = 31;
constexpr int kHeldSteps = kRopeIsValue ? kLatentSteps : kMostHeldSteps;
// kHandOverStep counts the last kMostHeldSteps products.
constexpr int kStepsAfterHandOver = kMostHeldSteps - kHandOverStep;
constexpr int kHeldHandOverStep =
    kStepsAfterHandOver < kHeldSteps ? kHeldSteps - kStepsAfterHandOver : 0;
constexpr int kRopeSteps = kRopeDim / kMmaDepth;
constexpr int kScores = kKeys / 2;
constexpr int kScorersBarrier = 1;

// A lane's 16 probabilities of a row may sum to this before its warp looks for new maxima. Above
// 4,096, a score has passed kMaximumSlack. Up to 255 none has, so a row's maximum rises at the same
// steps whichever rows share its warp.
constexpr float kMostLaneSum = kInvariant ? 255.0f : 4096.0f;
static_assert(kMaximumSlack == 8.0f);

// Predicated, since a branch among wgmmas would serialise them.
KILN_DEVICE void arrive_if(bool condition, Barrier barrier) {
  asm volatile(
      "{\n"
      ".reg .pred wanted;\n"
      "setp.ne.b32 wanted, %0, 0;\n"
      "@wanted mbarrier.arrive.shared.b64 _, [%1];\n"
      "}" ::"r"(int{condition}),
      "r"(barrier.address)
      : "memory");
}

// One step's A operand, unswizzled: matrices of 8 rows x 16 bytes, two side by side.
struct StepOperand {
  u32 address;

  KILN_DEVICE u32 chunk_address(int row, int chunk) const {
    return address + row / 8 * 256 + chunk * 128 + row % 8 * 16;
  }

  KILN_DEVICE u64 descriptor() const {
    return u64{256 / 16} << 32 | (128 / 16) << 16 | (address & 0x3ffff) / 16;
  }
};

struct Scorer {
  const Params& params;
  const int warp;  // in the warpgroup
  u32 number = 0;  // of the segment
  StageRing stages = stage_ring();

  u32 q[4 * kHeldSteps];
  float scores[kScores];
  int lane;            // read anew for each phase of the work
  RowSoftmax rows[2];  // lane / 4 of the warp's 16, and 8 below; over this lane's keys only
  float row_scales[2];
  AngleReader angle_reader;

  KILN_DEVICE void run() {
    const float scale =
        __uint_as_float(uniform(__float_as_uint(params.scale_log2 * cache_scale(params))));
    for (;; ++number) {
      if (threadIdx.x == 0) schedule_ahead();
      __syncwarp();
      const int steps = await_segment(number);
      if (steps == 0) return;
      lane = fresh_lane();
      // With a scale for each row, no register is left to keep the common one.
      row_scales[0] = row_scales[1] = kQNorm ? params.scale_log2 * cache_scale(params) : scale;
      if constexpr (kRopeIsValue) {
        take_and_prepare_queries();
      } else {
        take_queries();
      }
      rows[0] = rows[1] = {};
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        lane = fresh_lane();
        start_scores(step > 0 && lane == 0);
        const bool masked = needs_mask(step);  // while the tensor cores work
        await_scores();
        if (masked) mask(step);
        weigh(step == 0);
        stages.advance();
      }
      lane = fresh_lane();
      fence_async_proxy();  // for the last probabilities
      store_totals();
      arrive_if(lane == 0, last_scored());
    }
  }

 private:
  KILN_DEVICE const Segment& segment() const { return segment_at(number); }
  KILN_DEVICE int own_row(int half) const { return warp * 16 + lane / 4 + 8 * half; }

  static KILN_DEVICE StepOperand last_latent() {
    return {shared_address(shared().queries.last_latent)};
  }

  KILN_DEVICE Barrier last_scored() const { return scored(stage_before(stages)); }

  // The slot's last segment has been written: store_totals waited for that.
  KILN_DEVICE void schedule_ahead() const {
#pragma unroll 1
    for (u32 each = number == 0 ? 0 : number + kSegmentsAhead; each <= number + kSegmentsAhead;
         ++each) {
      segment_at(each) = shared().schedule.next(params, true);
      scheduled(each).arrive();
    }
    shared().schedule.publish_if_done();
  }

  // This lane's 16 bytes among the warp's first 16 x 16 elements of a panel.
  KILN_DEVICE u32 lane_chunk(int panel) const {
    return tile_of(stages.stage).row_address(panel, 0) + swizzled(warp * 16 + lane % 16, lane / 16);
  }

  // The same, `step` x 16 columns further on.
  static KILN_DEVICE u32 stepped(u32 chunk, int step) {
    return (chunk ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }

  KILN_DEVICE void take_queries() {
    stages.wait_until_full();
    const u32 chunk = lane_chunk(0);
    const u32 to_spare_rope = shared_address(shared().queries.rope) - tile_of(stages.stage).address;
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      store_shared(stepped(chunk, step) + to_spare_rope,
                   load_shared(stepped(chunk, kLatentSteps + step)));
    }
    store_shared(last_latent().chunk_address(warp * 16 + lane % 16, lane / 16),
                 load_shared(stepped(chunk, kHeldSteps)));
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load_matrices(q + 4 * step, stepped(chunk, step));
    fence_async_proxy();
    named_barrier_sync(kScorersBarrier, kGroupThreads);
    arrive_if(lane == 0, scored(stages.stage));
    stages.advance();
  }

  // The stage goes back first. The rest runs beside the last segment's last P V, or while the first
  // keys land.
  KILN_DEVICE void take_and_prepare_queries() {
    StoredAngle stored;
    if constexpr (kRotates) {
      int& position = shared().queries.positions[warp * 32 + lane];
      angle_reader.position = position;
      stored = angle_reader.read(params, segment().request, lane);
      position = angle_reader.position;
    }
    stages.wait_until_full();
    const u32 chunk = lane_chunk(0);
    const u32 to_spare_rope = shared_address(shared().queries.rope) - tile_of(stages.stage).address;
    u32 rope[4 * kRopeSteps];
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load_matrices(q + 4 * step, stepped(chunk, step));
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      load_matrices(rope + 4 * step, stepped(chunk, kLatentSteps + step));
    }
    // No warp's product still reads the spare rope part.
    named_barrier_sync(kScorersBarrier, kGroupThreads);
    arrive_if(lane == 0, scored(stages.stage));
    stages.advance();

    if constexpr (kQNorm) fold_norm_into_scales(rope);
    if constexpr (kRotates) {
      const Angle angle = stored.widen(params);
      if (kUnrotateOut && warp == 0) shared().queries.angles[number % 2][lane] = angle;
#pragma unroll
      for (int step = 0; kRotateQ && step < kRopeSteps; ++step) {
        rotate_queries(rope + 4 * step, step, angle, lane);
      }
    }
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      store_matrices(stepped(chunk, step) + to_spare_rope, rope + 4 * step);
    }
    fence_async_proxy();
    named_barrier_sync(kScorersBarrier, kGroupThreads);
  }

  KILN_DEVICE void fold_norm_into_scales(const u32* rope) {
    SquareSums squares[2];  // each product waits for the last of its chain
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) squares[step % 2].add(q + 4 * step);
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) squares[step % 2].add(rope + 4 * step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = squares[0].of_row(half, lane) + squares[1].of_row(half, lane);
      row_scales[half] = normed_scale(params, row_scales[half], sum);
    }
  }

  // `hands_over`: this lane has yet to announce the previous step's probabilities.
  KILN_DEVICE void start_scores(bool hands_over) {
    stages.wait_until_full();
    fence_async_proxy();  // for the previous probabilities, and what cp.async wrote
    __syncwarp();

    const Tile keys{uniform(tile_of(stages.stage).address)};
    const Tile q_rope{shared_address(shared().queries.rope)};
    pin<4 * kHeldSteps>(q);
    pin<kScores>(scores);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      Wgmma<kKeys, false, false>::run(scores, q_rope.along_rows(step),
                                      keys.along_rows(kLatentSteps + step), step > 0);
    }
    if constexpr (kHeldSteps < kLatentSteps) {
      Wgmma<kKeys, false, false>::run(scores, last_latent().descriptor(),
                                      keys.along_rows(kHeldSteps), true);
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step == kHeldHandOverStep) arrive_if(hands_over, last_scored());
      Wgmma<kKeys, true, false>::run(scores, q + 4 * step, keys.along_rows(step), true);
    }
    wgmma_commit();
  }

  KILN_DEVICE void await_scores() {
    if (lane < 16) shared().rescale[stages.stage][warp * 16 + lane] = {};
    wgmma_wait<0>();
    pin<kScores>(scores);
    // The probabilities replace the rope panel, all of which each warp's product reads.
    if constexpr (kProbabilityPanel == kRopePanel) {
      named_barrier_sync(kScorersBarrier, kGroupThreads);
    }
  }

  KILN_DEVICE bool needs_mask(int step) const {
    if constexpr (kSparse) return shared().listed[stages.stage] != ~u64{0};
    return segment().first_key + (step + 1) * kKeys > segment().keys_end(0);
  }

  KILN_DEVICE void mask(int step) {
    const int lane_key = lane % 4 * 2;
    if constexpr (kSparse) {
      const u64 listed = shared().listed[stages.stage];
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if ((listed >> lane_key >> (i / 4 * 8 + i % 2) & 1) == 0) scores[i] = minus_infinity();
      }
    } else {
      const int first_key = segment().first_key + step * kKeys;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int end = segment().keys_end(own_row(half)) - first_key - lane_key;
#pragma unroll
        for (int i = 0; i < kScores / 2; ++i) {
          if (i / 2 * 8 + i % 2 >= end) scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
        }
      }
    }
  }

  // Leaves the probabilities in the stage. Finding the maxima would make this outlast the P V
  // beside it, and they seldom rise. So it tries the old ones, and starts over if they fail.
  KILN_DEVICE void weigh(bool first_step) {
    float2 sums = {};
    if (!first_step) sums = store_probabilities();
    if (first_step || __any_sync(kAllLanes, sums.x > kMostLaneSum || sums.y > kMostLaneSum)) {
      raise_maxima();
      sums = store_probabilities();
    }
    rows[0].denominator = __fadd_rn(rows[0].denominator, sums.x);
    rows[1].denominator = __fadd_rn(rows[1].denominator, sums.y);
  }

  KILN_DEVICE void raise_maxima() {
    __syncwarp();  // other lanes have cleared these rows' factors
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kScores; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      const Rescale rescale = rows[half].raise(top, row_scales[half]);
      if (lane % 4 == 0) shared().rescale[stages.stage][own_row(half)] = rescale;
    }
  }

  // Returns this lane's sums of its two rows.
  KILN_DEVICE float2 store_probabilities() const {
    RowSoftmax own[2] = {{rows[0].maximum}, {rows[1].maximum}};
    const u32 chunk = lane_chunk(kProbabilityPanel);
#pragma unroll
    for (int step = 0; step < kKeys / kMmaDepth; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float first = own[i % 2].weigh(scores[8 * step + 2 * i], row_scales[i % 2]);
        const float second = own[i % 2].weigh(scores[8 * step + 2 * i + 1], row_scales[i % 2]);
        pairs[i] = pack(first, second);
      }
      store_matrices(stepped(chunk, step), pairs);
    }
    return {own[0].denominator, own[1].denominator};
  }

  KILN_DEVICE void store_totals() const {
    written().wait((number + 1) % 2);  // the previous segment
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowSoftmax total = rows[half];
      total.denominator += __shfl_xor_sync(kAllLanes, total.denominator, 1);
      total.denominator += __shfl_xor_sync(kAllLanes, total.denominator, 2);
      if (lane % 4 == 0) shared().totals[own_row(half)] = total;
    }
    __syncwarp();
  }
};
