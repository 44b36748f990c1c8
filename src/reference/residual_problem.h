// What the problems of kiln/residual.h share: random tensors, some of which a run changes in place.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "ops/residual/common.h"
#include "reference/mirrored_tensor.h"
#include "reference/residual.cuh"

namespace kiln::reference {

// A row's "tokens", and the "options" that all these families have.
struct ResidualWorkload {
  int tokens = 0;
  bool strided = false;  // rows have gaps, and a token's rows lie far apart
  // Of the activations. At 0.001, their mean square is about the usual norm_eps.
  double magnitude = 1;
  // Of the logits. At 30, sigmoids and softmaxes saturate.
  double sharpness = 1;
};

// `options` reads the row's "options".
ResidualWorkload parse_residual_workload(const Json& workload, const Fields& options);

Limits residual_limits(const Json& workload);

// Sizes and distributions. A family adds its own kinds of run.
std::vector<Json> residual_edge_workloads();

// `reference` names the family's file in templates/reference.
std::vector<KernelSpec> residual_kernels(const std::string& reference, const Json& descriptor);

class ResidualProblem : public Problem {
 public:
  void poison_outputs(CUstream stream) override;
  Verdict verify(CUstream stream) override;
  void redraw(std::uint64_t seed, CUstream stream) final;

 protected:
  struct Role {
    double deviation = 0;  // of what it holds before a run; 0: poison
    // Absent for an input. For rows of elements it is a relative L2 error, in units of one
    // rounding's largest; for a float it is relative to the value, or to 1 if that is larger.
    std::optional<double> tolerance;
  };

  ResidualProblem(const std::string& reference, const residual::RowFormat& format,
                  const ResidualWorkload& workload, const KernelLoader& load);

  // Each makes a tensor of one to three axes, which lives as long as the problem.
  const DLTensor* add_elements(const char* name, const std::vector<Index>& shape, const Role& role);
  const DLTensor* add_floats(const char* name, const std::vector<Index>& shape, const Role& role);

  // The largest relative error of rounding to an element.
  [[nodiscard]] double rounding() const {
    return element_ == ElementType::kBf16 ? 0x1p-8 : 0x1p-11;
  }

  // Where the reference leaves its answer for the tensor. Null for a null tensor.
  float* expected(const DLTensor* tensor);

  template <typename T = Bits>
  static InputRows<T> input(const DLTensor* tensor) {
    const residual::Rows<T> rows = residual::rows_of<T>(tensor);
    return {rows.data, rows.token_stride, rows.row_stride};
  }

  template <typename Params>
  void run_stage(Params params, typename Params::Stage stage, Index threads,
                 CUstream stream) const {
    params.stage = stage;
    params.threads = threads;
    launch(reference_, params, stream);
  }

 private:
  struct Elements {
    const char* name;
    Role role;
    Output rows;
    TensorView view;
    DeviceBuffer pristine;  // of a tensor that runs change
  };

  struct Floats {
    const char* name;
    Role role;
    MirroredTensor values;
    std::vector<Index> offsets;  // of each value, in the order of `expected`
    DeviceBuffer expected;
  };

  // Runs the reference on the tensors as they are, and waits for the stream.
  virtual void solve(CUstream stream) = 0;

  void draw(Elements& tensor, std::uint64_t seed, CUstream stream) const;
  void check(Elements& tensor, CUstream stream, Verdict& verdict) const;
  static void check(Floats& tensor, CUstream stream, Verdict& verdict);

  ElementType element_;
  bool strided_;
  KernelLoader load_;
  Kernel fill_;
  Kernel reference_;
  std::deque<Elements> elements_;
  std::deque<Floats> floats_;
};

}  // namespace kiln::reference
