// Where rows lie. A query row is a (token, head) pair, numbered through the batch, heads fastest.
#pragma once

#include "common/numeric.cuh"
#include "mla/params.h"

using namespace kiln::mla;

constexpr bool kRopeIsValue = kLatentDim < kValueDim;

// lane_index(), read anew. The compiler would hoist all that derives from that one out of the
// loops, into registers that the Hopper kernel does not have.
KILN_DEVICE int fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

KILN_DEVICE char* row_at(const RowTensor& tensor, u32 outer, u32 inner) {
  return tensor.data + outer * tensor.outer_stride + inner * tensor.inner_stride;
}

KILN_DEVICE char* query_row(const RowTensor& tensor, u32 row) {
  return row_at(tensor, row / kHeads, row % kHeads);
}

KILN_DEVICE char* partial_row(const Params& params, int row) {
  return params.partials + i64{row} * (kInvariant ? kSumsRowBytes : kMeansRowBytes);
}

// The one scale of an FP8 cache, which the kernels apply to scores and outputs; otherwise 1.
KILN_DEVICE float cache_scale(const Params& params) {
  return params.device_kv_scale != nullptr ? *params.device_kv_scale : params.host_kv_scale;
}
