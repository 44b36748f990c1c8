#include "reference/placement_problem.h"

#include <fmt/format.h>

#include <numeric>
#include <random>

#include "descriptor/tensor_check.h"
#include "ops/placement/arguments.h"
#include "reference/mirrored_tensor.h"
#include "reference/placement_plan.h"
#include "reference/token_workload.h"
#include "support/error.h"

namespace kiln::reference {
namespace {

using placement::Descriptor;

struct Workload {
  int tokens = 0;
  std::string routing;
  int slots = 0;
  int row_multiple = 0;
  bool ragged = false;
  bool strided = false;
};

Workload parse_workload(const Descriptor& descriptor, const Json& workload) {
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "placement workload's options",
                      {"routing", "slots", "row_multiple", "ragged", "strided"});
  const int slots = fields.integer("slots", {.min = -1, .max = 1024}, 4);
  return {
      .tokens = parse_tokens(workload, "placement workload"),
      .routing = fields.choice("routing", {"skewed", "even", "one_rank", "ties"}),
      .slots = slots < 0 ? descriptor.home_experts() : std::min(slots, descriptor.home_experts()),
      .row_multiple = fields.integer("row_multiple", {.max = 1024}, 1),
      .ragged = fields.boolean("ragged", false),
      .strided = fields.boolean("strided", false)};
}

// An int32 result of one or two axes.
class Result {
 public:
  Result(const char* name, const std::vector<Index>& shape, bool transposed = false)
      : name_(name),
        columns_(shape.back()),
        tensor_(kInt32, shape, transposed ? 3 : 0,
                transposed ? std::vector{1, 0} : std::vector<int>{}) {}

  [[nodiscard]] const DLTensor* get() const { return tensor_.get(); }

  // The usual poison reads as -1, which is a result.
  void prepare(Index count, CUstream stream) {
    for (Index i = 0; i < count; ++i) tensor_.set(offset(i), -77);
    tensor_.upload(stream);
  }

  void poison(CUstream stream) const { tensor_.restore(stream); }

  void check(const std::vector<int>& expected, CUstream stream, Verdict& verdict) {
    tensor_.download(stream);
    Faults faults;
    for (Index i = 0; i < std::ssize(expected); ++i) {
      const double got = tensor_.take(offset(i));
      if (got == expected[i]) continue;
      faults.add([&] { return fmt::format("entry {} is {}, expected {}", i, got, expected[i]); });
    }
    faults.report(fmt::format("of {} are wrong", name_), verdict);
    tensor_.check_rest_unchanged(name_, verdict);
  }

 private:
  [[nodiscard]] Index offset(Index i) const {
    return get()->ndim == 1 ? i : tensor_.offset({i / columns_, i % columns_});
  }

  const char* name_;
  Index columns_;
  MirroredTensor tensor_;
};

class PlacementProblem final : public Problem {
 public:
  PlacementProblem(const Descriptor& descriptor, const Workload& workload)
      : descriptor_(descriptor),
        workload_(workload),
        ids_(workload.strided ? kInt64 : kInt32, {workload.tokens, descriptor.top_k}, gap()),
        counts_(kInt32, {descriptor.ranks, descriptor.experts}, gap()) {
    const std::vector<Index> pairs = {workload.tokens, descriptor.top_k};
    const Index groups = descriptor.experts + workload.slots;
    const auto add = [&](const char* name, Expected member, const std::vector<Index>& shape,
                         bool transposed = false) {
      return results_.emplace_back(member, Result(name, shape, transposed)).second.get();
    };
    results_.reserve(5);
    args_ = {.size = sizeof args_,
             .expert_ids = ids_.get(),
             .counts = counts_.get(),
             .dest_ranks = add("dest_ranks", &PlacementOutputs::dest_ranks, pairs),
             .dest_rows = add("dest_rows", &PlacementOutputs::dest_rows, pairs, workload.strided),
             .row_starts = add("row_starts", &PlacementOutputs::row_starts, {groups + 1}),
             // Workloads of other sizes see the plan from other ranks.
             .rank = (descriptor.ranks - 1 + workload.tokens) % descriptor.ranks,
             .row_multiple = workload.row_multiple};
    if (workload.slots > 0) {
      args_.row_counts = add("row_counts", &PlacementOutputs::row_counts, {groups});
      args_.copied_experts = add("copied_experts", &PlacementOutputs::copied_experts,
                                 {descriptor.ranks, workload.slots}, workload.strided);
    }
    const OwnedStream stream;
    redraw(workload.tokens, stream.handle());
    for (auto& [member, result] : results_) {
      result.prepare(std::ssize(expected_.*member), stream.handle());
    }
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const double pair_bytes = ids_.get()->dtype.bits / 8.0 + 8;
    return {.bytes = pair_bytes * pairs() + 4.0 * (descriptor_.ranks + 2) * descriptor_.experts};
  }

  void poison_outputs(CUstream stream) override {
    for (const auto& [member, result] : results_) result.poison(stream);
  }

  Verdict verify(CUstream stream) override {
    Verdict verdict{.passed = true};
    for (auto& [member, result] : results_) result.check(expected_.*member, stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937_64 random(seed);
    const std::vector<double> shares = draw_shares(random);
    PlacementInputs inputs{
        .rank = args_.rank, .slots = workload_.slots, .row_multiple = workload_.row_multiple};
    for (int rank = 0; rank < descriptor_.ranks; ++rank) {
      const bool fewer = workload_.ragged && rank != args_.rank;
      inputs.counts.push_back(
          draw_counts(shares, fewer ? random() % (pairs() + 9) : pairs(), random));
    }
    for (int expert = 0; expert < descriptor_.experts; ++expert) {
      inputs.expert_ids.insert(inputs.expert_ids.end(), inputs.counts[args_.rank][expert], expert);
    }
    inputs.expert_ids.resize(pairs(), -1);
    std::ranges::shuffle(inputs.expert_ids, random);
    if (workload_.ragged) spoil(inputs, random);
    install(inputs, stream);
    expected_ = plan_placement(inputs);
  }

 private:
  using Expected = std::vector<int> PlacementOutputs::*;

  [[nodiscard]] int pairs() const { return workload_.tokens * descriptor_.top_k; }
  [[nodiscard]] Index gap() const { return workload_.strided ? 3 : 0; }

  std::vector<double> draw_shares(std::mt19937_64& random) const {
    const auto favourite = static_cast<int>(random() % descriptor_.ranks);
    std::lognormal_distribution<double> skewed(0, 0.8);
    std::vector<double> shares(descriptor_.experts, 1);
    for (int expert = 0; expert < descriptor_.experts; ++expert) {
      if (workload_.routing == "even") continue;
      shares[expert] = workload_.routing == "ties" ? 1.0 * (random() % 2) : skewed(random);
      if (workload_.routing == "one_rank" && expert / descriptor_.home_experts() != favourite) {
        shares[expert] = 0;
      }
    }
    return shares;
  }

  // A multinomial, as a chain of binomials. "ties" takes the means, rounded down.
  std::vector<int> draw_counts(const std::vector<double>& shares, int pairs,
                               std::mt19937_64& random) const {
    const bool exact = workload_.routing == "ties";
    double open = std::accumulate(shares.begin(), shares.end(), 0.0);
    std::vector<int> counts;
    for (const double share : shares) {
      const double chance = share == 0 ? 0 : share / std::max(open, share);
      if (exact) {
        counts.push_back(static_cast<int>(pairs * chance));
        continue;
      }
      pairs -= counts.emplace_back(std::binomial_distribution<int>(pairs, chance)(random));
      open -= share;
    }
    return counts;
  }

  void spoil(PlacementInputs& inputs, std::mt19937_64& random) const {
    const std::int64_t aliased = workload_.strided ? std::int64_t{1} << 32 : 65536;
    const std::int64_t strays[] = {-1, -1, descriptor_.experts, -9, aliased};
    for (std::int64_t& id : inputs.expert_ids) {
      if (random() % 16 == 0) id = strays[random() % std::size(strays)];
    }
    for (std::vector<int>& counts : inputs.counts) {
      counts[random() % counts.size()] /= 2;
      counts[random() % counts.size()] = -3;
    }
  }

  void install(const PlacementInputs& inputs, CUstream stream) {
    for (Index pair = 0; pair < pairs(); ++pair) {
      ids_.set(ids_.offset({pair / descriptor_.top_k, pair % descriptor_.top_k}),
               static_cast<double>(inputs.expert_ids[pair]));
    }
    for (Index rank = 0; rank < descriptor_.ranks; ++rank) {
      for (Index expert = 0; expert < descriptor_.experts; ++expert) {
        counts_.set(counts_.offset({rank, expert}), inputs.counts[rank][expert]);
      }
    }
    ids_.upload(stream);
    counts_.upload(stream);
  }

  Descriptor descriptor_;
  Workload workload_;
  MirroredTensor ids_, counts_;
  std::vector<std::pair<Expected, Result>> results_;  // never grows, since args_ points into it
  kiln_placement_args args_{};
  PlacementOutputs expected_;
};

}  // namespace

Limits placement_limits(const Json& workload) {
  return placement::limits_of(parse_tokens(workload, "placement workload"));
}

std::vector<Json> placement_edge_workloads(const Json& descriptor) {
  const int top_k = placement::parse_descriptor(descriptor).top_k;
  const int tile_tokens = 4096 / top_k;
  return {
      token_workload("no-tokens", 0),
      token_workload("only-others", 0, {{"ragged", true}}),
      token_workload("1-token", 1),
      token_workload("no-slots", 7, {{"slots", 0}, {"row_multiple", 8}}),
      token_workload("whole-tiles", tile_tokens, {{"routing", "even"}, {"slots", 1}}),
      token_workload("one-more-token", tile_tokens + 1, {{"slots", -1}, {"row_multiple", 128}}),
      token_workload("ties", 2 * tile_tokens + 2, {{"routing", "ties"}, {"slots", 2}}),
      token_workload("one-rank", tile_tokens + 3, {{"routing", "one_rank"}, {"row_multiple", 16}}),
      token_workload("ragged", 3 * tile_tokens + 5,
                     {{"ragged", true}, {"strided", true}, {"row_multiple", 4}}),
      token_workload("many-tiles", 20 * tile_tokens + 4)};
}

std::unique_ptr<Problem> make_placement_problem(const Json& descriptor, const Json& workload,
                                                const KernelLoader& /*load*/) {
  const Descriptor parsed = placement::parse_descriptor(descriptor);
  const Workload shape = parse_workload(parsed, workload);
  if (shape.tokens > placement::kMaxPairs / parsed.top_k) {
    fail(KILN_INVALID_ARGUMENT, "placement workload: \"tokens\" is {}; give at most {}",
         shape.tokens, placement::kMaxPairs / parsed.top_k);
  }
  return std::make_unique<PlacementProblem>(parsed, shape);
}

}  // namespace kiln::reference
