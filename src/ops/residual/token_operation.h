#pragma once

#include <algorithm>
#include <utility>

#include "ops/residual/common.h"

namespace kiln::residual {

// The part of an Operation that is the same for all residual families. `validate_arguments` is
// found in the descriptor's namespace.
template <typename Descriptor, typename Args>
class TokenOperation : public Operation {
 public:
  TokenOperation(const Descriptor& parsed, Json canonical)
      : parsed_(parsed), canonical_(std::move(canonical)) {}

  [[nodiscard]] const Json& descriptor() const final { return canonical_; }

  [[nodiscard]] std::vector<Bucket> buckets() const final { return token_buckets(); }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const final {
    return token_bucket_for(batch);
  }

  [[nodiscard]] Limits validate(const void* args, int device) const final {
    return validate_arguments(parsed_, *static_cast<const Args*>(args), device);
  }

  // At small sizes, several guesses come to the same config.
  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const final {
    std::vector<Config> distinct;
    for (Config& config : guesses(static_cast<TokenBucket>(bucket), target)) {
      if (std::ranges::count(distinct, config) == 0) distinct.push_back(std::move(config));
    }
    return distinct;
  }

 protected:
  [[nodiscard]] const Descriptor& parsed() const { return parsed_; }

 private:
  [[nodiscard]] virtual std::vector<Config> guesses(TokenBucket bucket,
                                                    const Target& target) const = 0;

  Descriptor parsed_;
  Json canonical_;
};

}  // namespace kiln::residual
