#include "reference/attn_res_problem.h"

#include <kiln/residual.h>

#include <cmath>

#include "ops/attn_res/descriptor.h"
#include "reference/attn_res.cuh"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

using Stage = AttnResParams::Stage;

class SoftmaxProblem : public ResidualProblem {
 protected:
  SoftmaxProblem(const residual::RowFormat& format, const ResidualWorkload& workload,
                 const KernelLoader& load)
      : ResidualProblem("attn_res", format, workload, load),
        tokens_(workload.tokens),
        activations_{.deviation = workload.magnitude},
        query_{.deviation = workload.sharpness / std::sqrt(format.hidden)},
        params_{.hidden = format.hidden, .eps = format.norm_eps} {}

  const Index tokens_;
  const Role activations_, query_;
  AttnResParams params_;

 private:
  void solve(CUstream stream) final {
    const Index pairs = tokens_ * params_.query_count;
    const DeviceBuffer shares = allocate<double>(pairs * params_.source_count);
    params_.shares = data_of<double>(shares);
    if (params_.new_prefix != nullptr) {
      run_stage(params_, Stage::kAdd, tokens_ * params_.hidden, stream);
    }
    run_stage(params_, Stage::kLogit, pairs * params_.source_count, stream);
    run_stage(params_, Stage::kSoftmax, pairs, stream);
    run_stage(params_, Stage::kAverage, pairs * params_.hidden, stream);
    if (params_.norm_weight.data != nullptr) run_stage(params_, Stage::kNormalize, tokens_, stream);
    synchronize(stream);
  }
};

class MergeProblem final : public SoftmaxProblem {
 public:
  MergeProblem(const attn_res::Descriptor& descriptor, const ResidualWorkload& workload,
               const Fields& options, const KernelLoader& load)
      : SoftmaxProblem(descriptor, workload, load) {
    const Index hidden = descriptor.hidden;
    const bool restart = options.boolean("restart", false);
    args_.restart = restart ? 1 : 0;
    // One rounding of an exact sum: the same bits.
    args_.prefix = add_elements("prefix", {tokens_, hidden}, {restart ? 0 : workload.magnitude, 0});
    if (restart || options.boolean("y", true)) {
      args_.y = add_elements("y", {tokens_, hidden}, activations_);
    }
    if (options.boolean("summary", false)) {
      params_.block_count = 1;
      args_.summary = add_elements("summary", {tokens_, hidden}, activations_);
      args_.summary_lse = add_floats("summary_lse", {tokens_}, {workload.sharpness});
    } else if (const int blocks = options.integer("blocks", {.min = 0, .max = 64}, 8); blocks > 0) {
      params_.block_count = blocks;
      args_.blocks = add_elements("blocks", {tokens_, blocks, hidden}, activations_);
    }
    args_.query = add_floats("query", {hidden}, query_);
    if (options.boolean("norm", true))
      args_.norm_weight = add_elements("norm_weight", {hidden}, {1});
    args_.out = add_elements("out", {tokens_, hidden}, {.tolerance = 1});

    params_.source_count = params_.block_count + 1;
    params_.query_count = 1;
    params_.prefix = input(restart ? nullptr : args_.prefix);
    params_.y = input(args_.y);
    params_.blocks = input(args_.summary != nullptr ? args_.summary : args_.blocks);
    params_.norm_weight = input(args_.norm_weight);
    params_.queries = input<float>(args_.query);
    params_.block_logit = input<float>(args_.summary_lse);
    params_.new_prefix = expected(args_.prefix);
    params_.out = expected(args_.out);
    redraw(0, OwnedStream().handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const Index rows = params_.source_count + 1 + (args_.y != nullptr ? 2 : 0) - args_.restart;
    return {.bytes = 2.0 * static_cast<double>(tokens_ * rows * params_.hidden)};
  }

 private:
  kiln_attn_res_args args_{.size = sizeof args_};
};

class SummaryProblem final : public SoftmaxProblem {
 public:
  SummaryProblem(const attn_res::SummaryDescriptor& descriptor, const ResidualWorkload& workload,
                 const Fields& options, const KernelLoader& load)
      : SoftmaxProblem(descriptor, workload, load) {
    const Index hidden = descriptor.hidden;
    const Index blocks =
        options.integer("blocks", {.max = descriptor.max_blocks}, descriptor.max_blocks);
    const Index queries = options.integer("queries", {.max = 64}, 24);
    args_.blocks = add_elements("blocks", {tokens_, blocks, hidden}, activations_);
    args_.queries = add_floats("queries", {queries, hidden}, query_);
    args_.summaries = add_elements("summaries", {tokens_, queries, hidden}, {.tolerance = 1});
    args_.lse =
        add_floats("lse", {tokens_, queries}, {.tolerance = 1e-5 * (1 + workload.sharpness)});

    params_.block_count = params_.source_count = blocks;
    params_.query_count = queries;
    params_.blocks = input(args_.blocks);
    params_.queries = input<float>(args_.queries);
    params_.lse = expected(args_.lse);
    params_.out = expected(args_.summaries);
    redraw(0, OwnedStream().handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const Index rows = tokens_ * (params_.block_count + params_.query_count);
    return {.bytes = static_cast<double>((2 * rows + 4 * params_.query_count) * params_.hidden)};
  }

 private:
  kiln_attn_res_summary_args args_{.size = sizeof args_};
};

}  // namespace

std::unique_ptr<Problem> make_attn_res_problem(const Json& descriptor, const Json& workload,
                                               const KernelLoader& load) {
  const Json given = workload.value("options", Json::object());
  const Fields options(
      given, "attn_res workload's options",
      {"strided", "magnitude", "sharpness", "blocks", "summary", "y", "restart", "norm"});
  return std::make_unique<MergeProblem>(attn_res::parse_descriptor(descriptor),
                                        parse_residual_workload(workload, options), options, load);
}

std::vector<Json> attn_res_edge_workloads(const Json& /*descriptor*/) {
  std::vector<Json> workloads = residual_edge_workloads();
  workloads.insert(workloads.end(),
                   {token_workload("first", 5, {{"blocks", 0}, {"y", false}}),
                    token_workload("restart", 7, {{"blocks", 1}, {"restart", true}}),
                    token_workload("no-norm", 6, {{"blocks", 4}, {"norm", false}}),
                    token_workload("19-blocks", 3, {{"blocks", 19}}),
                    token_workload("summary", 21, {{"summary", true}, {"strided", true}})});
  return workloads;
}

std::unique_ptr<Problem> make_attn_res_summary_problem(const Json& descriptor, const Json& workload,
                                                       const KernelLoader& load) {
  const Json given = workload.value("options", Json::object());
  const Fields options(given, "attn_res_summary workload's options",
                       {"strided", "magnitude", "sharpness", "blocks", "queries"});
  return std::make_unique<SummaryProblem>(attn_res::parse_summary_descriptor(descriptor),
                                          parse_residual_workload(workload, options), options,
                                          load);
}

std::vector<Json> attn_res_summary_edge_workloads(const Json& descriptor) {
  const int most = attn_res::parse_summary_descriptor(descriptor).max_blocks;
  std::vector<Json> workloads = residual_edge_workloads();
  workloads.insert(workloads.end(),
                   {token_workload("1-block", 5, {{"blocks", 1}, {"queries", 1}}),
                    token_workload("7-queries", 6, {{"blocks", (most + 1) / 2}, {"queries", 7}}),
                    token_workload("50-queries", 37, {{"queries", 50}})});
  return workloads;
}

}  // namespace kiln::reference
