#include "search/model_proposer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "search/model_prompts.h"
#include "search/model_replies.h"
#include "support/error.h"

namespace kiln::search {
namespace {

constexpr int kMostAskings = 3;
constexpr std::size_t kTurnsRecalled = 4;
constexpr std::size_t kMostBytesKept = 32 << 10;

}  // namespace

ModelProposer::ModelProposer(const Operation& operation, Target target, FieldValues values,
                             Chat chat)
    : operation_(operation),
      target_(std::move(target)),
      values_(std::move(values)),
      chat_(std::move(chat)) {}

void ModelProposer::update(Tree& tree) {
  const std::size_t best = tree.ranking().at(0);
  const Program program(operation_, tree.attempts[best].config, target_, tree.idle_kernels);
  std::vector<Message> messages = {
      {"system", std::string(standing_instructions())},
      {"user", program_prompt(tree, best, program, values_) + plans_prompt(tree, name())}};
  std::string flaw;
  for (int asking = 0; asking < kMostAskings; ++asking) {
    const std::string reply = chat_(messages, plans_schema(tree));
    try {
      apply_plans_reply(tree, name(), reply);
      if (!tree.open_plans(name()).empty()) return;
      flaw = "it leaves no plan open";
    } catch (const Error& error) {
      flaw = error.what();
    }
    messages.push_back({"assistant", reply.substr(0, kMostBytesKept)});
    messages.push_back({"user", fmt::format("That reply is unusable: {}. Reply again.", flaw)});
  }
  if (!tree.open_plans(name()).empty()) return;
  fail(KILN_INTERNAL_ERROR,
       "the model gave no usable plan in {} replies (the last: {}); name a more capable one with "
       "--model, or raise max_tokens in --model-options",
       kMostAskings, flaw);
}

std::optional<Proposal> ModelProposer::refine(const Tree& tree, std::size_t plan) {
  const std::size_t start = tree.plans[plan].start;
  const Program program(operation_, tree.attempts[start].config, target_, tree.idle_kernels);
  std::vector<Message> messages = {
      {"system", std::string(standing_instructions())},
      {"user", program_prompt(tree, start, program, values_) + attempt_prompt(tree.plans[plan])}};
  const std::vector<std::size_t> earlier = tree.attempts_of(plan);
  for (const std::size_t i : std::span(earlier).last(std::min(earlier.size(), kTurnsRecalled))) {
    messages.push_back({"assistant", tree.attempts[i].proposal});
    messages.push_back({"user", feedback_prompt(tree, i)});
  }

  const std::string reply = chat_(messages, attempt_schema(program));
  Proposal proposal{.words = reply.substr(0, kMostBytesKept)};
  try {
    proposal.config = config_of_reply(program, reply);
  } catch (const Error& error) {
    proposal.flaw = error.what();
  }
  return proposal;
}

}  // namespace kiln::search
