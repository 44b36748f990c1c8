#include <array>
#include <catch2/catch_test_macros.hpp>

#include "tests/compile/best_guesses.h"
#include "tests/support/sparse_descriptors.h"

namespace kiln::test {

TEST_CASE("top-k compiles without spills on every architecture", "[top_k]") {
  check_best_guesses(std::span(kTopKs).first(3), each_target());
}

TEST_CASE("the indexer compiles without spills on every architecture", "[indexer]") {
  check_best_guesses(std::span(kIndexers).first(3), each_target());
}

TEST_CASE("the sparse prefills compile without spills on every architecture", "[sparse_prefill]") {
  check_best_guesses(std::array{kSparsePrefills[0], kSweptPrefills[0]}, each_target());
}

}  // namespace kiln::test
