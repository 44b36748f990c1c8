#include "ops/mhc/arguments.h"

#include "mhc/params.h"
#include "support/error.h"

namespace kiln::mhc {
namespace {

// Returns the weight's rows: 0 without one.
std::int64_t check_parameters(const Descriptor& descriptor, const kiln_mhc_args& args, int device) {
  if (args.weight == nullptr) {
    check_absent(args.scale, "scale", "weight is not");
    check_absent(args.bias, "bias", "weight is not");
    return 0;
  }
  const Axis columns{"streams * hidden", std::int64_t{kStreams} * descriptor.hidden};
  check_tensor(args.weight, device,
               {"weight", {kFloat32}, {{"logits"}, columns}, Layout::kVectorRows});
  const std::int64_t rows = args.weight->shape[0];
  if (rows != kLogits && (rows != kStreams || descriptor.single_pass)) {
    fail(KILN_INVALID_ARGUMENT, "weight has {} rows; pass {}{}", rows, kLogits,
         descriptor.single_pass ? "" : ", or 4 for the model's head");
  }
  check_tensor(
      args.scale, device,
      {"scale", {kFloat32}, {{"scales", rows == kLogits ? 3 : 1}}, Layout::kContiguousRows});
  check_tensor(args.bias, device, {"bias", {kFloat32}, {{"logits", rows}}, Layout::kVectorRows});
  return rows;
}

void check_fp8(const Descriptor& descriptor, const kiln_mhc_args& args, Axis tokens, int device) {
  if (!descriptor.casts_to_fp8()) {
    check_absent(args.out_fp8, "out_fp8", "the descriptor lacks \"fp8_scales\"");
  }
  if (args.out == nullptr) check_absent(args.out_fp8, "out_fp8", "out is not");
  if (args.out_fp8 == nullptr) return check_absent(args.out_scales, "out_scales", "out_fp8 is not");
  check_tensor(args.out_fp8, device,
               {"out_fp8",
                {kFloat8E4m3},
                {tokens, {"hidden", descriptor.hidden}},
                Layout::kVectorRows,
                Access::kWrite});
  check_tensor(args.out_scales, device,
               {"out_scales",
                {kFloat32},
                {tokens, {"hidden / 128", descriptor.hidden / kScaleColumns}},
                Layout::kAnyStrides,
                Access::kWrite});
}

}  // namespace

Limits validate_arguments(const Descriptor& descriptor, const kiln_mhc_args& args, int device) {
  const residual::RowChecker check(descriptor, args.streams, device);
  const Axis streams{"streams", kStreams};
  const bool updates = args.y != nullptr;
  check.token_rows(args.streams, "streams", streams, updates ? Access::kWrite : Access::kRead);
  if (updates) check.token_rows(args.y, "y", Access::kRead);

  if (!descriptor.single_pass) {
    check_absent(args.pre, "pre", "the descriptor lacks \"single_pass\"");
  }
  const std::int64_t weight_rows = check_parameters(descriptor, args, device);
  if (args.out != nullptr || weight_rows > 0) {
    check.token_rows(args.out, "out", Access::kWrite);
  } else if (!updates) {
    fail(KILN_INVALID_ARGUMENT, "y and out are both NULL; pass either, or there is nothing to do");
  }
  if (weight_rows == 0 && !descriptor.single_pass) {
    check_absent(args.out, "out", "two passes need weight to compute it");
  }
  if (args.out == nullptr) check_absent(args.norm_weight, "norm_weight", "out is not");
  check.norm_weight(args.norm_weight);
  check_fp8(descriptor, args, check.tokens(), device);

  const Access access = weight_rows == kLogits ? Access::kWrite : Access::kRead;
  const auto check_gates = [&](const DLTensor* gates, const char* name, bool needed) {
    if (gates == nullptr && !needed) return;
    check_tensor(gates, device,
                 {name, {kFloat32}, {check.tokens(), streams}, Layout::kVectorRows, access});
  };
  check_gates(args.pre, "pre", descriptor.single_pass && args.out != nullptr);
  const bool carries = updates || weight_rows == kLogits;
  check_gates(args.post, "post", carries);
  if (carries || args.comb != nullptr) {
    check_tensor(
        args.comb, device,
        {"comb", {kFloat32}, {check.tokens(), streams, streams}, Layout::kVectorRows, access});
  }
  return check.limits();
}

}  // namespace kiln::mhc
