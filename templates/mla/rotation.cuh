// RoPE of the queries, and its inverse on the output. Angle i turns the rope part's pair (2i, 2i +
// 1).
//
// Only sparse attention rotates, so all of a segment's rows are one token's. A warp holds that
// token's 32 angles, one in each lane.
#pragma once

#include "common/memory.cuh"
#include "common/rope_table.cuh"
#include "common/threads.cuh"
#include "mla/rows.cuh"

constexpr bool kRotates = kRotateQ || kUnrotateOut;
constexpr int kAngles = kRopeDim / 2;
static_assert(kAngles == 32);

struct alignas(8) Angle {
  float cos;
  float sin;

  KILN_DEVICE Angle of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, cos, lane), __shfl_sync(kAllLanes, sin, lane)};
  }

  KILN_DEVICE Angle inverse() const { return {cos, -sin}; }

  KILN_DEVICE float2 turn(float2 pair) const {
    return {__fmaf_rn(pair.x, cos, -__fmul_rn(pair.y, sin)),
            __fmaf_rn(pair.y, cos, __fmul_rn(pair.x, sin))};
  }
};

// As the table has it. Nothing waits for the load until widen().
struct StoredAngle {
  u32 cos;
  u32 sin;

  KILN_DEVICE Angle widen(const Params& params) const {
    if (params.cos_sin.is_float32) return {__uint_as_float(cos), __uint_as_float(sin)};
    return {unpack(cos).x, unpack(sin).x};
  }
};

// A block takes its tokens in order, so one look-up serves 32 of them, a position for each lane.
struct AngleReader {
  int first_token = -32;
  int position = 0;

  // Ahead of read(), it saves that a wait.
  KILN_DEVICE void look_up(const Params& params, int token, int lane) {
    if (token - first_token < 32) return;
    first_token = token;
    position =
        position_of(params.positions, params.cos_sin, min(token + lane, params.batch.tokens - 1));
  }

  KILN_DEVICE StoredAngle read(const Params& params, int token, int lane) {
    const kiln::RopeTable& table = params.cos_sin;
    look_up(params, token, lane);
    const i64 own = entry(table, token, lane);
    const i64 next = entry(table, token + 1, 2 * lane);
    if (table.is_float32) {
      const u32* entries = static_cast<const u32*>(table.data);
      prefetch_to_l2(entries + next);
      return {entries[own], entries[own + kAngles]};
    }
    const Element* entries = static_cast<const Element*>(table.data);
    prefetch_to_l2(entries + next);
    return {entries[own], entries[own + kAngles]};
  }

 private:
  KILN_DEVICE i64 entry(const kiln::RopeTable& table, int token, int column) const {
    return __shfl_sync(kAllLanes, position, token - first_token) * table.stride + column;
  }
};

// Turns the four registers of an mma's A operand: 16 rows by the rope part's dims from 16 x `step`.
KILN_DEVICE void rotate_queries(u32* pairs, int step, Angle lane_angle, int lane) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Angle angle = lane_angle.of_lane(8 * step + 2 * i + lane % 4);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 turned = angle.turn(unpack(pairs[i + half]));
      pairs[i + half] = pack(turned.x, turned.y);
    }
  }
}
