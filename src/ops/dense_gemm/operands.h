// What both backends make of a run's tensors.
#pragma once

#include <kiln/gemm.h>

#include <vector>

#include "dense_gemm/params.h"
#include "ops/dense_gemm/descriptor.h"
#include "ops/operation.h"

namespace kiln::dense_gemm {

// The input, as a GEMM multiplies it.
struct Input {
  void* values;
  std::int64_t stride;
  InputScales scales;  // of FP8
};

// Converts x, if it is not already in the form that a backend multiplies.
class InputCast {
 public:
  InputCast(const Descriptor& descriptor, bool to_fp8) : descriptor_(descriptor), to_fp8_(to_fp8) {}

  void append_kernel(std::vector<KernelSpec>& specs) const;
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t rows) const;

  // `kernel` is not used unless one was appended.
  [[nodiscard]] Input launch(const Kernel& kernel, const kiln_gemm_args& args,
                             CUdeviceptr workspace, const Stream& stream) const;

 private:
  [[nodiscard]] bool needed() const { return to_fp8_ != descriptor_.fp8_x; }

  const Descriptor& descriptor_;
  bool to_fp8_;
};

// Beyond those of the shape.
std::vector<Constant> result_constants(const Descriptor& descriptor);

Results results_of(const Descriptor& descriptor, const kiln_gemm_args& args);
gemm::Epilogue epilogue_of(const Descriptor& descriptor, const kiln_gemm_args& args);
const float* weight_scales_of(const kiln_gemm_args& args);

}  // namespace kiln::dense_gemm
