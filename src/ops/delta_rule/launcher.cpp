#include "ops/delta_rule/launcher.h"

#include <kiln/delta_rule.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "descriptor/tensor.h"
#include "ops/delta_rule/arguments.h"
#include "ops/resources.h"

namespace kiln::delta_rule {
namespace {

struct Workspace {
  Queue* queue;
  int* queued_requests;
  unsigned long long* meetings;
  std::size_t bytes;
};

Workspace carve(CUdeviceptr base, const Descriptor& descriptor, std::int64_t requests) {
  WorkspaceCarver carver(base);
  return {
      carver.take<Queue>(1), carver.take<int>(requests),
      carver.take<unsigned long long>(descriptor.conv_taps > 0 ? requests * descriptor.heads : 0),
      carver.bytes()};
}

template <typename T>
const T* data_of(const DLTensor* tensor) {
  return tensor == nullptr ? nullptr : address_of<const T>(*tensor);
}

template <typename T, int kAxes>
Array<T, kAxes> array_of(const DLTensor* tensor) {
  Array<T, kAxes> array{};
  if (tensor == nullptr) return array;
  array.data = address_of<T>(*tensor);
  for (int axis = 0; axis < kAxes; ++axis) array.strides[axis] = stride_of(*tensor, axis);
  return array;
}

TokenArray token_array(const DLTensor* tensor) { return array_of<unsigned short, 2>(tensor); }

Batch batch_of(const kiln_delta_rule_args& args) {
  const StateBatch batch = state_batch_of(batch_tensors(args));
  const int longest = args.max_q_len > 0 ? args.max_q_len : batch.tokens - batch.requests + 1;
  return {batch, data_of<int>(args.draft_lens), data_of<int>(args.accepted_lens),
          std::min(longest, batch.tokens) > kLongestStep};
}

class DeltaRuleLauncher final : public Launcher {
 public:
  DeltaRuleLauncher(const Descriptor& descriptor, const Tiles& tiles,
                    std::span<const Kernel> kernels, int sm_count)
      : descriptor_(descriptor),
        step_splits_(tiles.step_splits),
        wide_blocks_(tiles.wide_blocks),
        kernels_(kernels.begin(), kernels.end()),
        sm_count_(sm_count) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const Params params = params_of(*static_cast<const kiln_delta_rule_args*>(untyped), base);
    const Batch& batch = params.batch;
    if (batch.requests == 0) return;
    const int heads = batch.requests * descriptor_.value_heads;
    if (batch.has_chunk_kernel) {
      kernels_[kPlan].launch(1, &params, stream);
      if (!surely_goes_wide(batch))
        kernels_[kChunk].launch(std::min(heads, sm_count_), &params, stream);
      if (wide_blocks_ > 1) {
        kernels_[kWideChunk].launch(std::min(heads, wide_heads()) * wide_blocks_, &params, stream);
      }
    }
    kernels_[kStep].launch(heads * step_splits_, &params, stream);
  }

 private:
  // That the wide kernel serves at once.
  [[nodiscard]] int wide_heads() const { return std::max(sm_count_ / wide_blocks_, 1); }

  [[nodiscard]] bool surely_goes_wide(const Batch& batch) const {
    return wide_blocks_ > 1 && batch.requests * descriptor_.value_heads <= wide_heads();
  }

  [[nodiscard]] float wide_limit(const Batch& batch) const {
    constexpr float kSpeedUp = 1.5F;  // of one value head, at least
    if (wide_blocks_ == 1) return -1;
    if (surely_goes_wide(batch)) return std::numeric_limits<float>::infinity();
    return kSpeedUp * static_cast<float>(wide_heads()) /
           static_cast<float>(descriptor_.value_heads);
  }

  [[nodiscard]] Params params_of(const kiln_delta_rule_args& args, CUdeviceptr base) const {
    const Batch batch = batch_of(args);
    const Workspace workspace = carve(base, descriptor_, batch.requests);
    const float default_scale = 1 / std::sqrt(static_cast<float>(descriptor_.head_dim));
    return {.batch = batch,
            .qkv = {token_array(args.q), token_array(args.k), token_array(args.v)},
            .gate = token_array(args.gate),
            .beta = token_array(args.beta),
            .out = token_array(args.out),
            .out_gate = token_array(args.out_gate),
            .a_log = data_of<float>(args.a_log),
            .gate_bias = array_of<float, 1>(args.gate_bias),
            .norm_weight = data_of<unsigned short>(args.norm_weight),
            .state = array_of<void, 2>(args.state),
            .drafts = array_of<float, 3>(args.drafts),
            .conv_weight = array_of<unsigned short, 2>(args.conv_weight),
            .conv_state = array_of<unsigned short, 3>(args.conv_state),
            .scale = args.scale > 0 ? args.scale : default_scale,
            .gate_bound = static_cast<float>(descriptor_.gate_bound),
            .norm_eps = static_cast<float>(descriptor_.norm_eps),
            .wide_limit = wide_limit(batch),
            .queue = workspace.queue,
            .queued_requests = workspace.queued_requests,
            .meetings = workspace.meetings};
  }

  Descriptor descriptor_;
  int step_splits_;
  int wide_blocks_;
  std::vector<Kernel> kernels_;
  int sm_count_;
};

}  // namespace

std::size_t workspace_bytes(const Descriptor& descriptor, const Limits& limits) {
  return carve(0, descriptor, limits.max_requests).bytes;
}

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target) {
  return std::make_unique<DeltaRuleLauncher>(descriptor, tiles, kernels, target.sm_count);
}

}  // namespace kiln::delta_rule
