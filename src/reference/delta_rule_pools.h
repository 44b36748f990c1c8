#pragma once

#include <array>
#include <span>

#include "reference/delta_rule_inputs.h"

namespace kiln::reference {

// What a delta rule keeps between runs. All that no request may read holds NaN.
class DeltaRulePools {
 public:
  DeltaRulePools(const delta_rule::Descriptor& descriptor, const DeltaRuleWorkload& workload);

  // The states themselves are drawn by the pass kDrawStates, which must follow.
  void draw(const DeltaRuleBatch& batch, std::uint64_t seed, CUstream stream);
  void restore(CUstream stream) const;

  [[nodiscard]] const DLTensor* state() const { return state_view_.get(); }
  [[nodiscard]] DeltaPool state_params() const;

  // With a slot's margin at each end.
  [[nodiscard]] Index state_columns() const { return (slots_ + 2) * heads_ * descriptor_.head_dim; }

  // After the pass kCompareStates.
  void check_states(double tolerance, CUstream stream, Verdict& verdict) const;
  void check_conv_state(const DeltaRuleBatch& batch, const std::array<const TokenTensor*, 3>& qkv,
                        CUstream stream, Verdict& verdict);
  // `steps` are those of DeltaParams.
  void check_drafts(const DeltaRuleBatch& batch, std::span<const float> steps, double tolerance,
                    CUstream stream, Verdict& verdict);

  SmallTensor conv_state, drafts;

 private:
  void check_window(const DeltaRequest& request, Index channel,
                    const std::function<double(int position)>& input, Faults& faults);

  delta_rule::Descriptor descriptor_;
  Index slots_;
  Index heads_;  // in memory
  std::uint64_t seed_ = 0;
  DeviceBuffer state_, initial_state_, expected_state_, state_reports_, slots_with_state_;
  TensorView state_view_;
};

}  // namespace kiln::reference
