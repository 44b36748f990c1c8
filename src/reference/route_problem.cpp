#include "reference/route_problem.h"

#include <fmt/format.h>
#include <kiln/moe.h>

#include <cmath>

#include "reference/host_tensor.h"
#include "reference/mirrored_tensor.h"
#include "reference/moe_routing.h"

namespace kiln::reference {
namespace {

// Of each weight. Fast exponentials of arguments up to 20 are good to a few parts in a million.
constexpr double kTolerance = 3e-5;

class RouteProblem final : public Problem {
 public:
  RouteProblem(const moe::Routing& routing, const MoeWorkload& workload)
      : routing_(routing),
        workload_(workload),
        logits_(matrix(routing_dtype(workload), routing.experts)),
        ids_(matrix(workload.routing == "int64" ? kInt64 : kInt32, routing.top_k)),
        weights_(matrix(kFloat32, routing.top_k)) {
    const OwnedStream stream;
    ids_.upload(stream.handle());
    weights_.upload(stream.handle());
    redraw(0, stream.handle());
    poison_outputs(stream.handle());
    stream.synchronize();
    args_ = {.size = sizeof args_,
             .router_logits = logits_.get(),
             .router_bias = bias_.get(),
             .expert_ids = ids_.get(),
             .expert_weights = weights_.get()};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const double token_bits = routing_.experts * logits_.get()->dtype.bits +
                              routing_.top_k * (ids_.get()->dtype.bits + 32);
    return {.bytes = workload_.tokens * token_bits / 8};
  }

  void poison_outputs(CUstream stream) override {
    ids_.restore(stream);
    weights_.restore(stream);
  }

  Verdict verify(CUstream stream) override {
    ids_.download(stream);
    weights_.download(stream);
    Verdict verdict{.passed = true};
    Faults faults;
    for (Index token = 0; token < workload_.tokens; ++token) {
      for (Index slot = 0; slot < routing_.top_k; ++slot) check_slot(token, slot, faults, verdict);
    }
    faults.report("slots are wrong", verdict);
    ids_.check_rest_unchanged("expert_ids", verdict);
    weights_.check_rest_unchanged("expert_weights", verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    RouterOutput router = draw_router(routing_, workload_, seed);
    for (Index i = 0; i < std::ssize(router.logits); ++i) {
      logits_.set(logits_.offset({i / routing_.experts, i % routing_.experts}), router.logits[i]);
    }
    logits_.upload(stream);
    if (!router.bias.empty()) bias_.assign(router.bias, stream);
    choices_ = std::move(router.choices);
  }

 private:
  [[nodiscard]] MirroredTensor matrix(DLDataType dtype, Index columns) const {
    if (workload_.strided) return {dtype, {workload_.tokens, columns}, 3, {1, 0}};
    return {dtype, {workload_.tokens, columns}};
  }

  // A padding token's ids need only be in range.
  void check_slot(Index token, Index slot, Faults& faults, Verdict& verdict) {
    const double id = ids_.take(ids_.offset({token, slot}));
    const double weight = weights_.take(weights_.offset({token, slot}));
    if (token >= workload_.live_tokens()) {
      if (id >= 0 && id < routing_.experts) return;
      faults.add([&] { return fmt::format("padding token {} has expert {}", token, id); });
      return;
    }
    const Index choice = token * routing_.top_k + slot;
    const double expected = choices_.weights[choice];
    const double error = weight == expected ? 0 : std::abs(weight / expected - 1);
    verdict.worst_row_error = std::max(verdict.worst_row_error, error);
    if (id == static_cast<double>(choices_.ids[choice]) && error <= kTolerance) return;
    faults.add([&] {
      return fmt::format("token {}, slot {}: expert {} weighs {:.7g}; expected {} with {:.7g}",
                         token, slot, id, weight, choices_.ids[choice], expected);
    });
  }

  moe::Routing routing_;
  MoeWorkload workload_;
  MirroredTensor logits_, ids_, weights_;
  UploadedTensor bias_;
  kiln_route_args args_{};
  Choices choices_;
};

}  // namespace

std::unique_ptr<Problem> make_route_problem(const moe::Routing& routing,
                                            const MoeWorkload& workload) {
  return std::make_unique<RouteProblem>(routing, workload);
}

}  // namespace kiln::reference
