// Reads tokens' positions.
#pragma once

#include "common/numeric.cuh"
#include "common/rope_table.h"

KILN_DEVICE i64 index_of(const kiln::TokenIndices& indices, u32 token) {
  const i64 offset = token * indices.stride;
  return indices.is_int64 ? static_cast<const i64*>(indices.data)[offset]
                          : static_cast<const int*>(indices.data)[offset];
}

// A position outside the table is clamped to it.
KILN_DEVICE int position_of(const kiln::TokenIndices& positions, const kiln::RopeTable& table,
                            u32 token) {
  return min(max(index_of(positions, token), i64{0}), i64{table.last_position});
}
