#include "ops/mla/arguments.h"

#include <cmath>

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "mla/params.h"
#include "ops/rope_table.h"
#include "support/error.h"

namespace kiln::mla {
namespace {

constexpr DLDataType kE8m0{kDLFloat8_e8m0fnu, 8, 1};
constexpr DLDataType kUint8{kDLUInt, 8, 1};
constexpr Axis kRopeAxis{"rope_dim", kRopeDim};

// Kernels number the (token, head) rows with an int, and add a few tiles to that.
constexpr std::int64_t kMaxRows = 0x7ff00000;

Axis check_queries_and_outputs(const Descriptor& descriptor, const kiln_mla_args& args,
                               int device) {
  const DLDataType dtype = dtype_of(descriptor.dtype);
  const Axis heads{"q_heads", descriptor.q_heads};
  const Axis latent{"latent_dim", descriptor.latent_dim};
  const Axis values{descriptor.rope_is_value() ? "latent_dim + rope_dim" : "latent_dim", kValueDim};
  check_tensor(args.q_latent, device,
               {"q_latent", {dtype}, {{"tokens"}, heads, latent}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.q_latent->shape[0]};
  if (tokens.extent * heads.extent > kMaxRows) {
    fail(KILN_INVALID_ARGUMENT, "q_latent has {} tokens; with {} heads, pass at most {}",
         tokens.extent, heads.extent, kMaxRows / heads.extent);
  }
  check_tensor(args.q_rope, device,
               {"q_rope", {dtype}, {tokens, heads, kRopeAxis}, Layout::kVectorRows});
  check_tensor(args.out, device,
               {"out",
                {dtype_of(descriptor.out_format, descriptor.dtype)},
                {tokens, heads, values},
                Layout::kVectorRows,
                Access::kWrite});
  if (args.lse != nullptr) {
    check_tensor(args.lse, device,
                 {"lse", {kFloat32}, {tokens, heads}, Layout::kAnyStrides, Access::kWrite});
  }
  return tokens;
}

// One cache's tensors, with the names that they and its page size have for the caller.
struct CacheArguments {
  struct Part {
    const char* name;
    const DLTensor* tensor;
  };
  Part latent;
  Part rope;
  Part scale;
  Axis page;
};

// A row's exponents are copied at once.
void check_exponents_aligned(const CacheArguments::Part& part) {
  const DLTensor& tensor = *part.tensor;
  if (tensor.shape[0] == 0) return;
  bool aligned = reinterpret_cast<std::uintptr_t>(address_of(tensor)) % kExponentBytes == 0;
  for (int axis = 0; axis + 1 < tensor.ndim; ++axis) {
    aligned &= tensor.shape[axis] == 1 || stride_of(tensor, axis) % kExponentBytes == 0;
  }
  if (!aligned) {
    fail(KILN_INVALID_ARGUMENT,
         "{} has unaligned rows; make its address and its strides multiples of {} bytes", part.name,
         kExponentBytes);
  }
}

void check_cache(const Descriptor& descriptor, const CacheArguments& cache, int device) {
  Axis outer{cache.page.extent > 0 ? "pages" : "slots"};
  const auto check_part = [&](const CacheArguments::Part& part,
                              std::initializer_list<DLDataType> dtypes, Axis dim,
                              Layout layout = Layout::kVectorRows) {
    if (cache.page.extent > 0) {
      check_tensor(part.tensor, device, {part.name, dtypes, {outer, cache.page, dim}, layout});
    } else {
      check_tensor(part.tensor, device, {part.name, dtypes, {outer, dim}, layout});
    }
  };
  check_part(cache.latent, {dtype_of(descriptor.kv_format, descriptor.dtype)},
             {"latent_dim", descriptor.latent_dim});
  outer.extent = cache.latent.tensor->shape[0];
  check_part(cache.rope, {dtype_of(descriptor.rope_format(), descriptor.dtype)}, kRopeAxis);
  if (descriptor.exponent_scales()) {
    check_part(cache.scale, {kE8m0, kUint8}, {"groups + 1", kExponentBytes},
               Layout::kContiguousRows);
    check_exponents_aligned(cache.scale);
  } else if (descriptor.group_scales) {
    check_part(cache.scale, {kFloat32}, {"groups", kValueDim / kScaleGroupDim});
  } else if (descriptor.kv_format == Format::kElement) {
    check_absent(cache.scale.tensor, cache.scale.name, "the descriptor's kv_dtype is not FP8");
  } else {
    check_scale(cache.scale.tensor, device, cache.scale.name);
  }
}

void check_extra_keys(const Descriptor& descriptor, const kiln_mla_args& args, int device,
                      Axis tokens) {
  const CacheArguments cache{{"extra_latent", args.extra_latent},
                             {"extra_rope", args.extra_rope},
                             {"extra_scale", args.extra_scale},
                             {"extra_page_size", descriptor.extra_page_size}};
  if (descriptor.extra_top_k == 0) {
    for (const CacheArguments::Part& part :
         {cache.latent, cache.rope, cache.scale, {"extra_indices", args.extra_indices}}) {
      check_absent(part.tensor, part.name, "the descriptor has no \"extra_top_k\"");
    }
    return;
  }
  if (!descriptor.group_scales) {
    check_absent(args.extra_scale, "extra_scale", "the descriptor's kv_scales is not \"group\"");
  }
  check_cache(descriptor, cache, device);
  check_tensor(args.extra_indices, device,
               {"extra_indices",
                {kInt32},
                {tokens, {"extra_top_k", descriptor.extra_top_k}},
                Layout::kContiguousRows});
}

void check_ends(const Descriptor& descriptor, const kiln_mla_args& args, int device, Axis tokens) {
  if (descriptor.q_norm && (!std::isnormal(args.q_norm_eps) || args.q_norm_eps < 0)) {
    fail(KILN_INVALID_ARGUMENT, "q_norm_eps is {}; pass the model's positive epsilon, such as 1e-6",
         args.q_norm_eps);
  }
  if (!descriptor.q_norm && args.q_norm_eps != 0) {
    fail(KILN_INVALID_ARGUMENT, "q_norm_eps is {}, but the descriptor has no \"q_norm\"; pass 0",
         args.q_norm_eps);
  }
  if (descriptor.rotates()) {
    check_rope_table(args.positions, args.cos_sin, device, tokens, kRopeDim, descriptor.dtype);
  } else {
    constexpr const char* kReason = R"(the descriptor has neither "rotate_q" nor "unrotate_out")";
    check_absent(args.positions, "positions", kReason);
    check_absent(args.cos_sin, "cos_sin", kReason);
  }
  if (descriptor.fp8_out()) {
    check_tensor(args.out_scale, device,
                 {"out_scale",
                  {kE8m0, kUint8},
                  {tokens, {"q_heads", descriptor.q_heads}, {"groups", kValueDim / kOutGroupDim}},
                  Layout::kVectorRows,
                  Access::kWrite});
  } else {
    check_absent(args.out_scale, "out_scale", "the descriptor's out_dtype is not FP8");
  }
}

// The argument of a Boolean field of the same name.
void check_optional_vector(bool wanted, const DLTensor* tensor, const char* name, DLDataType dtype,
                           Axis length, int device) {
  if (wanted) {
    check_tensor(tensor, device, {name, {dtype}, {length}, Layout::kContiguousRows});
  } else {
    check_absent(tensor, name, "the descriptor's field of that name is false");
  }
}

// Returns their count.
std::int64_t check_requests(const kiln_mla_args& args, int device) {
  check_absent(args.indices, "indices", "the descriptor's top_k of 0 makes the attention dense");
  check_tensor(args.q_starts, device,
               {"q_starts", {kInt32}, {{"requests + 1"}}, Layout::kContiguousRows});
  if (args.q_starts->shape[0] == 0) {
    fail(KILN_INVALID_ARGUMENT,
         "q_starts has shape [0]; pass [requests + 1], so one entry or more");
  }
  const Axis requests{"requests", args.q_starts->shape[0] - 1};
  check_tensor(args.kv_lens, device, {"kv_lens", {kInt32}, {requests}, Layout::kContiguousRows});
  check_tensor(
      args.block_table, device,
      {"block_table", {kInt32, kInt64}, {requests, {"max_pages"}}, Layout::kContiguousRows});
  return requests.extent;
}

void check_indices(const Descriptor& descriptor, const kiln_mla_args& args, int device,
                   Axis tokens) {
  constexpr const char* kReason = "the descriptor's top_k makes the attention sparse";
  check_absent(args.q_starts, "q_starts", kReason);
  check_absent(args.kv_lens, "kv_lens", kReason);
  check_absent(args.block_table, "block_table", kReason);
  check_tensor(
      args.indices, device,
      {"indices", {kInt32}, {tokens, {"top_k", descriptor.top_k}}, Layout::kContiguousRows});
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_mla_args& args, int device) {
  const Axis tokens = check_queries_and_outputs(descriptor, args, device);
  check_cache(descriptor,
              {{"kv_latent", args.kv_latent},
               {"kv_rope", args.kv_rope},
               {"kv_scale", args.kv_scale},
               {"page_size", descriptor.page_size}},
              device);
  check_extra_keys(descriptor, args, device, tokens);
  check_ends(descriptor, args, device, tokens);
  check_optional_vector(descriptor.sinks, args.sinks, "sinks", kFloat32,
                        {"q_heads", descriptor.q_heads}, device);
  check_optional_vector(descriptor.top_k_lens, args.top_k_lens, "top_k_lens", kInt32, tokens,
                        device);
  if (!std::isfinite(args.scale) || args.scale <= 0) {
    fail(KILN_INVALID_ARGUMENT,
         "scale is {}; pass the model's finite positive scale, such as 1 / sqrt(192)", args.scale);
  }
  if (!descriptor.sparse()) return {tokens.extent, check_requests(args, device)};
  check_indices(descriptor, args, device, tokens);
  return {.max_tokens = tokens.extent};
}

}  // namespace kiln::mla
