// Descriptors of the expert placement and the row gather, a published model's first.
#pragma once

#include <array>

namespace kiln::test {

constexpr std::array kPlacements = {
    R"({"op": "placement", "experts": 896, "ranks": 64, "top_k": 16})",
    R"({"op": "placement", "experts": 896, "ranks": 8, "top_k": 16})",
    R"({"op": "placement", "experts": 1024, "ranks": 2, "top_k": 10})",
    R"({"op": "placement", "experts": 256, "ranks": 256, "top_k": 8})",
    R"({"op": "placement", "experts": 231, "ranks": 77, "top_k": 3})",
    R"({"op": "placement", "experts": 5, "ranks": 1, "top_k": 1})",
};

constexpr std::array kRowGathers = {
    R"({"op": "row_gather", "heads": 16, "head_dim": 160, "ngram": 3})",
    R"({"op": "row_gather", "heads": 24, "head_dim": 256, "ngram": 4, "table_dtype": "fp8_e4m3"})",
    R"({"op": "row_gather", "head_dim": 2888})",
    R"({"op": "row_gather", "heads": 3, "head_dim": 1072, "dtype": "fp16",
        "table_dtype": "fp8_e4m3"})",
    R"({"op": "row_gather", "heads": 7, "head_dim": 24, "ngram": 8, "dtype": "fp16"})",
    R"({"op": "row_gather", "heads": 5, "head_dim": 8, "ngram": 2})",
};

}  // namespace kiln::test
