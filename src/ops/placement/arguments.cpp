#include "ops/placement/arguments.h"

#include <algorithm>
#include <bit>

#include "descriptor/tensor_check.h"
#include "ops/integer_matrix.h"
#include "support/error.h"

namespace kiln::placement {
namespace {

constexpr int kMaxRowMultiple = 1024;

int slots_of(const kiln_placement_args& args) {
  return args.copied_experts != nullptr ? static_cast<int>(args.copied_experts->shape[1]) : 0;
}

void check_numbers(const Descriptor& descriptor, const kiln_placement_args& args) {
  if (args.rank < 0 || args.rank >= descriptor.ranks) {
    fail(KILN_INVALID_ARGUMENT, "rank is {}; pass 0 to {}", args.rank, descriptor.ranks - 1);
  }
  const auto multiple = static_cast<unsigned>(args.row_multiple);
  if (multiple > kMaxRowMultiple || std::popcount(multiple) > 1) {
    fail(KILN_INVALID_ARGUMENT, "row_multiple is {}; pass a power of two up to {}",
         args.row_multiple, kMaxRowMultiple);
  }
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_placement_args& args,
                          int device) {
  const auto check_output = [&](const DLTensor* tensor, const char* name,
                                std::initializer_list<Axis> axes) {
    const Layout layout = axes.size() == 1 ? Layout::kContiguousRows : Layout::kAnyStrides;
    check_tensor(tensor, device, {name, {kInt32}, axes, layout, Access::kWrite});
  };
  const Axis top_k{"top_k", descriptor.top_k};
  const Axis ranks{"ranks", descriptor.ranks};
  check_tensor(args.expert_ids, device, {"expert_ids", {kInt32, kInt64}, {{"tokens"}, top_k}});
  const Axis tokens{"tokens", args.expert_ids->shape[0]};
  if (tokens.extent * top_k.extent > kMaxPairs) {
    fail(KILN_INVALID_ARGUMENT, "expert_ids has {} tokens; split it into steps of at most {}",
         tokens.extent, kMaxPairs / top_k.extent);
  }
  check_tensor(
      args.counts, device,
      {"counts", {kInt32}, {ranks, {"experts", descriptor.experts}}, Layout::kContiguousRows});
  check_output(args.dest_ranks, "dest_ranks", {tokens, top_k});
  check_output(args.dest_rows, "dest_rows", {tokens, top_k});

  if (args.copied_experts != nullptr) {
    check_output(args.copied_experts, "copied_experts", {ranks, {"slots"}});
    if (slots_of(args) > descriptor.home_experts()) {
      fail(KILN_INVALID_ARGUMENT,
           "copied_experts has {} slots; pass at most experts / ranks = {}, which no rank exceeds",
           slots_of(args), descriptor.home_experts());
    }
  }
  const int groups = descriptor.experts + slots_of(args);
  check_output(args.row_starts, "row_starts", {{"experts + slots + 1", groups + 1}});
  if (args.row_counts != nullptr) {
    check_output(args.row_counts, "row_counts", {{"experts + slots", groups}});
  }
  check_numbers(descriptor, args);
  return limits_of(tokens.extent);
}

Params params_of(const kiln_placement_args& args) {
  return {.expert_ids = integer_matrix_of(args.expert_ids),
          .counts = address_of<int>(*args.counts),
          .counts_stride = stride_of(*args.counts, 0),
          .dest_ranks = integer_matrix_of(args.dest_ranks),
          .dest_rows = integer_matrix_of(args.dest_rows),
          .copied_experts = integer_matrix_of(args.copied_experts),
          .row_starts = address_of<int>(*args.row_starts),
          .row_counts = args.row_counts != nullptr ? address_of<int>(*args.row_counts) : nullptr,
          .pairs = static_cast<int>(args.expert_ids->shape[0] * args.expert_ids->shape[1]),
          .rank = args.rank,
          .slots = slots_of(args),
          .row_multiple = std::max(args.row_multiple, 1)};
}

}  // namespace kiln::placement
