// All that a search of one bucket knows. Plans and attempts are named by their indices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/entries.h"
#include "ops/operation.h"
#include "tuner/trial.h"

namespace kiln::search {

// What the gate made of an attempt that seemed faster than what served.
enum class Standing : std::uint8_t { kUntested, kNoGain, kWon };

// One evaluation.
struct Attempt {
  std::size_t plan = 0;
  Config config;         // null if the proposal made none
  std::string proposal;  // a model's own words, which its later turns repeat
  Outcome outcome = Outcome::kNotRun;
  double us = 0;
  int registers = 0;   // the most of any kernel
  std::string detail;  // why it did not pass, or how the gate judged it
  Standing standing = Standing::kUntested;
  std::size_t rival = 0;      // the attempt against which it has that standing
  std::string checked_build;  // of a winner: the NVRTC whose build the gate passed

  [[nodiscard]] bool passed() const { return outcome == Outcome::kPassed; }
  [[nodiscard]] bool is_winning_edit() const;

  // "12.3 us", or else the outcome and the first line of why.
  [[nodiscard]] std::string summary() const;
};

enum class PlanState : std::uint8_t { kOpen, kClosed, kPruned };

std::string state_name(PlanState state);

// A program to start from, and a change to it in words.
struct Plan {
  std::size_t start = 0;  // an attempt, whose plan is this one's parent
  std::string proposer;
  std::string text;
  std::vector<std::string> fields;  // the tile fields that the built-in proposer varies
  double priority = 0;              // from 0 to 1
  int difficulty = 1;               // from 1 to 5
  PlanState state = PlanState::kOpen;
};

struct Adoption {
  std::size_t attempt = 0;
  cache::TuningRecord replaced;  // without its key; its config is empty if there was none
};

struct OutlineRow {
  std::size_t plan;
  int depth;
};

// Plan 0 is the root, and its attempt 0 the best guess.
struct Tree {
  cache::TuningKey key;
  std::string arch;
  std::string build;  // of the best guess: another makes every time stale
  Json workload;
  double floor_us = 0;
  std::vector<std::string> idle_kernels;  // the entries that the workload does not launch
  std::vector<Plan> plans;
  std::vector<Attempt> attempts;
  std::vector<Adoption> adoptions;  // those not undone, oldest first

  // Its latest attempt.
  [[nodiscard]] std::optional<std::size_t> find(const Config& config) const;
  [[nodiscard]] std::vector<std::size_t> attempts_of(std::size_t plan) const;

  // The attempts that passed, fastest first.
  [[nodiscard]] std::vector<std::size_t> ranking() const;
  [[nodiscard]] std::optional<std::size_t> best_of(std::size_t plan) const;

  // Whether it won at the gate against `config`, or against an attempt that did.
  [[nodiscard]] bool has_beaten(std::size_t attempt, const Config& config) const;

  // The fastest edit that has beaten `serving`.
  [[nodiscard]] std::optional<std::size_t> waiting_edit(const Config& serving) const;

  [[nodiscard]] std::vector<std::size_t> open_plans(std::string_view proposer) const;

  // Each plan after its parent and its elder siblings' descendants.
  [[nodiscard]] std::vector<OutlineRow> outline() const;

  // An attempt's differences from the best guess.
  [[nodiscard]] std::string label(std::size_t attempt) const;
};

// Without the key, which the cache holds beside it.
Json tree_json(const Tree& tree);

// Throws KILN_INTERNAL_ERROR unless the text is a whole tree.
Tree parse_tree(const cache::TuningKey& key, std::string_view text);

}  // namespace kiln::search
