#include "ops/attention/launcher.h"

#include <algorithm>

#include "descriptor/tensor.h"
#include "driver/tensor_map.h"
#include "ops/attention/kernel_arguments.h"
#include "ops/attention/kernels.h"
#include "ops/resources.h"

namespace kiln::attention {
namespace {

// The decode kernel counts its steps in 32 bits, which a far longer query could overflow.
constexpr int kMostDecodeOnlyTokens = 16384;

struct Workspace {
  Plan* plan;
  unsigned long long* meetings;
  float* decode_partials;
  float* prefill_partials;
  float* stashes;
  int* spread_rows;
  SpreadToken* spread_tokens;
  std::size_t bytes;
};

Workspace carve(CUdeviceptr base, const Descriptor& descriptor, std::int64_t requests,
                int sm_count) {
  const bool invariant = descriptor.batch_invariant;
  const std::int64_t slots = std::int64_t{2} * kMaxBlocksPerSm * sm_count;
  // The prefill and decode kernels may run at once, so each has its own rows.
  const std::int64_t prefill_rows = uses_prefill(descriptor) ? kSpreadRows : 0;
  const std::int64_t stash_rows = cuts_keys(descriptor) ? kMaxPrefillRowsPerSm * sm_count : 0;
  const std::int64_t decode_rows =
      invariant ? 0 : slots * std::min(kMaxUnitRows, 32 * descriptor.kv_heads);
  const int row_floats = descriptor.value_dim + kPartialExtraFloats;
  WorkspaceCarver carver(base);
  return {carver.take<Plan>(1),
          carver.take<unsigned long long>(slots),
          carver.take<float>(decode_rows * row_floats),
          carver.take<float>(prefill_rows * row_floats),
          carver.take<float>(stash_rows * (descriptor.value_dim + kStashExtraFloats)),
          carver.take<int>(requests),
          carver.take<SpreadToken>(kSpreadRows / descriptor.q_heads),
          carver.bytes()};
}

class AttentionLauncher final : public Launcher {
 public:
  AttentionLauncher(const Descriptor& descriptor, const Tiles& tiles,
                    std::span<const Kernel> kernels, int sm_count)
      : descriptor_(descriptor),
        tiles_(tiles),
        kernels_(kernels.begin(), kernels.end()),
        sm_count_(sm_count) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_attention_args*>(untyped);
    Batch batch = batch_of(descriptor_, args);
    if (batch.requests == 0 || batch.tokens == 0) return;
    const Workspace workspace = carve(base, descriptor_, batch.requests, sm_count_);

    // Either kernel is right for a query of any length, so a wrong guess only costs time.
    const int longest_q = args.max_q_len > 0 ? args.max_q_len : batch.tokens - batch.requests + 1;
    const bool prefill = !uses_decode(descriptor_) ||
                         (uses_prefill(descriptor_) && (longest_q > decode_max_q(descriptor_) ||
                                                        batch.tokens > kMostDecodeOnlyTokens));
    const bool all_long = longest_q > decode_max_q(descriptor_) &&
                          batch.tokens == std::int64_t{batch.requests} * longest_q;
    const bool decode = uses_decode(descriptor_) && batch.requests > 1 && !all_long;
    if (!prefill) {
      launch_decode(args, batch, workspace, /*beside_prefill=*/false, stream);
      return;
    }

    batch.decode_max_q = decode ? decode_max_q(descriptor_) : 0;
    const PrefillParams params{.batch = batch,
                               .inputs = inputs_of(descriptor_, args),
                               .scoring = scoring_of(descriptor_, args),
                               .output = output_of(descriptor_, args),
                               .plan = workspace.plan,
                               .sm_count = sm_count_,
                               .may_idle = may_leave_sms_idle(batch, longest_q),
                               .spread_rows = workspace.spread_rows,
                               .spread_tokens = workspace.spread_tokens,
                               .partials = workspace.prefill_partials,
                               .stashes = workspace.stashes};
    launch_prefill(args, params, stream);
    if (decode) launch_decode(args, batch, workspace, /*beside_prefill=*/true, stream);
    if (params.may_idle || descriptor_.batch_invariant) launch_fold(params, stream);
  }

 private:
  void launch_fold(const PrefillParams& params, const Stream& stream) const {
    const int most_rows = std::min(params.batch.tokens, kSpreadRows) * descriptor_.q_heads;
    const int blocks = ceil_div(most_rows, kFoldThreads / (descriptor_.value_dim / 4));
    kernels_[kFold].launch(std::min(blocks, 4 * sm_count_), &params, stream);
  }

  void launch_decode(const kiln_attention_args& args, const Batch& batch,
                     const Workspace& workspace, bool beside_prefill, const Stream& stream) const {
    const DLTensor* selected = args.selected_blocks;
    const DecodeParams params{
        .batch = batch,
        .plan = beside_prefill ? workspace.plan : nullptr,
        .meetings = workspace.meetings,
        .partials = workspace.decode_partials,
        .inputs = inputs_of(descriptor_, args),
        .output = output_of(descriptor_, args),
        .selected_blocks = head_tensor(selected),
        .selected_count = selected == nullptr ? 0 : static_cast<int>(selected->shape[2]),
        .scoring = scoring_of(descriptor_, args)};
    kernels_.back().launch(decode_blocks(descriptor_, tiles_.decode, sm_count_), &params, stream);
  }

  // Then the plan may spread keys over the idle SMs, which is worth a launch of the fold kernel.
  [[nodiscard]] bool may_leave_sms_idle(const Batch& batch, int longest_q) const {
    const std::int64_t rows = std::int64_t{std::min(longest_q, batch.tokens)} * descriptor_.q_heads;
    const std::int64_t beyond_one_each =
        std::int64_t{batch.tokens - batch.requests} * descriptor_.q_heads;
    return std::max(rows, beyond_one_each) <= std::int64_t{tiles_.prefill.rows} * (sm_count_ / 2);
  }

  void launch_prefill(const kiln_attention_args& args, const PrefillParams& params,
                      const Stream& stream) const {
    kernels_[kPlan].launch(1, &params, stream);
    if (tiles_.prefill.wgmma != 0) {
      const WgmmaPrefillParams with_maps{query_map(*args.q), cache_map(*args.k, *args.q),
                                         cache_map(*args.v, *args.q), params};
      kernels_[kPrefill].launch(sm_count_, &with_maps, stream);
    } else {
      kernels_[kPrefill].launch(sm_count_ * tiles_.prefill.blocks_per_sm, &params, stream);
    }
  }

  [[nodiscard]] TensorMap query_map(const DLTensor& q) const {
    const int heads = packed_heads(descriptor_);
    return encode_tensor_map(address_of(q), descriptor_.head_dim,
                             {{descriptor_.q_heads, stride_of(q, 1), heads},
                              {q.shape[0], stride_of(q, 0), tiles_.prefill.rows / heads}},
                             bytes_of(descriptor_.q_format));
  }

  [[nodiscard]] TensorMap cache_map(const DLTensor& cache, const DLTensor& q) const {
    const int box = box_keys(descriptor_, tiles_.prefill);
    const int bytes = bytes_of(descriptor_.kv_format);
    const std::int64_t dim = cache.shape[cache.ndim - 1];
    // TMA cannot describe an empty tensor. Every key is then masked, so a row of q stands in.
    if (cache.shape[0] == 0) {
      return encode_tensor_map(address_of(q), dim, {{1, dim, box}, {1, dim, 1}, {1, dim, 1}},
                               bytes);
    }
    const int token_axis = cache.ndim - 3;
    return encode_tensor_map(address_of(cache), dim,
                             {{cache.shape[token_axis], stride_of(cache, token_axis), box},
                              {descriptor_.kv_heads, stride_of(cache, token_axis + 1), 1},
                              {token_axis == 1 ? cache.shape[0] : 1, stride_of(cache, 0), 1}},
                             bytes);
  }

  Descriptor descriptor_;
  Tiles tiles_;
  std::vector<Kernel> kernels_;
  int sm_count_;
};

}  // namespace

std::size_t workspace_bytes(const Descriptor& descriptor, const Limits& limits,
                            const Target& target) {
  return carve(0, descriptor, limits.max_requests, target.sm_count).bytes;
}

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target) {
  if (target.sm_count * tiles.decode.blocks_per_sm > kMostDecodeBlocks) {
    fail(KILN_UNSUPPORTED, "the decode kernel merges at most {} blocks; use decode_blocks_per_sm 1",
         kMostDecodeBlocks);
  }
  return std::make_unique<AttentionLauncher>(descriptor, tiles, kernels, target.sm_count);
}

}  // namespace kiln::attention
