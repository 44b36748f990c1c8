// The three models' descriptors, and awkward ones.
#pragma once

#include <array>

namespace kiln::test {

constexpr std::array kTopKs = {
    R"({"op": "top_k", "top_k": 2048, "page_size": 64})",
    R"({"op": "top_k", "top_k": 513})",
    R"({"op": "top_k", "top_k": 16, "heads": 4})",
    R"({"op": "top_k", "top_k": 1, "heads": 20, "page_size": 7})",
    R"({"op": "top_k", "top_k": 4096})",
};

}  // namespace kiln::test
