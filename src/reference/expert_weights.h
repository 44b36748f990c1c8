#pragma once

#include <kiln/moe.h>

#include <string>
#include <vector>

#include "descriptor/fields.h"
#include "ops/gemm/shape.h"
#include "reference/device.h"
#include "reference/moe.cuh"
#include "reference/tensor_view.h"

namespace kiln::reference {

// Workload options, named as the members. Those that a format has no use for change nothing.
struct WeightOptions {
  std::string checkpoint = "rows";  // of int4: "rows", "gptq" or "awq"
  bool zero_points = true;          // of those two
  bool input_scales = false;        // FP8 per tensor: a static scale for the input
  bool omit_bias = false;           // of the last projection, as on all ranks but one
  bool strided = false;             // gaps between rows and between experts
};

WeightOptions parse_weight_options(const Fields& options);

// The options that a projection should be checked with beyond the defaults, each with a name.
std::vector<std::pair<const char*, Json>> weight_variants(const gemm::Shape& shape);

// One projection's random weights: in a checkpoint's form for the reference, and as a run takes
// them. An input of unit variance gives products of about the same.
class ExpertWeights {
 public:
  // `input_bound` is above every input's magnitude. The weights are ready on return.
  ExpertWeights(const gemm::Shape& shape, const WeightOptions& options, float input_bound,
                const KernelLoader& load);
  ExpertWeights(const ExpertWeights&) = delete;
  ExpertWeights& operator=(const ExpertWeights&) = delete;

  static std::vector<KernelSpec> kernels(const gemm::Shape& shape);

  [[nodiscard]] const StoredWeights& stored() const { return stored_; }
  [[nodiscard]] kiln_expert_weights args() const;

 private:
  struct Tensor {
    DeviceBuffer buffer;
    TensorView view;
  };

  // `axes` follow that of experts, and `gap` poisoned elements each expert.
  PerExpert draw(Tensor& tensor, DLDataType dtype, std::vector<Index> axes, Index gap, Drawn drawn,
                 float magnitude = 1);
  void draw_values(const Kernel& fill_kernel, Index gap);
  void draw_fp8_scales(Index gap);
  void draw_fp4();
  void draw_int4(bool zero_points);
  void pack(const KernelLoader& load, Index gap);

  gemm::Shape shape_;
  StoredWeights stored_;
  Kernel draw_kernel_;
  OwnedStream stream_;
  std::uint64_t seed_;
  Tensor values_, scales_, global_scales_, zero_points_, input_scales_, bias_, packed_;
};

Nonlinearity nonlinearity_of(const gemm::Activation& activation);

// The values, scales and bias of one expert, as its checkpoint stores them.
double expert_bytes(const gemm::Shape& shape);

// Per row, as Work counts them.
double row_flops(const gemm::Shape& shape);

// Of a row's relative L2 error, after this projection and perhaps one more.
double tolerance_of(const gemm::Shape& shape);

// `gap` elements follow each group, and as many again each row.
Strided gapped_layout(Index rows, Index groups, Index width, Index gap);

// No drawn token's element is as large.
inline constexpr float kTokenBound = 4;

}  // namespace kiln::reference
