#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "driver/context.h"
#include "ops/edits.h"
#include "render/hunks.h"
#include "render/render.h"
#include "runtime/serving_plan.h"
#include "tests/support/family_examples.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

const Target kTarget = arch_target("sm_90a");

std::string random_text(std::mt19937& random) {
  std::string text;
  for (auto left = random() % 30; left > 0; --left) text += "ab\n\n"[random() % 4];
  return text;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

struct MergeKernel {
  std::unique_ptr<Operation> operation =
      make_operation({{"op", "merge"}, {"q_heads", 8}, {"value_dim", 128}});
  Config guess = operation->candidates(0, kTarget).at(0);
  KernelSpec base = operation->kernels(guess, kTarget).at(0);
  std::string source = render(base);
};

TEST_CASE("a diff turns one text into the other", "[search]") {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    const std::string from = random_text(random);
    const std::string to = random_text(random);
    REQUIRE(apply_hunks(from, diff_lines(from, to)) == to);
  }
  CHECK(diff_lines("a\nb\nc\nd\n", "b\nc\nx\nd\n") == std::vector<Hunk>{{0, 1, ""}, {3, 0, "x\n"}});
  CHECK(patch_text("a\nb\n", diff_lines("a\nb\n", "a\nx\n")) == "@@ -2,1 +2,1 @@\n-b\n+x\n");
  CHECK_FALSE(apply_hunks("a\n", std::vector<Hunk>{{1, 1, ""}}));
}

TEST_CASE("hunks carry over other changes, unless they meet one", "[search]") {
  const std::vector<Hunk> hunks = {{1, 1, "B\n"}};
  CHECK(carry_hunks("a\nb\nc\n", hunks, "0\na\nb\nC\n") == "0\na\nB\nC\n");
  CHECK_FALSE(carry_hunks("a\nb\nc\n", hunks, "a\nx\nc\n"));
}

TEST_CASE("an edit changes one kernel's source and nothing else", "[search]") {
  const auto operation = make_operation(Json::parse(GENERATE(from_range(kFamilyExamples))));
  const Config guess = operation->candidates(0, kTarget).at(0);
  const std::vector<KernelSpec> specs = operation->kernels(guess, kTarget);
  const std::string source = render(specs[0]) + "// edited\n";
  const Config edited = with_source(guess, specs[0], source);
  if (operation->descriptor()["op"] == "gemm") {
    CHECK_REFUSED(operation->kernels(edited, kTarget), unsupported("batch-invariant"));
    return;
  }
  const std::vector<KernelSpec> after = operation->kernels(edited, kTarget);
  REQUIRE(after.size() == specs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) {
    CHECK(render(after[i]) == (render(specs[i]) == render(specs[0]) ? source : render(specs[i])));
    CHECK(after[i].threads == specs[i].threads);
    CHECK(after[i].shared_bytes == specs[i].shared_bytes);
  }
  CHECK(with_source(edited, specs[0], render(specs[0])) == guess);
}

TEST_CASE_METHOD(MergeKernel, "a launch follows the edited source's sizes", "[search]") {
  const auto spec_with = [&](const std::string& bytes) {
    const std::string text = replaced(source, "kSharedBytes = 0", "kSharedBytes = " + bytes);
    return operation->kernels(with_source(guess, base, text), kTarget).at(0);
  };
  CHECK(spec_with("4096").shared_bytes == 4096);
  CHECK_REFUSED(spec_with("4 * 1024"), invalid("kSharedBytes", "a number"));
}

TEST_CASE_METHOD(MergeKernel, "an edit of other source never serves", "[search]") {
  Config edited = with_source(guess, base, source + "// edited\n");
  CHECK(legal_config({.config = edited.dump()}, *operation, kTarget) == edited);
  edited["parts_in_flight"] = 1;
  CHECK_REFUSED(operation->kernels(edited, kTarget), invalid("other source"));
  CHECK_FALSE(legal_config({.config = edited.dump()}, *operation, kTarget));

  edited = with_source(guess, base, source + "// edited\n");
  edited[kEditsField].front()["hunks"] = {{"x"}};
  CHECK_REFUSED(operation->kernels(edited, kTarget), invalid("malformed"));
  CHECK_REFUSED(with_source(guess, base, source + "\xff"), invalid("UTF-8"));
  CHECK_REFUSED(with_source(guess, base, std::string(1 << 20, 'x')), invalid("smaller edit"));
}

}  // namespace
}  // namespace kiln::test
