#pragma once

#include <vector>

#include "reference/delta_rule.cuh"
#include "reference/delta_rule_workload.h"
#include "reference/host_tensor.h"
#include "reference/mirrored_tensor.h"

namespace kiln::reference {

// From 0 to 1.
inline double uniform(std::uint64_t random) { return static_cast<double>(random >> 11) * 0x1p-53; }

// Which rows and slots the requests have, after a seed has dealt the workload's lengths anew.
struct DeltaRuleBatch {
  DeltaRuleBatch() = default;
  DeltaRuleBatch(const delta_rule::Descriptor& descriptor, const DeltaRuleWorkload& workload,
                 std::uint64_t seed);

  static Index slots_for(const DeltaRuleWorkload& workload) {
    return std::ssize(workload.lengths) + 2;
  }

  std::vector<DeltaRequest> served;  // without the padding ones
  std::vector<int> request_of_token;
  std::vector<int> q_starts, state_slots, has_state, draft_lens, accepted_lens;
};

// A tensor of [tokens, heads, ...] that is drawn on the GPU. Rows of no request hold NaN.
class TokenTensor {
 public:
  TokenTensor() = default;  // an absent argument

  // A width of 1 leaves out the last axis.
  TokenTensor(DLDataType dtype, Index tokens, Index heads, Index width, bool strided);

  // `lead`, if it is not 0, starts every head, and the rest are whole numbers.
  void draw(const Kernel& fill, const DeltaRuleBatch& batch, std::uint64_t seed, float deviation,
            float lead, CUstream stream);
  void draw_on_host(const DeltaRuleBatch& batch, std::uint64_t seed, float mean, float deviation,
                    CUstream stream);

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }
  [[nodiscard]] DeltaInput input() const { return {data_of<Bits>(buffer_), layout_}; }
  [[nodiscard]] std::vector<Bits> download(CUstream stream) const {
    return to_host<Bits>(buffer_, stream);
  }

 private:
  Strided layout_;
  DeviceBuffer buffer_;
  TensorView view_;
};

// A small argument that is drawn on the host, and the same values as compact floats.
class SmallTensor {
 public:
  SmallTensor() = default;  // an absent argument
  SmallTensor(DLDataType dtype, const std::vector<Index>& shape, Index gap = 0,
              std::vector<int> order = {});

  // `value` gets each compact index. Where it returns NaN, the tensor holds NaN.
  void draw(const std::function<double(Index)>& value, CUstream stream);

  [[nodiscard]] const DLTensor* get() const { return mirror.get(); }
  [[nodiscard]] const float* floats() const { return data_of<float>(floats_); }
  [[nodiscard]] Index offset(Index compact_index) const;

  MirroredTensor mirror;

 private:
  Index count_ = 0;
  DeviceBuffer floats_;
};

}  // namespace kiln::reference
