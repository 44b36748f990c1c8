// The delta rule's tensors have an axis of heads, and may have gaps between them.
#pragma once

#include "descriptor/tensor.h"
#include "reference/delta_rule.cuh"
#include "reference/delta_rule_workload.h"
#include "reference/state_batch.h"

namespace kiln::reference {

// The reference's view of `data`, which is laid out as `tensor`. Missing axes get stride 0.
template <typename T>
DeltaArray<T> array_like(const DLTensor* tensor, T* data) {
  if (tensor == nullptr) return {};
  const auto stride = [&](int axis) { return axis < tensor->ndim ? stride_of(*tensor, axis) : 0; };
  return {data, stride(0), stride(1), stride(2)};
}

// Each row of `rows` as `heads` runs of `width`, evenly spread over it.
TensorView split_into_heads(const DLTensor& rows, Index heads, Index width);

// A TokenInput of [tokens, heads, width].
class HeadInput {
 public:
  HeadInput() = default;  // an absent argument

  // A width of 1 leaves out the last axis.
  HeadInput(ElementType dtype, const StateWorkload& workload, Index heads, Index width);

  [[nodiscard]] const TokenInput& rows() const { return rows_; }
  [[nodiscard]] const DLTensor* get() const {
    return view_.get() != nullptr ? view_.get() : rows_.get();
  }
  [[nodiscard]] DeltaArray<Bits> array() const;

 private:
  TokenInput rows_;
  TensorView view_;
};

// A WeightInput with `gap` more elements after each run of its last axis.
class SpacedWeights {
 public:
  SpacedWeights() = default;  // an absent argument
  SpacedWeights(DLDataType dtype, const std::vector<Index>& shape, Index gap,
                const std::function<double()>& draw, CUstream stream);

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }
  [[nodiscard]] DeltaArray<const float> array() const { return array_like(get(), whole_.floats()); }

 private:
  WeightInput whole_;
  TensorView view_;
};

// The batch's sequences, with the drafts that each leaves and accepts.
class DraftBatch {
 public:
  void draw(const delta_rule::Descriptor& descriptor, const DeltaRuleWorkload& workload,
            const SequenceBatch& batch, std::uint64_t seed, CUstream stream);

  [[nodiscard]] const std::vector<DeltaRequest>& requests() const { return requests_; }

  // Null without draft_tokens.
  [[nodiscard]] const DLTensor* draft_lens() const { return draft_lens_.get(); }
  [[nodiscard]] const DLTensor* accepted_lens() const { return accepted_lens_.get(); }

  // Sets the requests, and which of them owns each token.
  void describe(DeltaParams& params) const;

 private:
  std::vector<DeltaRequest> requests_;
  DeviceBuffer device_requests_;
  DeviceBuffer request_of_token_;
  UploadedTensor draft_lens_;
  UploadedTensor accepted_lens_;
};

}  // namespace kiln::reference
