// The requests of a StateWorkload, and the tensors that have a row for each of their tokens.
#pragma once

#include <random>

#include "reference/host_tensor.h"
#include "reference/mirrored_tensor.h"
#include "reference/state_pool.cuh"
#include "reference/state_workload.h"

namespace kiln::reference {

class SequenceBatch {
 public:
  explicit SequenceBatch(const StateWorkload& workload);

  // Seed 0 keeps the workload's lengths. Others move and shorten them. Slots are drawn anew.
  void draw(std::uint64_t seed, CUstream stream);

  [[nodiscard]] Index tokens() const { return workload_.tokens(); }
  [[nodiscard]] Index pool_slots() const;

  // Of the requests that are not padding.
  [[nodiscard]] const std::vector<Sequence>& sequences() const { return sequences_; }
  [[nodiscard]] Index live_tokens() const;
  [[nodiscard]] std::string name_token(Index token) const;

  // Null where the workload passes none.
  [[nodiscard]] const DLTensor* q_starts() const { return q_starts_.get(); }
  [[nodiscard]] const DLTensor* state_slots() const { return state_slots_.get(); }
  [[nodiscard]] const DLTensor* has_state() const { return has_state_view_.get(); }

 private:
  [[nodiscard]] std::vector<int> draw_starts(std::uint64_t seed, std::mt19937_64& random) const;
  void upload_has_state(const std::vector<int>& flags, CUstream stream);

  StateWorkload workload_;
  std::vector<Sequence> sequences_;
  UploadedTensor q_starts_;
  UploadedTensor state_slots_;
  DeviceBuffer has_state_;
  TensorView has_state_view_;
};

// A random [tokens, width] input, whose rows of no sequence hold NaN.
class TokenInput {
 public:
  TokenInput() = default;  // an absent argument

  // Its columns lie `spacing` apart, from element `first` of each row, and `gap` elements follow.
  TokenInput(ElementType dtype, Index tokens, Index width, Index gap, Index first = 0,
             Index spacing = 1);

  void draw(const Kernel& fill, const SequenceBatch& batch, const Distribution& distribution,
            CUstream stream) const;

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }
  [[nodiscard]] InputRows rows() const;

 private:
  Strided layout_;
  DeviceBuffer buffer_;
  TensorView view_;
};

// An output of [tokens, channels], which is judged in runs of `width` channels.
class TokenOutput {
 public:
  TokenOutput(ElementType dtype, Index tokens, Index channels, Index width, Index gap,
              const KernelLoader& load);

  [[nodiscard]] const DLTensor* get() const { return view_.get(); }
  void poison(CUstream stream) const;

  // All poison, for the reference to write the rows of its sequences.
  float* blank_expected(CUstream stream);

  // The last two are as in CompareParams.
  [[nodiscard]] Verdict verify(const SequenceBatch& batch, double tolerance, CUstream stream,
                               float least_rms = 0, const float* term_sizes = nullptr);

 private:
  Output output_;
  TensorView view_;
};

// Weights in float32 or as elements, and for the reference the same values as floats.
class WeightInput {
 public:
  WeightInput() = default;  // an absent argument
  WeightInput(DLDataType dtype, const std::vector<Index>& shape,
              const std::function<double()>& draw, CUstream stream);

  [[nodiscard]] const DLTensor* get() const { return tensor_.get(); }
  [[nodiscard]] const float* floats() const { return data_of<float>(floats_); }

 private:
  MirroredTensor tensor_;
  DeviceBuffer floats_;
};

}  // namespace kiln::reference
