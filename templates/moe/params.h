// The MoE kernels' arguments and workspace records, shared by host and device.
//
// A slot is one of a token's top_k choices, or one of the shared experts that follow them. Grouping
// gives every slot that names a stored expert a row, such that each expert's rows are consecutive.
#pragma once

#include "gemm/params.h"

namespace kiln::moe {

enum class Scalar : unsigned char { kFloat32, kBf16, kFp16, kInt32, kInt64 };

// A routing tensor, [tokens, columns]. Strides are in elements.
struct RoutingMatrix {
  void* data;  // null: absent
  long long token_stride;
  long long column_stride;
  Scalar type;
};

struct RouteParams {
  RoutingMatrix logits;  // absent: route by ids and weights
  RoutingMatrix ids;
  RoutingMatrix weights;
  RoutingMatrix shared_weights;
  const float* bias;  // null: none
  long long bias_stride;
  const int* expert_map;  // null: every expert is stored under its own index
  long long expert_map_stride;
  float scale;
};

// The "route" operation, which writes route.ids and route.weights.
struct TopKParams {
  RouteParams route;
  int tokens;
};

constexpr int kNoRow = -1;

struct alignas(8) SlotResult {
  int row;       // kNoRow: skipped
  float weight;  // of the expert's output; 0 if skipped
};

struct alignas(16) SlotChoice {
  int expert;  // negative: skipped
  int rank;    // among one grouping block's slots of that expert
  float weight;
};

// A batch of this many tokens is counted and placed by one block, in one launch.
constexpr int kOneBlockTokens = 32;

// All but `route` number tokens from `first_token`.
struct GroupParams {
  RouteParams route;
  gemm::Grouping grouping;
  SlotResult* slots;
  SlotChoice* choices;
  int* block_counts;    // [blocks, stored experts]
  int* stripe_reports;  // to be cleared
  int first_token;
  int tokens;
  int token_tile;
  bool count;
  bool place;
};

struct CombineParams {
  const SlotResult* slots;
  const unsigned short* rows;
  unsigned short* out;
  long long out_stride;
  int tokens;
  gemm::Stripes stripes;
};

}  // namespace kiln::moe
