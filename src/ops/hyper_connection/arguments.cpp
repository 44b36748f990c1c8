#include "ops/hyper_connection/arguments.h"

#include "hyper_connection/params.h"
#include "support/error.h"

namespace kiln::hyper_connection {
namespace {

void check_weights(const Descriptor& descriptor, const kiln_hyper_connection_args& args,
                   int device) {
  const Axis flat{"streams * hidden", std::int64_t{kStreams} * descriptor.hidden};
  const Axis rank{"rank", descriptor.rank};
  const auto check = [&](const DLTensor* weight, const char* name,
                         std::initializer_list<Axis> axes) {
    if (args.out == nullptr) return check_absent(weight, name, "out is not");
    check_tensor(weight, device, {name, {dtype_of(descriptor.dtype)}, axes, Layout::kVectorRows});
  };
  check(args.norm_weight, "norm_weight", {flat});
  check(args.down_weight, "down_weight", {rank, flat});
  check(args.up_weight, "up_weight", {flat, rank});
  if (args.inject_weight != nullptr) {
    check(args.inject_weight, "inject_weight", {{"streams", kStreams}, flat});
  }
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_hyper_connection_args& args,
                          int device) {
  const residual::RowChecker check(descriptor, args.streams, device);
  const Axis streams{"streams", kStreams};
  const bool combines = args.y != nullptr;
  check.token_rows(args.streams, "streams", streams, combines ? Access::kWrite : Access::kRead);
  if (combines) check.token_rows(args.y, "y", Access::kRead);
  if (args.out != nullptr) {
    check.token_rows(args.out, "out", Access::kWrite);
  } else if (!combines) {
    fail(KILN_INVALID_ARGUMENT, "y and out are both NULL; pass either, or there is nothing to do");
  }
  check_weights(descriptor, args, device);
  if (combines || args.inject_weight != nullptr || args.inject != nullptr) {
    check_tensor(args.inject, device,
                 {"inject",
                  {kFloat32},
                  {check.tokens(), streams},
                  Layout::kVectorRows,
                  args.inject_weight != nullptr ? Access::kWrite : Access::kRead});
  }
  return check.limits();
}

}  // namespace kiln::hyper_connection
