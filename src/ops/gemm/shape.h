// One projection of a set of experts. Templates get each enum as its number.
#pragma once

#include <cstdint>

#include "render/kernel_spec.h"
#include "variants/variants.h"

namespace kiln::gemm {

enum class WeightFormat : std::uint8_t {
  kElement = 0,
  kFp8Tensor = 1,   // scales: float32 [experts, 2] (gate, up) if gated, else [experts, 1]
  kFp8Channel = 2,  // scales: float32 [experts, N]
  kFp8Block = 3,    // scales: float32 [experts, blocks of N, blocks of K]; gate and up apart
  kMxfp4 = 4,       // this and the next two run packed
  kNvfp4 = 5,
  kInt4 = 6,
};

enum class GateUpLayout : std::uint8_t { kGateFirst = 0, kUpFirst = 1, kInterleaved = 2 };

struct Activation {
  enum class Kind : std::uint8_t {
    kNone = 0,
    kGelu = 1,
    kGeluTanh = 2,
    kRelu2 = 3,
    kExpression = 4,
    kSwiglu = 5,  // this and the rest are gated
    kGeglu = 6,
    kGegluTanh = 7,
    kClampedSwiglu = 8,  // (clamp(up, limit) + 1) g sigmoid(alpha g), where g = min(gate, limit)
    kGatedExpression = 9,
  };

  struct Expression {
    std::string text;
    std::shared_ptr<const variants::Variant> code;
  };

  Kind kind = Kind::kNone;
  float limit = 0;
  float alpha = 0;
  std::shared_ptr<const Expression>
      expression;  // shared, since a run copies shapes but must not allocate

  [[nodiscard]] bool gated() const { return kind >= Kind::kSwiglu; }
};

struct Shape {
  ElementType dtype = ElementType::kBf16;  // of the input and the output
  WeightFormat format = WeightFormat::kElement;
  int experts = 0;
  int depth = 0;           // K
  int outputs = 0;         // after the activation
  int group_size = 0;      // int4: weights along K that share a scale
  int output_block = 128;  // FP8 blocks: 128 or 64
  int depth_block = 128;
  Activation activation;
  GateUpLayout layout = GateUpLayout::kGateFirst;
  bool bias = false;           // the tensor may still be absent, as on all ranks but one
  bool gathers = false;        // input rows are found through Grouping::row_tokens
  bool weighs_rows = false;    // Grouping::row_weights multiply the products, ahead of the bias
  bool feeds_combine = false;  // so its output may lie in Stripes
  bool batch_invariant = false;

  [[nodiscard]] int weight_rows() const { return activation.gated() ? 2 * outputs : outputs; }
  [[nodiscard]] bool is_fp8() const {
    return format >= WeightFormat::kFp8Tensor && format <= WeightFormat::kFp8Block;
  }
  [[nodiscard]] bool is_packed() const { return format >= WeightFormat::kMxfp4; }
};

}  // namespace kiln::gemm
