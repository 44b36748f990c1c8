#include "ops/delta_rule/arguments.h"

#include <cmath>

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "support/error.h"

namespace kiln::delta_rule {
namespace {

// The kernels number tokens, and the parts of all requests' value heads, with an int and some room.
constexpr std::int64_t kMaxTokens = std::int64_t{1} << 30;
constexpr std::int64_t kMaxRequestHeads = std::int64_t{1} << 27;

void check_size(const Limits& batch, const Descriptor& descriptor) {
  if (batch.max_tokens > kMaxTokens) {
    fail(KILN_INVALID_ARGUMENT, "q has {} tokens; split it into runs of at most {}",
         batch.max_tokens, kMaxTokens);
  }
  if (batch.max_requests * descriptor.value_heads > kMaxRequestHeads) {
    fail(KILN_INVALID_ARGUMENT, "the batch has {} requests; split it into runs of at most {}",
         batch.max_requests, kMaxRequestHeads / descriptor.value_heads);
  }
}

void check_numbers(const kiln_delta_rule_args& args) {
  if (!std::isfinite(args.scale) || args.scale < 0) {
    fail(KILN_INVALID_ARGUMENT,
         "scale is {}; pass a finite positive number, or 0 for 1 / sqrt(head_dim)", args.scale);
  }
  if (args.max_q_len < 0) {
    fail(KILN_INVALID_ARGUMENT, "max_q_len is {}; pass the longest request, or 0", args.max_q_len);
  }
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_delta_rule_args& args,
                          int device) {
  using enum Layout;
  using enum Access;
  const auto check = [&](const DLTensor* tensor, const TensorRule& rule) {
    check_tensor(tensor, device, rule);
  };
  const auto check_if = [&](bool wanted, const char* otherwise, const DLTensor* tensor,
                            const TensorRule& rule) {
    wanted ? check(tensor, rule) : check_absent(tensor, rule.name, otherwise);
  };
  const DLDataType dtype = dtype_of(descriptor.dtype);
  const Axis heads{"heads", descriptor.heads};
  const Axis value_heads{"value_heads", descriptor.value_heads};
  const Axis head_dim{"head_dim", descriptor.head_dim};
  const Axis value_dim{"value_dim", descriptor.value_dim};

  check(args.q, {"q", {dtype}, {{"tokens"}, heads, head_dim}, kVectorRows});
  const Axis tokens{"tokens", args.q->shape[0]};
  check(args.k, {"k", {dtype}, {tokens, heads, head_dim}, kVectorRows});
  check(args.v, {"v", {dtype}, {tokens, value_heads, value_dim}, kVectorRows});
  check(args.out, {"out", {dtype}, {tokens, value_heads, value_dim}, kVectorRows, kWrite});
  check(args.beta, {"beta", {dtype}, {tokens, value_heads}});
  check(args.a_log, {"a_log", {kFloat32}, {value_heads}, kContiguousRows});
  if (descriptor.head_decay) {
    check(args.gate, {"gate", {dtype}, {tokens, value_heads}});
    check(args.gate_bias, {"gate_bias", {kFloat32}, {value_heads}, kContiguousRows});
  } else {
    check(args.gate, {"gate", {dtype}, {tokens, value_heads, head_dim}, kVectorRows});
    check(args.gate_bias, {"gate_bias", {kFloat32}, {value_heads, head_dim}, kContiguousRows});
  }

  check(args.state, {"state",
                     {descriptor.float_state ? kFloat32 : dtype},
                     {{"slots"}, value_heads, value_dim, head_dim},
                     kVectorRows,
                     kWrite});
  const Axis slots{"slots", args.state->shape[0]};
  if (slots.extent > 0 && stride_of(*args.state, 2) != descriptor.head_dim) {
    fail(KILN_INVALID_ARGUMENT, "state has stride {} along value_dim; make it head_dim, {}",
         stride_of(*args.state, 2), descriptor.head_dim);
  }
  const Limits batch = check_state_batch(batch_tensors(args), device);
  const Axis requests{"requests", batch.max_requests};

  const bool convolves = descriptor.conv_taps > 0;
  const char* no_conv = "the descriptor has no \"conv_taps\"";
  const Axis channels{"channels", descriptor.conv_channels()};
  const Axis window{"conv_taps - 1 + draft_tokens", descriptor.conv_state_length()};
  check_if(convolves, no_conv, args.conv_weight,
           {"conv_weight", {dtype}, {channels, {"conv_taps", descriptor.conv_taps}}});
  check_if(convolves, no_conv, args.conv_state,
           {"conv_state", {dtype}, {slots, channels, window}, kAnyStrides, kWrite});

  const bool normalises = descriptor.out_norm != kNoNorm;
  const char* no_norm = "the descriptor has no \"out_norm\"";
  check_if(normalises, no_norm, args.out_gate,
           {"out_gate", {dtype}, {tokens, value_heads, value_dim}, kVectorRows});
  check_if(normalises, no_norm, args.norm_weight,
           {"norm_weight", {dtype}, {value_dim}, kVectorRows});

  const bool speculates = descriptor.draft_tokens > 0;
  const char* no_drafts = "the descriptor has no \"draft_tokens\"";
  const Axis draft_tokens{"draft_tokens", descriptor.draft_tokens};
  const Axis draft{"2 * head_dim + value_dim", descriptor.head_channels()};
  check_if(speculates, no_drafts, args.draft_lens,
           {"draft_lens", {kInt32}, {requests}, kContiguousRows});
  check_if(speculates, no_drafts, args.accepted_lens,
           {"accepted_lens", {kInt32}, {requests}, kContiguousRows});
  check_if(speculates, no_drafts, args.drafts,
           {"drafts", {kFloat32}, {slots, draft_tokens, value_heads, draft}, kVectorRows, kWrite});

  check_numbers(args);
  check_size(batch, descriptor);
  // A run that counts no tokens launches nothing, but its requests may still accept drafts.
  const bool only_accepts = speculates && batch.max_tokens == 0 && batch.max_requests > 0;
  return {.max_tokens = only_accepts ? 1 : batch.max_tokens, .max_requests = batch.max_requests};
}

}  // namespace kiln::delta_rule
