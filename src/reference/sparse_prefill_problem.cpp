#include "reference/sparse_prefill_problem.h"

#include "ops/sparse_prefill/arguments.h"

namespace kiln::reference {
namespace {

class SparsePrefillProblem final : public Problem {
 public:
  explicit SparsePrefillProblem(std::unique_ptr<Problem> attention)
      : attention_(std::move(attention)),
        args_(sparse_prefill::shared_arguments<kiln_sparse_prefill_args>(
            *static_cast<const kiln_attention_args*>(attention_->args()))) {}

  [[nodiscard]] const void* args() const override { return &args_; }
  [[nodiscard]] Work work() const override { return attention_->work(); }
  void poison_outputs(CUstream stream) override { attention_->poison_outputs(stream); }
  Verdict verify(CUstream stream) override { return attention_->verify(stream); }
  void redraw(std::uint64_t seed, CUstream stream) override { attention_->redraw(seed, stream); }

 private:
  std::unique_ptr<Problem> attention_;
  kiln_sparse_prefill_args args_;
};

}  // namespace

std::vector<Json> sparse_prefill_edge_workloads(const sparse_prefill::Descriptor& descriptor) {
  std::vector<Json> workloads = attention_edge_workloads(descriptor.attention);
  workloads.push_back(Json::parse(R"({"name": "popular-blocks", "batch": [{"q": 900, "kv": 900}],
                                      "options": {"lse": true, "selected_blocks": 4}})"));
  workloads.push_back(Json::parse(R"({"name": "many-items",
    "batch": [{"count": 3, "q": 150, "kv": 20000}], "options": {"selected_blocks": 64}})"));
  for (Json& workload : workloads) {
    Json& count = workload["options"]["selected_blocks"];
    count = std::min(count.get<int>(), descriptor.top_k);
  }
  return workloads;
}

std::unique_ptr<Problem> make_sparse_prefill_problem(const sparse_prefill::Descriptor& descriptor,
                                                     const AttentionWorkload& workload,
                                                     const KernelLoader& load) {
  return std::make_unique<SparsePrefillProblem>(
      make_attention_problem(descriptor.attention, workload, load));
}

}  // namespace kiln::reference
