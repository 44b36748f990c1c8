#include "search/gate.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ops/edits.h"
#include "tuner/selection.h"

namespace kiln::search {
namespace {

constexpr std::size_t kRounds = 3;
constexpr int kMostContests = 3;

using Times = std::array<double, kRounds>;

bool holds(Tree& tree, std::size_t index, const TrialResult& result) {
  if (result.passed()) return true;
  Attempt& attempt = tree.attempts[index];
  // Every other time is told against the root's.
  if (index != 0) attempt.outcome = result.outcome;
  attempt.detail = result.detail;
  attempt.standing = Standing::kUntested;
  return false;
}

}  // namespace

bool contest(Tree& tree, std::size_t challenger, std::size_t rival, Judge& judge) {
  Attempt& own = tree.attempts[challenger];
  Attempt& other = tree.attempts[rival];
  Times own_us{};
  Times other_us{};
  for (std::size_t round = 0; round < kRounds; ++round) {
    const TrialResult theirs = judge.time(other.config);
    if (!theirs.passed()) {
      own.detail = "what serves could not be timed beside it: " + theirs.detail;
      return false;
    }
    const TrialResult ours = judge.time(own.config);
    if (!holds(tree, challenger, ours)) return false;
    own_us[round] = ours.us;
    other_us[round] = theirs.us;
  }
  std::ranges::sort(own_us);
  std::ranges::sort(other_us);
  own.us = own_us[kRounds / 2];
  other.us = other_us[kRounds / 2];
  own.detail = fmt::format("{:.2f} to {:.2f} us, in turns with attempt {} at {:.2f} to {:.2f}",
                           own_us.front(), own_us.back(), rival, other_us.front(), other_us.back());
  own.standing = Standing::kNoGain;
  own.rival = rival;
  if (own.us > kClearGain * other.us || own_us.back() >= other_us.front()) return false;
  if (!holds(tree, challenger, judge.audit(own.config))) return false;
  own.standing = Standing::kWon;
  return true;
}

std::optional<std::size_t> find_winner(Tree& tree, Source source, std::size_t rival, Judge& judge) {
  int contests = 0;
  for (const std::size_t i : tree.ranking()) {
    const Attempt& attempt = tree.attempts[i];
    if (i == rival || attempt.us > kClearGain * tree.attempts[rival].us) break;
    if (is_edited(attempt.config) != (source == Source::kEdited)) continue;
    if (attempt.standing == Standing::kNoGain && attempt.rival == rival) continue;
    if (contest(tree, i, rival, judge)) return i;
    if (++contests == kMostContests) break;
  }
  return std::nullopt;
}

}  // namespace kiln::search
