#pragma once

#include "ops/gemm/shape.h"
#include "support/json.h"

namespace kiln::dense_gemm {

// Pieces of K start at multiples of this, which every depth of a stage divides.
constexpr int kPieceGrain = 256;

struct Descriptor {
  gemm::Shape shape;  // of one expert; its outputs include the router's
  int router_outputs = 0;
  bool fp8_x = false;
  bool float_out = false;
  bool residual = false;
  int split_k = 1;  // the most pieces

  // The columns of `out`.
  [[nodiscard]] int outputs() const { return shape.outputs - router_outputs; }
  // The leading outputs, which are stored in 16 bits.
  [[nodiscard]] int element_outputs() const { return float_out ? 0 : outputs(); }

  // These two decide the order of a row's sum, so nothing but the descriptor may enter them.
  [[nodiscard]] int piece_depth() const;
  [[nodiscard]] int pieces() const;
};

Descriptor parse_descriptor(const Json& json);
Json canonical_json(const Descriptor& descriptor);

}  // namespace kiln::dense_gemm
