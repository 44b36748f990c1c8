#include "reference/merge_problem.h"

#include <kiln/attention.h>

#include <limits>

#include "descriptor/tensor_check.h"
#include "reference/row_judge.h"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

using merge::Descriptor;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Of approximate exponentials and float sums, relative to the terms.
constexpr double kSlack = 2e-5;

struct Result {
  MirroredTensor out, lse;
};

class MergeProblem final : public Problem {
 public:
  MergeProblem(const Descriptor& descriptor, const MergeWorkload& workload)
      : descriptor_(descriptor), workload_(workload) {
    for (int i = 0; i < workload.parts + (workload.in_place ? 0 : 1); ++i) {
      results_.push_back(allocate_result(i));
    }
    for (const Result& part : parts()) {
      part_outs_.push_back(part.out.get());
      part_lses_.push_back(part.lse.get());
    }
    args_ = {.size = sizeof args_,
             .parts = workload.parts,
             .part_outs = part_outs_.data(),
             .part_lses = part_lses_.data(),
             .out = results_.back().out.get(),
             .lse = workload.lse ? results_.back().lse.get() : nullptr};
    const OwnedStream stream;
    redraw(0, stream.handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const double rows = static_cast<double>(workload_.tokens) * descriptor_.q_heads;
    return {.bytes = rows * (workload_.parts + 1) * (2 * descriptor_.value_dim + 4)};
  }

  void poison_outputs(CUstream stream) override {
    results_.back().out.restore(stream);
    results_.back().lse.restore(stream);
  }

  Verdict verify(CUstream stream) override {
    for (Result& result : results_) {
      result.out.download(stream);
      result.lse.download(stream);
    }
    RowJudge judge;
    for (Index token = 0; token < workload_.tokens; ++token) {
      for (Index head = 0; head < descriptor_.q_heads; ++head) check_row(token, head, judge);
    }
    Verdict verdict = judge.verdict();
    for (const Result& result : results_) {
      const bool merged = &result == &results_.back();
      result.out.check_rest_unchanged(merged ? "out" : "one of part_outs", verdict);
      result.lse.check_rest_unchanged(merged ? "lse" : "one of part_lses", verdict);
    }
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    draws_ = hash(seed);
    for (Result& part : parts()) {
      for (Index token = 0; token < workload_.tokens; ++token) {
        for (Index head = 0; head < descriptor_.q_heads; ++head) draw_row(part, token, head);
      }
    }
    for (const Result& result : results_) {
      result.out.upload(stream);
      result.lse.upload(stream);
    }
  }

 private:
  std::span<Result> parts() { return std::span(results_).first(workload_.parts); }

  [[nodiscard]] Result allocate_result(int index) const {
    const Index tokens = workload_.tokens;
    const Index heads = descriptor_.q_heads;
    const Index gap = workload_.strided ? (index + 1) * kVectorLength : 0;
    const int outer = workload_.strided ? index % 2 : 0;
    return {{dtype_of(descriptor_.dtype),
             {tokens, heads, descriptor_.value_dim},
             gap,
             {outer, 1 - outer, 2}},
            {kFloat32, {tokens, heads}, gap, {outer, 1 - outer}}};
  }

  double draw_lse() {
    const std::string& kind = workload_.lses;
    if (kind == "all_empty" || (kind == "some_empty" && hash(++draws_) % 2 == 0)) {
      return hash(++draws_) % 2 == 0 ? kInfinity : -kInfinity;
    }
    return (kind == "negative" ? -2e5 : 5) + (kind == "spread" ? 200 : 2) * normal(hash(++draws_));
  }

  void draw_row(Result& part, Index token, Index head) {
    const double lse = draw_lse();
    part.lse.set(part.lse.offset({token, head}), lse);
    const Index first = part.out.offset({token, head});
    for (Index column = 0; column < descriptor_.value_dim; ++column) {
      part.out.set(first + column, std::isinf(lse) ? std::nan("") : normal(hash(++draws_)));
    }
  }

  void check_row(Index token, Index head, RowJudge& judge) {
    const auto lse_of = [&](const Result& part) {
      return part.lse.input(part.lse.offset({token, head}));
    };
    double largest = -kInfinity;
    for (const Result& part : parts()) {
      if (std::isfinite(lse_of(part))) largest = std::max(largest, lse_of(part));
    }
    double total = 0;
    for (const Result& part : parts()) {
      if (std::isfinite(lse_of(part))) total += std::exp(lse_of(part) - largest);
    }

    std::vector<Expected> row(descriptor_.value_dim);
    for (const Result& part : parts()) {
      if (!std::isfinite(lse_of(part))) continue;
      const double share = std::exp(lse_of(part) - largest) / total;
      const Index first = part.out.offset({token, head});
      for (Index column = 0; column < std::ssize(row); ++column) {
        const double term = share * part.out.input(first + column);
        row[column].value += term;
        // A share below the range of floats may count as 0.
        row[column].slack += kSlack * std::abs(term) + 1e-36;
      }
    }
    Result& merged = results_.back();
    judge.check_row(merged.out, merged.out.offset({token, head}), row, "out", token, head);
    if (!workload_.lse) return;
    const double slack = total > 0 ? kSlack + 0x1p-23 * std::abs(largest) : 0;
    judge.check_value(merged.lse.take(merged.lse.offset({token, head})),
                      {largest + std::log(total), slack}, "lse", token, head);
  }

  Descriptor descriptor_;
  MergeWorkload workload_;
  std::uint64_t draws_ = 0;

  std::vector<Result> results_;  // the parts; the last entry takes the merged result
  std::vector<const DLTensor*> part_outs_, part_lses_;
  kiln_merge_args args_{};
};

}  // namespace

MergeWorkload parse_merge_workload(const Json& workload) {
  const int tokens = parse_tokens(workload, "merge workload");
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "merge workload's options",
                      {"parts", "lses", "strided", "in_place", "lse"});
  return {
      .tokens = tokens,
      .parts = fields.integer("parts", {.max = 16}, 2),
      .lses = fields.choice("lses", {"normal", "spread", "negative", "some_empty", "all_empty"}),
      .strided = fields.boolean("strided", false),
      .in_place = fields.boolean("in_place", false),
      .lse = fields.boolean("lse", true)};
}

std::vector<Json> merge_edge_workloads() {
  return {
      token_workload("1-token", 1),
      token_workload("no-tokens", 0),
      token_workload("300-tokens", 300, {{"lse", false}}),
      token_workload("1-part", 9, {{"parts", 1}}),
      token_workload("16-parts", 5, {{"parts", 16}}),
      token_workload("spread", 13, {{"parts", 5}, {"lses", "spread"}}),
      token_workload("negative", 13, {{"parts", 3}, {"lses", "negative"}}),
      token_workload("some-empty", 33, {{"parts", 3}, {"lses", "some_empty"}}),
      token_workload("all-empty", 6, {{"lses", "all_empty"}}),
      token_workload("strided", 17, {{"parts", 3}, {"strided", true}}),
      token_workload("in-place", 70, {{"in_place", true}}),
      token_workload("7-parts-in-place", 11,
                     {{"parts", 7}, {"in_place", true}, {"strided", true}, {"lses", "some_empty"}}),
  };
}

std::unique_ptr<Problem> make_merge_problem(const Descriptor& descriptor,
                                            const MergeWorkload& workload) {
  return std::make_unique<MergeProblem>(descriptor, workload);
}

}  // namespace kiln::reference
