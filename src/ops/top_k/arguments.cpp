#include "ops/top_k/arguments.h"

#include "ops/paged_batch.h"
#include "ops/row_kernel.h"
#include "ops/top_k/tiles.h"

namespace kiln::top_k {

Limits validate_arguments(const Descriptor& descriptor, const kiln_top_k_args& args, int device) {
  const Axis heads{"heads", descriptor.heads};
  check_tensor(args.scores, device,
               {"scores", {kFloat32}, {{"tokens"}, heads, {"columns"}}, Layout::kVectorRows});
  const Axis tokens{"tokens", args.scores->shape[0]};
  check_row_count("scores", tokens.extent, heads.extent * kMaxRowBlocks);
  check_tensor(args.indices, device,
               {"indices",
                {kInt32},
                {tokens, heads, {"top_k", descriptor.top_k}},
                Layout::kContiguousRows,
                Access::kWrite});
  if (args.lens != nullptr) {
    check_tensor(args.lens, device, {"lens", {kInt32}, {tokens}, Layout::kContiguousRows});
  }
  if (descriptor.page_size > 0) {
    check_paged_batch(args.q_starts, args.block_table, device);
  } else {
    constexpr const char* kReason = "the descriptor has no page_size, so it lists columns";
    check_absent(args.q_starts, "q_starts", kReason);
    check_absent(args.block_table, "block_table", kReason);
  }
  return {.max_tokens = tokens.extent};
}

}  // namespace kiln::top_k
