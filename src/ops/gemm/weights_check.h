// The argument checks that every user of a projection shares. They allocate only to throw.
#pragma once

#include <kiln/moe.h>

#include <cstdint>

#include "ops/gemm/shape.h"

namespace kiln::gemm {

// Exclusive. It leaves an int room to pad every expert's rows to whole tiles.
inline constexpr std::int64_t kMaxGroupedRows = (std::int64_t{1} << 31) - (1 << 20);

// How messages call the members of a kiln_expert_weights, and the axes of its values.
struct WeightNames {
  const char* values;
  const char* scales;
  const char* global_scales;
  const char* zero_points;
  const char* input_scales;
  const char* bias;
  const char* outputs;
  const char* gated_outputs;
  const char* depth;
};

void check_weights(const Shape& shape, const kiln_expert_weights& weights, int device,
                   const WeightNames& names);

// Kernels multiply a row by its stride in one 32 x 32-bit instruction.
void check_row_stride(const DLTensor& tensor, int axis, const char* name);

}  // namespace kiln::gemm
