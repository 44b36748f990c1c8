#include "ops/append/arguments.h"

#include "descriptor/tensor_check.h"
#include "ops/rope_table.h"
#include "ops/row_kernel.h"
#include "support/error.h"

namespace kiln::append {
namespace {

// Checks what is written for each slot of the cache. The first tensor decides the cache's length.
class SlotArrays {
 public:
  SlotArrays(int page_size, int device)
      : length_{page_size > 0 ? "pages" : "slots"}, page_size_(page_size), device_(device) {}

  template <typename... Inner>
  void check(const DLTensor* tensor, const char* name, std::initializer_list<DLDataType> dtypes,
             Layout layout, Inner... inner) {
    if (page_size_ > 0) {
      const Axis page{"page_size", page_size_};
      check_tensor(tensor, device_,
                   {name, dtypes, {length_, page, inner...}, layout, Access::kWrite});
    } else {
      check_tensor(tensor, device_, {name, dtypes, {length_, inner...}, layout, Access::kWrite});
    }
    length_.extent = tensor->shape[0];
  }

 private:
  Axis length_;
  int page_size_;
  int device_;
};

void check_scales(const Descriptor& descriptor, const kiln_append_args& args, int device,
                  SlotArrays& cache) {
  const Axis heads{"kv_heads", descriptor.kv_heads};
  if (descriptor.kv_format == Format::kElement) {
    check_absent(args.k_scale, "k_scale", "the cache is not FP8");
    check_absent(args.v_scale, "v_scale", "the cache is not FP8");
  } else if (descriptor.scales == Scales::kTensor) {
    check_scale(args.k_scale, device, "k_scale", heads);
    check_scale(args.v_scale, device, "v_scale", heads);
  } else if (descriptor.scales == Scales::kToken) {
    cache.check(args.k_scale, "k_scale", {kFloat32}, Layout::kAnyStrides, heads);
    cache.check(args.v_scale, "v_scale", {kFloat32}, Layout::kAnyStrides, heads);
  } else {
    check_absent(args.k_scale, "k_scale", "with group scales the keys are not FP8");
    if (descriptor.exponent_scales()) {
      cache.check(args.v_scale, "v_scale", {{kDLFloat8_e8m0fnu, 8, 1}, {kDLUInt, 8, 1}},
                  Layout::kContiguousRows, Axis{"groups + 1", kExponentBytes});
    } else {
      cache.check(args.v_scale, "v_scale", {kFloat32}, Layout::kContiguousRows,
                  Axis{"value_dim / 128", descriptor.value_rows()});
    }
  }
}

void check_rope(const Descriptor& descriptor, const kiln_append_args& args, int device,
                Axis tokens) {
  if (descriptor.rope_dim == 0) {
    constexpr const char* kReason = "the descriptor has no \"rope_dim\"";
    check_absent(args.positions, "positions", kReason);
    check_absent(args.cos_sin, "cos_sin", kReason);
    check_absent(args.q, "q", kReason);
    return;
  }
  check_rope_table(args.positions, args.cos_sin, device, tokens, descriptor.rope_dim,
                   descriptor.dtype);
  if (args.q == nullptr) return;
  check_tensor(args.q, device,
               {"q",
                {dtype_of(descriptor.dtype)},
                {tokens, {"q_heads"}, {"head_dim", descriptor.head_dim}},
                Layout::kVectorRows,
                Access::kWrite});
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_append_args& args, int device) {
  const DLDataType dtype = dtype_of(descriptor.dtype);
  const Axis heads{"kv_heads", descriptor.kv_heads};
  const Axis head_dim{"head_dim", descriptor.head_dim};
  const Axis value_dim{"value_dim", descriptor.value_dim};
  check_tensor(args.k, device, {"k", {dtype}, {{"tokens"}, heads, head_dim}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.k->shape[0]};
  check_tensor(args.v, device, {"v", {dtype}, {tokens, heads, value_dim}, Layout::kVectorRows});
  check_tensor(args.slots, device, {"slots", {kInt32, kInt64}, {tokens}});

  SlotArrays cache(descriptor.page_size, device);
  cache.check(args.k_cache, "k_cache", {dtype_of(descriptor.key_format(), descriptor.dtype)},
              Layout::kVectorRows, heads, head_dim);
  cache.check(args.v_cache, "v_cache", {dtype_of(descriptor.kv_format, descriptor.dtype)},
              Layout::kVectorRows, heads, value_dim);
  check_scales(descriptor, args, device, cache);
  check_rope(descriptor, args, device, tokens);

  const std::int64_t q_heads = args.q != nullptr ? args.q->shape[1] : 0;
  check_row_count("k", tokens.extent, descriptor.kv_heads + descriptor.value_rows() + q_heads);
  return {.max_tokens = tokens.extent, .max_requests = 0};
}

}  // namespace kiln::append
