#pragma once

#include <functional>
#include <string>
#include <vector>

#include "search/proposer.h"
#include "search/space.h"

namespace kiln::search {

struct Message {
  std::string role;  // "system", "user" or "assistant"
  std::string content;
};

// Returns a language model's next message, which should be JSON of that schema.
using Chat = std::function<std::string(const std::vector<Message>& messages, const Json& schema)>;

// Asks a language model for plans, and for each attempt's tile fields and source edits.
class ModelProposer final : public Proposer {
 public:
  ModelProposer(const Operation& operation, Target target, FieldValues values, Chat chat);

  [[nodiscard]] std::string_view name() const override { return "model"; }

  // Throws if the model's replies, asked for a few times, leave no plan open.
  void update(Tree& tree) override;
  std::optional<Proposal> refine(const Tree& tree, std::size_t plan) override;

 private:
  const Operation& operation_;
  Target target_;
  FieldValues values_;
  Chat chat_;
};

}  // namespace kiln::search
