#pragma once

#include <kiln/attention.h>
#include <kiln/sparse.h>

#include "ops/operation.h"
#include "ops/sparse_prefill/descriptor.h"

namespace kiln::sparse_prefill {

// Copies the fields that kiln_sparse_prefill_args shares with kiln_attention_args: all of its own.
template <typename To, typename From>
To shared_arguments(const From& from) {
  return {.size = sizeof(To),
          .q = from.q,
          .k = from.k,
          .v = from.v,
          .out = from.out,
          .lse = from.lse,
          .q_starts = from.q_starts,
          .kv_lens = from.kv_lens,
          .kv_starts = from.kv_starts,
          .block_table = from.block_table,
          .scale = from.scale,
          .page_starts = from.page_starts,
          .page_ids = from.page_ids,
          .last_page_lens = from.last_page_lens,
          .selected_blocks = from.selected_blocks};
}

inline kiln_attention_args attention_arguments(const void* args) {
  return shared_arguments<kiln_attention_args>(*static_cast<const kiln_sparse_prefill_args*>(args));
}

// Checks the tensors against the descriptor and each other, and returns the batch's size.
Limits validate_arguments(const Descriptor& descriptor, const kiln_attention_args& args,
                          int device);

}  // namespace kiln::sparse_prefill
