#include "ops/moe/workspace.h"

#include <algorithm>

#include "ops/gemm/selection.h"

namespace kiln::moe {

unsigned group_blocks(std::int64_t tokens) {
  if (tokens <= kOneBlockTokens) return 1;
  // Routing is bound by each SM's issue rate, so it wants few tokens in a block. But every block
  // then reads every other's counts.
  const auto wide = std::min<std::int64_t>(ceil_div<std::int64_t>(tokens, 8), 64);
  return std::clamp<std::int64_t>(ceil_div<std::int64_t>(tokens, 32), wide, 128);
}

Workspace carve_workspace(CUdeviceptr base, const Descriptor& descriptor, std::int64_t tokens) {
  const std::int64_t slots = tokens * descriptor.slots();
  const int experts = descriptor.stored_experts();
  WorkspaceCarver carver(base);
  const auto take_bytes = [&](std::size_t bytes) {
    return reinterpret_cast<CUdeviceptr>(carver.take<char>(static_cast<std::int64_t>(bytes)));
  };

  Workspace workspace{};
  workspace.grouping = {
      carver.take<int>(1),
      carver.take<gemm::ExpertRows>(gemm::most_token_tiles(experts, slots, gemm::kMinTokenTile)),
      carver.take<int>(slots), descriptor.weight_on_input ? carver.take<float>(slots) : nullptr};
  workspace.slots = carver.take<SlotResult>(slots);
  workspace.choices = carver.take<SlotChoice>(slots);
  workspace.block_counts = carver.take<int>(std::int64_t{group_blocks(tokens)} * experts);
  workspace.stripe_reports = carver.take<int>(gemm::kMostStripes);
  workspace.activations = carver.take<unsigned short>(slots * descriptor.intermediate);
  workspace.down_scratch = take_bytes(gemm::scratch_bytes(descriptor.down(), slots));

  // The gate/up projection has ended before the down projection has anything to write.
  const auto gate_up_scratch =
      static_cast<std::int64_t>(gemm::scratch_bytes(descriptor.gate_up(), tokens));
  workspace.expert_outputs = carver.take<unsigned short>(
      std::max(slots * descriptor.hidden, ceil_div<std::int64_t>(gate_up_scratch, kElementBytes)));
  workspace.gate_up_scratch = reinterpret_cast<CUdeviceptr>(workspace.expert_outputs);
  workspace.bytes = carver.bytes();
  return workspace;
}

std::int64_t most_chunk_tokens(const Descriptor& descriptor) {
  constexpr std::int64_t kMaxSlots = std::int64_t{1} << 30;  // the kernels number them in an int
  const std::size_t cap = static_cast<std::size_t>(descriptor.workspace_cap_mb) * 1'000'000;
  std::int64_t fits = 1;
  std::int64_t too_many = kMaxSlots / descriptor.slots() + 1;
  while (too_many - fits > 1) {
    const std::int64_t middle = (fits + too_many) / 2;
    (carve_workspace(0, descriptor, middle).bytes <= cap ? fits : too_many) = middle;
  }
  return fits;
}

}  // namespace kiln::moe
