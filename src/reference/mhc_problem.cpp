#include "reference/mhc_problem.h"

#include <kiln/residual.h>

#include <cmath>

#include "ops/mhc/descriptor.h"
#include "reference/fp8_copy.h"
#include "reference/mhc.cuh"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

constexpr Index kStreams = MhcParams::kStreams;

class MhcProblem final : public ResidualProblem {
 public:
  MhcProblem(const mhc::Descriptor& descriptor, const ResidualWorkload& workload,
             const Fields& options, const KernelLoader& load)
      : ResidualProblem("mhc", descriptor, workload, load),
        descriptor_(descriptor),
        tokens_(workload.tokens) {
    const Index hidden = descriptor.hidden;
    const std::string next = options.choice("next", {"sublayer", "head", "nothing"});
    if (next == "sublayer") weight_rows_ = MhcParams::kLogits;
    if (next == "head" && !descriptor.single_pass) weight_rows_ = kStreams;

    // The reference rounds too, but now and then to the other side.
    args_.streams = add_elements("streams", {tokens_, kStreams, hidden}, {workload.magnitude, 1});
    if (next == "nothing" || options.boolean("y", true)) {
      args_.y = add_elements("y", {tokens_, hidden}, {workload.magnitude});
    }
    // Each such element moves a logit by about 2^-8 / sqrt(4 * hidden) of its spread.
    Role coefficients{.deviation = 0.4};
    if (next == "sublayer") coefficients.tolerance = workload.sharpness * 0.04 / std::sqrt(hidden);
    if (descriptor.single_pass) args_.pre = add_floats("pre", {tokens_, kStreams}, coefficients);
    args_.post = add_floats("post", {tokens_, kStreams}, coefficients);
    args_.comb = add_floats("comb", {tokens_, kStreams, kStreams}, coefficients);
    if (weight_rows_ > 0) {
      args_.weight = add_floats("weight", {weight_rows_, kStreams * hidden},
                                {1 / std::sqrt(kStreams * hidden)});
      args_.scale = add_floats("scale", {weight_rows_ == kStreams ? 1 : 3}, {workload.sharpness});
      args_.bias = add_floats("bias", {weight_rows_}, {1});
    }
    if (next != "nothing") {
      // A single pass rounds before the norm too. With two, a moved logit moves `pre`.
      const double tolerance =
          descriptor.single_pass ? 1.5 : 1 + 8 * workload.sharpness / std::sqrt(hidden);
      args_.out = add_elements("out", {tokens_, hidden}, {.tolerance = tolerance});
      if (options.boolean("norm", true)) {
        args_.norm_weight = add_elements("norm_weight", {hidden}, {1});
      }
    }
    if (args_.out != nullptr && descriptor.casts_to_fp8()) {
      fp8_.emplace(*args_.out, descriptor.fp8_scales == "power_of_two", workload.strided);
      args_.out_fp8 = fp8_->values();
      args_.out_scales = fp8_->scales();
    }
    redraw(0, OwnedStream().handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  void poison_outputs(CUstream stream) override {
    ResidualProblem::poison_outputs(stream);
    if (fp8_) fp8_->poison(stream);
  }

  Verdict verify(CUstream stream) override {
    Verdict verdict = ResidualProblem::verify(stream);
    if (fp8_) fp8_->verify(stream, verdict);
    return verdict;
  }

  // Two passes read the streams again, once their sums are known.
  [[nodiscard]] Work work() const override {
    Index rows = args_.y != nullptr ? 2 * kStreams + 1 : kStreams;
    if (args_.out != nullptr) rows += descriptor_.single_pass ? 1 : kStreams + 1;
    const Index column_bytes = 2 * rows + (fp8_ ? 1 : 0);
    return {.bytes = static_cast<double>((tokens_ * column_bytes + 4 * weight_rows_ * kStreams) *
                                         descriptor_.hidden)};
  }

 private:
  void solve(CUstream stream) override {
    using Stage = MhcParams::Stage;
    const DeviceBuffer logits = allocate<double>(tokens_ * weight_rows_);
    const DeviceBuffer own_pre = allocate<float>(tokens_ * kStreams);
    const MhcParams params{
        .hidden = descriptor_.hidden,
        .weight_rows = weight_rows_,
        .sinkhorn_rounds = descriptor_.sinkhorn_rounds,
        .norm_eps = descriptor_.norm_eps,
        .eps = descriptor_.eps,
        .streams = input(args_.streams),
        .y = input(args_.y),
        .norm_weight = input(args_.norm_weight),
        .pre = input<float>(args_.pre),
        .post = input<float>(args_.post),
        .comb = input<float>(args_.comb),
        .weight = input<float>(args_.weight),
        .scale = input<float>(args_.scale),
        .bias = input<float>(args_.bias),
        .logits = data_of<double>(logits),
        .new_streams = expected(args_.streams),
        .new_pre = descriptor_.single_pass ? expected(args_.pre) : data_of<float>(own_pre),
        .new_post = expected(args_.post),
        .new_comb = expected(args_.comb),
        .out = expected(args_.out)};
    run_stage(params, Stage::kUpdate, tokens_ * kStreams * params.hidden, stream);
    run_stage(params, Stage::kLogit, tokens_ * weight_rows_, stream);
    if (weight_rows_ > 0) run_stage(params, Stage::kCoefficients, tokens_, stream);
    if (args_.out != nullptr) run_stage(params, Stage::kMix, tokens_ * params.hidden, stream);
    if (args_.norm_weight != nullptr) run_stage(params, Stage::kNormalize, tokens_, stream);
    synchronize(stream);
  }

  mhc::Descriptor descriptor_;
  Index tokens_;
  Index weight_rows_ = 0;
  std::optional<Fp8Copy> fp8_;
  kiln_mhc_args args_{.size = sizeof args_};
};

}  // namespace

std::unique_ptr<Problem> make_mhc_problem(const Json& descriptor, const Json& workload,
                                          const KernelLoader& load) {
  const Json given = workload.value("options", Json::object());
  const Fields options(given, "mhc workload's options",
                       {"strided", "magnitude", "sharpness", "y", "norm", "next"});
  return std::make_unique<MhcProblem>(mhc::parse_descriptor(descriptor),
                                      parse_residual_workload(workload, options), options, load);
}

std::vector<Json> mhc_edge_workloads(const Json& /*descriptor*/) {
  std::vector<Json> workloads = residual_edge_workloads();
  workloads.insert(
      workloads.end(),
      {token_workload("first", 11, {{"y", false}}), token_workload("no-norm", 6, {{"norm", false}}),
       token_workload("head", 17, {{"next", "head"}, {"strided", true}}),
       token_workload("update-only", 23, {{"next", "nothing"}})});
  return workloads;
}

}  // namespace kiln::reference
