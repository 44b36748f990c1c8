// Test values for the inputs that a descriptor's expressions read, and the reference's programs.
#pragma once

#include <kiln/attention.h>

#include <random>

#include "ops/attention/descriptor.h"
#include "reference/attention.cuh"
#include "reference/device.h"
#include "reference/tensor_view.h"

namespace kiln::reference {

// `recipes` is a workload's option "inputs". For any input it may hold an object with:
//   "shape"       by default 8 along each axis but the last, which has 3,000
//   "from", "to"  the range of the random values; by default 0 to 512 for int32, else 0 to 1
//   "run"         an ascending input is "from" + (last index + row) / "run"; by default 200
//   "cpu"         a scalar stays on the CPU
class ExpressionInputs {
 public:
  ExpressionInputs(const attention::Expressions& expressions, const Json& recipes);
  ExpressionInputs(const ExpressionInputs&) = delete;
  ExpressionInputs& operator=(const ExpressionInputs&) = delete;

  // The tensors keep their addresses, and CPU scalars their values, as a graph needs.
  void draw(std::mt19937_64& random, CUstream stream);

  [[nodiscard]] std::span<const kiln_input> arguments() const { return arguments_; }

  // For the reference's kernel, which reads the same tensors.
  [[nodiscard]] AttentionExpressions on_device() const;
  [[nodiscard]] AttentionExpressions on_host() const;

 private:
  struct Tensor {
    variants::Input input;
    std::vector<std::int64_t> shape;
    double from = 0;
    double to = 0;
    int run = 0;
    bool cpu = false;
    std::vector<Byte> bytes;
    DeviceBuffer buffer;
    TensorView view;
  };

  static Tensor make_tensor(const variants::Input& input, const Json& recipe);
  static void fill(Tensor& tensor, std::mt19937_64& random);
  [[nodiscard]] variants::InputViews views(bool on_host) const;

  std::vector<ExpressionProgram> programs_;  // the mask's, then the score's
  DeviceBuffer device_programs_;
  std::vector<Tensor> tensors_;
  std::vector<kiln_input> arguments_;
};

}  // namespace kiln::reference
