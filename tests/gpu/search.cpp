// The gate on real kernels.

#include <fmt/format.h>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "ops/edits.h"
#include "render/render.h"
#include "runtime/serving_plan.h"
#include "search/adoption.h"
#include "search/session.h"
#include "tests/gpu/fixture.h"
#include "tests/support/family_examples.h"
#include "tests/support/scratch_folder.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

struct SearchFixture : GpuFixture {
  ScratchFolder folder;
  cache::Store store{{.path = folder.path() / "cache.db"},
                     [](const std::string& fault) { FAIL(fault); }};
  std::unique_ptr<Operation> merge =
      make_operation({{"op", "merge"}, {"q_heads", 4}, {"value_dim", 64}});
  Config guess = merge->candidates(0, target()).at(0);

  // The best guess, with a statement before the kernel's work.
  [[nodiscard]] Config edited(const std::string& statement) const {
    const KernelSpec base = merge->kernels(guess, target()).at(0);
    std::string source = render(base);
    return with_source(guess, base, source.insert(source.find("WeightedSum sum;"), statement));
  }

  search::Session open() {
    return {*merge,
            0,
            target(),
            store,
            {.limits = {.trial = Seconds(3)}},
            [](const search::Tree&, std::size_t) {}};
  }
};

TEST_CASE_METHOD(SearchFixture, "a bad edit costs a search that attempt alone", "[search]") {
  search::Session session = open();
  const auto attempt = [&](const std::string& statement) {
    return session.tree().attempts.at(session.try_edit(edited(statement), ""));
  };
  CHECK(attempt("if (row.head == 3) return;").outcome == Outcome::kWrong);
  const search::Attempt narrow = attempt(fmt::format(
      "if (params.tokens != {}) return;", session.tree().workload.at("tokens").get<int>()));
  CHECK(narrow.outcome == Outcome::kWrong);
  CHECK_THAT(narrow.detail, ContainsSubstring("on {"));
  CHECK(attempt("*(volatile int*)8 = 1;").outcome == Outcome::kFailed);
  CHECK_THAT(attempt("while (clock64() > 0) __nanosleep(1000);").detail,
             ContainsSubstring("timed out"));
  const search::Attempt slower = attempt("__nanosleep(900000);");
  CHECK(slower.passed());
  CHECK(slower.standing == search::Standing::kNoGain);
}

TEST_CASE_METHOD(SearchFixture, "an edit that wins serves once it is adopted", "[search]") {
  const Config slow = edited("__nanosleep(900000);");
  store.put_tuning(
      {.key = tuning_key(*merge, merge->buckets()[0], target()),
       .config = slow.dump(),
       .compiler_version = compiler_versions(store, merge->kernels(slow, target()), target())});
  const Config fast = edited("/* no sleep */");
  {
    search::Session session = open();
    CHECK(session.tree().attempts.at(session.try_edit(fast, "")).is_winning_edit());
  }
  CHECK(recorded_config(store, *merge, 0, target()) == slow);
  cache::SearchStore searches(store.path());
  CHECK(search::adopt(searches, store, *merge, "", std::nullopt).size() == 1);
  CHECK(recorded_config(store, *merge, 0, target()) == fast);
  CHECK(search::undo(searches, *merge, "").size() == 1);
  CHECK(recorded_config(store, *merge, 0, target()) == slow);
}

TEST_CASE_METHOD(GpuFixture, "every family's best guess passes a search's audit", "[search]") {
  cache::Store store(shared_cache_path(), [](const std::string& fault) { FAIL(fault); });
  for (const char* descriptor : kFamilyExamples) {
    const auto operation = make_operation(Json::parse(descriptor));
    search::GpuJudge judge(*operation, operation->buckets()[0].workload, target(), kDevice, store,
                           {.trial = Seconds(60)});
    const TrialResult result = judge.audit(operation->candidates(0, target()).at(0));
    INFO(descriptor << ": " << result.detail);
    CHECK(result.passed());
  }
}

}  // namespace
}  // namespace kiln::test
