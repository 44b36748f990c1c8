#include "search/model_prompts.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "search/model_replies.h"

namespace kiln::search {
namespace {

// Of plans that are closed. A long built-in search leaves hundreds.
constexpr std::size_t kFastestShown = 10;
constexpr std::size_t kLatestShown = 20;

std::string result_text(const Tree& tree, std::size_t plan) {
  const std::vector<std::size_t> own = tree.attempts_of(plan);
  if (own.empty()) return "not tried";
  if (const auto best = tree.best_of(plan)) {
    return fmt::format("best of {}: attempt {}, {} ({})", own.size(), *best,
                       tree.attempts[*best].summary(), tree.label(*best));
  }
  return fmt::format("no working program in {} attempts, so too hard as worded; the last, {:.200}",
                     own.size(), tree.attempts[own.back()].summary());
}

std::string outline_text(const Tree& tree, std::string_view proposer) {
  std::vector<std::size_t> fastest = tree.ranking();
  fastest.resize(std::min(fastest.size(), kFastestShown));
  std::string text;
  for (const auto [index, depth] : tree.outline()) {
    const Plan& plan = tree.plans[index];
    const bool is_own = plan.proposer == proposer;
    const bool is_open = plan.state == PlanState::kOpen;
    const auto is_of_plan = [&](std::size_t i) { return tree.attempts[i].plan == index; };
    const bool is_recent = index + kLatestShown >= tree.plans.size();
    if (index != 0 && !(is_own && (is_open || is_recent)) &&
        std::ranges::none_of(fastest, is_of_plan)) {
      continue;
    }
    const std::string state = is_own && is_open
                                  ? fmt::format("open, priority {:.2f}", plan.priority)
                                  : std::string("closed");
    text += fmt::format("- plan {} ({}), from attempt {}: {}\n  Result: {}\n", index, state,
                        plan.start, plan.text, result_text(tree, index));
  }
  return text;
}

}  // namespace

std::string_view standing_instructions() {
  return R"(You make tuned CUDA kernels for LLM inference faster. A program is a set of integer tile fields, and the kernels that they render, whose source you may edit.

- NVRTC compiles each kernel alone, as C++20 without headers. Add no preprocessor line but #pragma unroll.
- The host fixes each kernel's name, parameters and grid. It reads the block size and the dynamic shared memory from the lines that define kThreads and kSharedBytes.
- The other constants at the top of a kernel come from the tile fields, which the host also uses. Change the field, not the constant.
- A program is compared with a reference on random inputs and on lengths other than the timed ones. Workspace and outputs start as garbage.
- It is timed in a CUDA graph with a cold L2. One that spills registers or serialises wgmma is not timed.

Reply with one JSON object and nothing else.)";
}

std::string program_prompt(const Tree& tree, std::size_t attempt, const Program& program,
                           const FieldValues& values) {
  std::string text = fmt::format(
      "Operation: {}\nGPU: {}, {}, {} SMs\nWorkload: {}\nIts floor: {:.2f} us\n\n"
      "Attempt {} takes {} and {} registers. Its tile fields, with legal values for each:\n",
      tree.key.descriptor, tree.key.gpu, tree.arch, tree.key.sm_count, tree.workload.dump(),
      tree.floor_us, attempt, tree.attempts[attempt].summary(), tree.attempts[attempt].registers);
  for (const auto& [field, value] : program.tiles().items()) {
    text += fmt::format("- {} = {} {}\n", field, value.dump(), values(program.tiles(), field));
  }
  for (std::size_t i = 0; i < program.kernels().size(); ++i) {
    const auto& [entry, source] = program.kernels()[i];
    text += fmt::format("\nKernel {}, {}:\n```cuda\n{}```\n", i, entry, source);
  }
  return text;
}

std::string plans_prompt(const Tree& tree, std::string_view proposer) {
  return fmt::format(
      R"(
The search is a tree of plans. A plan starts from an attempt and makes one change. The open plan with the highest priority is refined next.

{}
Update the tree from these results. Insert 1 to {} plans, each a specific change that has not been tried, with a priority from 0 to 1 and a difficulty from 1 to 5. Rescore the open plans that now look better or worse, and prune those that are pointless:
{{"insert": [{{"start": ATTEMPT, "text": "...", "priority": 0.8, "difficulty": 2}}], "rescore": [{{"plan": PLAN, "priority": 0.3}}], "prune": [PLAN]}})",
      outline_text(tree, proposer), kMostPlansInserted);
}

std::string attempt_prompt(const Plan& plan) {
  return fmt::format(
      R"(
Carry out this plan: {}

Give the tile fields to change and the edits to make; either list may be empty. Each "find" is text that its kernel has exactly once:
{{"tiles": [{{"field": "...", "value": 4}}], "edits": [{{"kernel": 0, "find": "...", "replace": "..."}}]}})",
      plan.text);
}

std::string feedback_prompt(const Tree& tree, std::size_t attempt) {
  const Attempt& tried = tree.attempts[attempt];
  const std::size_t start = tree.plans[tried.plan].start;
  const std::string result =
      tried.passed()
          ? fmt::format("That is right, and takes {} with {} registers. Attempt {} takes {}.",
                        tried.summary(), tried.registers, start, tree.attempts[start].summary())
          : fmt::format("That has no time. Its outcome is \"{}\":\n{}",
                        Json(tried.outcome).get<std::string>(), tried.detail);
  return fmt::format(
      "{}\n\nMake another attempt at the plan. It applies to attempt {} as shown, so repeat what "
      "you "
      "want to keep.",
      result, start);
}

}  // namespace kiln::search
