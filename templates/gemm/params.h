// What every grouped GEMM kernel takes, shared by host and device.
#pragma once

namespace kiln::gemm {

// An expert's rows are cut into ceil(rows / token_tile) token tiles, and each of those has a copy
// of this record. There may be gaps between experts' rows.
struct alignas(16) ExpertRows {
  int expert;
  int first_tile;
  int first_row;
  int rows;
};

struct Grouping {
  int* tile_count;
  ExpertRows* tiles;
  int* row_tokens;     // with Shape::gathers
  float* row_weights;  // with Shape::weighs_rows
};

constexpr int kMostStripes = 64;

// An output of [stripes, rows, columns], written a stripe at a time.
struct Stripes {
  int* reports;      // a count for each stripe, from 0
  long long stride;  // in elements
  int columns;
  int reporters;  // a finished stripe's count
};

// What applies after the products. Strides are in elements.
struct Epilogue {
  const unsigned short* bias;  // null: none
  long long bias_expert_stride;
  float limit;
  float alpha;
};

}  // namespace kiln::gemm
