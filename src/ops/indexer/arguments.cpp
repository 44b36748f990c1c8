#include "ops/indexer/arguments.h"

#include "ops/paged_batch.h"

namespace kiln::indexer {

Limits validate_arguments(const Descriptor& descriptor, const kiln_indexer_args& args, int device) {
  const DLDataType dtype = dtype_of(descriptor.kv_format, descriptor.dtype);
  const Axis heads{"q_heads", descriptor.q_heads};
  const Axis dim{"head_dim", descriptor.head_dim};
  const Axis page{"page_size", descriptor.page_size};
  check_tensor(args.q, device, {"q", {dtype}, {{"tokens"}, heads, dim}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.q->shape[0]};
  check_tensor(args.k, device, {"k", {dtype}, {{"pages"}, page, dim}, Layout::kVectorRows});
  if (descriptor.fp8()) {
    check_tensor(args.k_scale, device,
                 {"k_scale", {kFloat32}, {{"pages", args.k->shape[0]}, page}});
  } else {
    check_absent(args.k_scale, "k_scale", "the descriptor's kv_dtype is not FP8");
  }
  if (descriptor.by_block()) {
    check_absent(args.weights, "weights", "the descriptor's sparse_block scores each head alone");
  } else if (args.weights != nullptr) {
    check_tensor(args.weights, device, {"weights", {kFloat32}, {tokens, heads}});
  }

  const Axis requests = check_paged_batch(args.q_starts, args.block_table, device);
  check_tensor(args.kv_lens, device, {"kv_lens", {kInt32}, {requests}, Layout::kContiguousRows});
  check_tensor(args.scores, device,
               {"scores",
                {kFloat32},
                {tokens, {"heads", descriptor.score_heads()}, {"columns"}},
                Layout::kVectorRows,
                Access::kWrite});
  check_tensor(args.lens, device,
               {"lens", {kInt32}, {tokens}, Layout::kContiguousRows, Access::kWrite});
  return {tokens.extent, requests.extent};
}

}  // namespace kiln::indexer
