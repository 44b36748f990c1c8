#include "ops/attn_res/arguments.h"

#include "support/error.h"

namespace kiln::attn_res {
namespace {

constexpr std::int64_t kMaxRows = 1024;  // of a token: blocks or queries

void check_count(const char* name, std::int64_t count, std::int64_t least, std::int64_t most,
                 const char* source_of_most = "") {
  if (count >= least && count <= most) return;
  fail(KILN_INVALID_ARGUMENT, "{0} holds {1} {0}; pass {2} to {3}{4}", name, count, least, most,
       source_of_most);
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_attn_res_args& args,
                          int device) {
  const residual::RowChecker check(descriptor, args.prefix, device);
  check.token_rows(args.prefix, "prefix", args.y != nullptr ? Access::kWrite : Access::kRead);
  if (args.restart != 0 && args.restart != 1) {
    fail(KILN_INVALID_ARGUMENT, "restart is {}; pass 0 or 1", args.restart);
  }
  if (args.y != nullptr || args.restart == 1) check.token_rows(args.y, "y", Access::kRead);
  if (args.summary != nullptr) {
    check_absent(args.blocks, "blocks", "summary takes their place");
    check.token_rows(args.summary, "summary", Access::kRead);
    check_tensor(args.summary_lse, device, {"summary_lse", {kFloat32}, {check.tokens()}});
  } else {
    check_absent(args.summary_lse, "summary_lse", "summary is not");
  }
  if (args.blocks != nullptr) {
    check.token_rows(args.blocks, "blocks", {"blocks"}, Access::kRead);
    check_count("blocks", args.blocks->shape[1], 0, kMaxRows);
  }
  check_tensor(args.query, device, {"query", {kFloat32}, {check.hidden()}, Layout::kVectorRows});
  check.norm_weight(args.norm_weight);
  check.token_rows(args.out, "out", Access::kWrite);
  return check.limits();
}

Limits validate_arguments(const SummaryDescriptor& descriptor,
                          const kiln_attn_res_summary_args& args, int device) {
  const residual::RowChecker check(descriptor, args.blocks, device);
  check.token_rows(args.blocks, "blocks", {"blocks"}, Access::kRead);
  check_count("blocks", args.blocks->shape[1], 1, descriptor.max_blocks,
              ", the descriptor's \"max_blocks\"");
  check_tensor(args.queries, device,
               {"queries", {kFloat32}, {{"queries"}, check.hidden()}, Layout::kVectorRows});
  const Axis queries{"queries", args.queries->shape[0]};
  check_count("queries", queries.extent, 1, kMaxRows);
  check.token_rows(args.summaries, "summaries", queries, Access::kWrite);
  check_tensor(args.lse, device,
               {"lse", {kFloat32}, {check.tokens(), queries}, Layout::kAnyStrides, Access::kWrite});
  return check.limits();
}

}  // namespace kiln::attn_res
