// What every backend renders and passes alike.
#pragma once

#include <kiln/moe.h>

#include <vector>

#include "descriptor/tensor.h"
#include "gemm/params.h"
#include "ops/gemm/shape.h"

namespace kiln::gemm {

inline std::vector<Constant> shape_constants(const Shape& shape) {
  return {{"kFormat", static_cast<int>(shape.format)},
          {"kDepth", shape.depth},
          {"kOutputs", shape.outputs},
          {"kGroupSize", shape.group_size},
          {"kOutputBlock", shape.output_block},
          {"kDepthBlock", shape.depth_block},
          {"kActivation", static_cast<int>(shape.activation.kind)},
          {"kGateUpLayout", static_cast<int>(shape.layout)},
          {"kBias", shape.bias},
          {"kGathers", shape.gathers},
          {"kWeighsRows", shape.weighs_rows}};
}

inline std::vector<GeneratedFile> generated_files(const Shape& shape) {
  if (!shape.activation.expression) return {};
  return {{"generated/activation.cuh", shape.activation.expression->code->source()}};
}

inline Epilogue epilogue_of(const Shape& shape, const kiln_expert_weights& weights) {
  const DLTensor* bias = weights.bias;
  return {bias == nullptr ? nullptr : address_of<const unsigned short>(*bias),
          bias == nullptr ? 0 : stride_of(*bias, 0), shape.activation.limit,
          shape.activation.alpha};
}

}  // namespace kiln::gemm
