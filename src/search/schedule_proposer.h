#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "search/proposer.h"
#include "search/space.h"

namespace kiln::search {

// The built-in proposer. A plan varies some tile fields of a fast program, and its priority is the
// gain that a TimeModel expects of its best untried config.
class ScheduleProposer final : public Proposer {
 public:
  explicit ScheduleProposer(ScheduleSpace space) : space_(std::move(space)) {}

  [[nodiscard]] std::string_view name() const override { return "built-in"; }
  void update(Tree& tree) override;
  std::optional<Proposal> refine(const Tree& tree, std::size_t plan) override;

 private:
  struct Prospect {
    Config config;
    std::size_t start;                // the fast attempt that it is most like
    std::vector<std::string> fields;  // in which it differs from that
    double gain;
  };

  // The untried configs near the fastest attempts, most promising first.
  const std::vector<Prospect>& prospects(const Tree& tree);
  [[nodiscard]] std::vector<Config> untried_seeds(const Tree& tree) const;

  ScheduleSpace space_;
  std::vector<Prospect> prospects_;
  std::size_t attempts_seen_ = 0;
};

}  // namespace kiln::search
