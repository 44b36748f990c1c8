#include <catch2/catch_test_macros.hpp>

#include "tests/compile/best_guesses.h"
#include "tests/support/serving_descriptors.h"

namespace kiln::test {

TEST_CASE("the placement compiles without spills on every architecture", "[placement]") {
  check_best_guesses(std::span(kPlacements).first(2), each_target());
}

TEST_CASE("the row gather compiles without spills on every architecture", "[row_gather]") {
  check_best_guesses(std::span(kRowGathers).first(2), each_target());
}

}  // namespace kiln::test
