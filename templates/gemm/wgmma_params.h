// The arguments of the wgmma GEMM and of the kernel that quantises its input.
#pragma once

#include "common/tensor_map.h"
#include "gemm/params.h"

namespace kiln::gemm {

struct WgmmaParams {
  TensorMap weights;
  TensorMap contiguous_x;
  Grouping grouping;
  Stripes stripes;
  Epilogue epilogue;
  const float* weight_scales;  // FP8; each expert's are compact
  long long scale_expert_stride;
  const float* x_scales;  // FP8: one for each row of x
  const void* gathered_x;
  unsigned short* out;
  long long out_stride;
  unsigned x_stride_bytes;
  bool grouping_is_old;
};

struct QuantizeParams {
  const unsigned short* x;
  long long x_stride;
  long long rows;
  unsigned char* bytes;
  float* scales;
  const float* fixed_scale;  // null: each row gets its own
  bool x_is_old;             // older than the kernel ahead
};

}  // namespace kiln::gemm
