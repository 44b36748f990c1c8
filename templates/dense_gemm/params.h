// The dense GEMM's arguments, shared by host and device. Strides are in elements.
#pragma once

#include "common/tensor_map.h"
#include "gemm/portable_params.h"

namespace kiln::dense_gemm {

constexpr int kScaleBlock = 128;  // inputs, and weight rows, that share an FP8 scale

// The first kElementOutputs outputs go to `elements`, and the rest to `floats`.
struct Results {
  unsigned short* elements;
  long long element_stride;
  float* floats;
  long long float_stride;
  const void* residual;  // of the same type as the outputs; null: none
  long long residual_stride;
};

struct InputScales {
  float* values;
  long long row_stride;
  long long block_stride;
};

struct WgmmaParams {
  TensorMap weights;
  TensorMap x;
  TensorMap residual;  // for prefetching, as 16-bit units
  Results results;
  gemm::Epilogue epilogue;
  InputScales x_scales;
  const float* weight_scales;
  int rows;
  int tile_rows;  // a multiple of kTokenStep
  // In the tiles of a cluster.
  unsigned token_tiles;
  unsigned band_tiles;
};

struct PortableParams {
  gemm::PortableParams tile;  // without a grouping or `out`
  Results results;
  int rows;
};

// Between 16-bit rows and FP8 ones, in either direction.
struct CastParams {
  unsigned short* elements;
  long long element_stride;
  unsigned char* bytes;
  long long byte_stride;
  InputScales scales;
  int rows;
};

}  // namespace kiln::dense_gemm
