#include "ops/sparse_prefill/arguments.h"

#include "ops/attention/arguments.h"
#include "ops/row_kernel.h"
#include "sparse_prefill/params.h"

namespace kiln::sparse_prefill {

Limits validate_arguments(const Descriptor& descriptor, const kiln_attention_args& args,
                          int device) {
  const Limits batch = attention::validate_arguments(descriptor.attention, args, device);
  if (const std::int64_t count = args.selected_blocks->shape[2]; count > descriptor.top_k) {
    fail(KILN_INVALID_ARGUMENT,
         "selected_blocks lists {} blocks for each token; pass at most the descriptor's top_k, {}",
         count, descriptor.top_k);
  }
  const std::int64_t rows_per_head =
      descriptor.two_phases() ? kBinsPerChoice * descriptor.top_k : 1;
  check_row_count("q", batch.max_tokens, rows_per_head * descriptor.attention.q_heads);
  return batch;
}

}  // namespace kiln::sparse_prefill
