#include "reference/hyper_connection_problem.h"

#include <kiln/residual.h>

#include <cmath>

#include "ops/hyper_connection/descriptor.h"
#include "reference/hyper_connection.cuh"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

constexpr Index kStreams = HyperConnectionParams::kStreams;

class HyperConnectionProblem final : public ResidualProblem {
 public:
  HyperConnectionProblem(const hyper_connection::Descriptor& descriptor,
                         const ResidualWorkload& workload, const Fields& options,
                         const KernelLoader& load)
      : ResidualProblem("hyper_connection", descriptor, workload, load),
        descriptor_(descriptor),
        tokens_(workload.tokens) {
    const Index hidden = descriptor.hidden;
    const Index rank = descriptor.rank;
    const Index flat = kStreams * hidden;
    const std::string next = options.choice("next", {"sublayer", "head", "nothing"});

    // The reference rounds too, but now and then to the other side.
    args_.streams = add_elements("streams", {tokens_, kStreams, hidden}, {workload.magnitude, 1});
    if (next == "nothing" || options.boolean("y", true)) {
      args_.y = add_elements("y", {tokens_, hidden}, {workload.magnitude});
    }
    // The operands of both projections are rounded, which moves a logit in step with their spread.
    Role inject{.deviation = 1};
    const Role projection{.deviation = kStreams / std::sqrt(flat)};
    if (next == "sublayer") {
      inject.tolerance = 4 * rounding();
      args_.inject_weight = add_elements("inject_weight", {kStreams, flat}, projection);
    }
    args_.inject = add_floats("inject", {tokens_, kStreams}, inject);
    if (next != "nothing") {
      args_.norm_weight = add_elements("norm_weight", {flat}, {0.5});
      args_.down_weight = add_elements("down_weight", {rank, flat}, projection);
      args_.up_weight =
          add_elements("up_weight", {flat, rank}, {workload.sharpness / std::sqrt(rank)});
      args_.out =
          add_elements("out", {tokens_, hidden}, {.tolerance = 1 + std::sqrt(workload.sharpness)});
    }
    redraw(0, OwnedStream().handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  // Mix reads the streams again, once their gates are known.
  [[nodiscard]] Work work() const override {
    const bool mixes = args_.out != nullptr;
    const Index rows =
        (args_.y != nullptr ? 2 * kStreams + 1 : kStreams) + (mixes ? kStreams + 1 : 0);
    const Index weights = mixes ? kStreams * 2 * descriptor_.rank * descriptor_.hidden : 0;
    return {.bytes = static_cast<double>(2 * (tokens_ * rows * descriptor_.hidden + weights)),
            .flops = static_cast<double>(2 * tokens_ * weights)};
  }

 private:
  void solve(CUstream stream) override {
    using Stage = HyperConnectionParams::Stage;
    const Index elements = tokens_ * kStreams * descriptor_.hidden;
    const DeviceBuffer normalized = allocate<float>(elements);
    const DeviceBuffer activations = allocate<float>(tokens_ * descriptor_.rank);
    const HyperConnectionParams params{.hidden = descriptor_.hidden,
                                       .rank = descriptor_.rank,
                                       .norm_offset = descriptor_.zero_centered_norm ? 1.0 : 0.0,
                                       .norm_eps = descriptor_.norm_eps,
                                       .streams = input(args_.streams),
                                       .y = input(args_.y),
                                       .norm_weight = input(args_.norm_weight),
                                       .down_weight = input(args_.down_weight),
                                       .up_weight = input(args_.up_weight),
                                       .inject_weight = input(args_.inject_weight),
                                       .inject = input<float>(args_.inject),
                                       .new_streams = expected(args_.streams),
                                       .normalized = data_of<float>(normalized),
                                       .activations = data_of<float>(activations),
                                       .new_inject = expected(args_.inject),
                                       .out = expected(args_.out)};
    run_stage(params, Stage::kCombine, elements, stream);
    if (args_.out != nullptr) {
      run_stage(params, Stage::kNormalize, tokens_ * kStreams, stream);
      run_stage(params, Stage::kDown, tokens_ * params.rank, stream);
      run_stage(params, Stage::kMix, tokens_ * params.hidden, stream);
    }
    if (args_.inject_weight != nullptr)
      run_stage(params, Stage::kInject, tokens_ * kStreams, stream);
    synchronize(stream);
  }

  hyper_connection::Descriptor descriptor_;
  Index tokens_;
  kiln_hyper_connection_args args_{.size = sizeof args_};
};

}  // namespace

std::unique_ptr<Problem> make_hyper_connection_problem(const Json& descriptor, const Json& workload,
                                                       const KernelLoader& load) {
  const Json given = workload.value("options", Json::object());
  const Fields options(given, "hyper_connection workload's options",
                       {"strided", "magnitude", "sharpness", "y", "next"});
  return std::make_unique<HyperConnectionProblem>(hyper_connection::parse_descriptor(descriptor),
                                                  parse_residual_workload(workload, options),
                                                  options, load);
}

std::vector<Json> hyper_connection_edge_workloads(const Json& /*descriptor*/) {
  std::vector<Json> workloads = residual_edge_workloads();
  workloads.insert(
      workloads.end(),
      {token_workload("first", 70, {{"y", false}}), token_workload("head", 17, {{"next", "head"}}),
       token_workload("combine-only", 23, {{"next", "nothing"}, {"strided", true}})});
  return workloads;
}

}  // namespace kiln::reference
