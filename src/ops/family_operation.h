#pragma once

#include <utility>

#include "ops/operation.h"

namespace kiln {

// The part of an Operation that follows from its parsed descriptor and its struct of the C API.
// `canonical_json` and `validate_arguments` are found in the descriptor's namespace.
template <typename Descriptor, typename Args>
class FamilyOperation : public Operation {
 public:
  explicit FamilyOperation(Descriptor parsed)
      : parsed_(std::move(parsed)), canonical_(canonical_json(parsed_)) {}

  [[nodiscard]] const Json& descriptor() const final { return canonical_; }

  [[nodiscard]] Limits validate(const void* args, int device) const final {
    return validate_arguments(parsed_, *static_cast<const Args*>(args), device);
  }

 protected:
  [[nodiscard]] const Descriptor& parsed() const { return parsed_; }

 private:
  Descriptor parsed_;
  Json canonical_;
};

}  // namespace kiln
