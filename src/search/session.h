#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "search/explore.h"
#include "search/gpu_judge.h"
#include "search/stored_trees.h"

namespace kiln::search {

struct SessionOptions {
  int device = 0;
  TimeLimits limits;
  Json workload;  // null: that of the search so far, else the bucket's
};

// One bucket's search on the GPU. Each step is in the cache before the next begins.
class Session {
 public:
  using OnAttempt = std::function<void(const Tree& tree, std::size_t attempt)>;

  // Resumes the search, or starts it by timing the best guess and what serves.
  Session(const Operation& operation, std::size_t bucket, const Target& target, cache::Store& store,
          const SessionOptions& options, OnAttempt on_attempt);

  [[nodiscard]] const Tree& tree() const { return tree_; }
  [[nodiscard]] std::size_t serving() const { return serving_; }

  // As search::explore.
  bool explore(Proposer& proposer, const Budget& budget);

  // Sends the fastest attempts through the gate. Tile fields that win serve from now on. An edit
  // that wins is left for adopt().
  void settle();

  // Sends an edited config through the gate, and returns its attempt.
  std::size_t try_edit(const Config& config, const std::string& description);

 private:
  void plant();
  void find_serving();
  std::size_t add_lone_attempt(Plan plan, const Config& config);
  void note_build(std::size_t winner);
  void save();

  const Operation& operation_;
  std::size_t bucket_;
  Target target_;
  cache::Store& store_;
  OnAttempt on_attempt_;
  BucketClaim claim_;
  cache::SearchStore searches_;
  Tree tree_;
  GpuJudge judge_;
  std::size_t reported_;  // attempts
  std::size_t serving_ = 0;
};

}  // namespace kiln::search
