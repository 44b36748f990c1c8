// The grouped path's workspace, and the chunks of tokens that keep it under the descriptor's cap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moe/params.h"
#include "ops/moe/descriptor.h"
#include "ops/resources.h"

namespace kiln::moe {

struct Workspace {
  gemm::Grouping grouping;
  SlotResult* slots;
  SlotChoice* choices;
  int* block_counts;
  int* stripe_reports;
  unsigned short* activations;
  unsigned short* expert_outputs;
  CUdeviceptr gate_up_scratch;
  CUdeviceptr down_scratch;
  std::size_t bytes;  // never less for more tokens
};

// For one chunk. From address 0, it only measures.
Workspace carve_workspace(CUdeviceptr base, const Descriptor& descriptor, std::int64_t tokens);

// Of the grouping kernel.
unsigned group_blocks(std::int64_t tokens);

// At least 1, whatever the cap.
std::int64_t most_chunk_tokens(const Descriptor& descriptor);

// Of every chunk but the last, which may be a little shorter. `tokens` is positive.
inline std::int64_t chunk_tokens(std::int64_t tokens, std::int64_t most) {
  return ceil_div(tokens, ceil_div(tokens, most));
}

}  // namespace kiln::moe
