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

constexpr std::array kIndexers = {
    R"({"op": "indexer", "q_heads": 64, "kv_dtype": "fp8_e4m3"})",
    R"({"op": "indexer", "q_heads": 4, "page_size": 16, "key_tokens": 4, "open_block": true})",
    R"({"op": "indexer", "q_heads": 4, "page_size": 16, "sparse_block": 128, "local_blocks": 1})",
    R"({"op": "indexer", "q_heads": 64})",
    R"({"op": "indexer", "dtype": "fp16", "q_heads": 20, "head_dim": 96, "page_size": 7,
        "key_tokens": 3})",
    R"({"op": "indexer", "q_heads": 5, "head_dim": 64, "page_size": 1, "kv_dtype": "fp8_e4m3"})",
    R"({"op": "indexer", "dtype": "fp16", "q_heads": 3, "head_dim": 32, "page_size": 480,
        "sparse_block": 32})",
    R"({"op": "indexer", "q_heads": 1, "sparse_block": 64, "local_blocks": 2})",
    R"({"op": "indexer", "q_heads": 1, "head_dim": 64})",
};

// In two phases.
constexpr std::array kSparsePrefills = {
    R"({"op": "sparse_prefill", "q_heads": 64, "kv_heads": 4, "head_dim": 128, "page_size": 16,
        "sparse_block": 128, "top_k": 16})",
    R"({"op": "sparse_prefill", "dtype": "fp16", "q_heads": 14, "kv_heads": 2, "head_dim": 64,
        "page_size": 7, "sparse_block": 128, "top_k": 11})",
    R"({"op": "sparse_prefill", "q_heads": 3, "head_dim": 128, "sparse_block": 64, "top_k": 4})",
};

constexpr std::array kSweptPrefills = {
    R"({"op": "sparse_prefill", "q_heads": 24, "kv_heads": 2, "head_dim": 256, "page_size": 64,
        "sparse_block": 4, "top_k": 513})",
    R"({"op": "sparse_prefill", "dtype": "fp16", "q_heads": 40, "kv_heads": 2, "head_dim": 64,
        "page_size": 7, "sparse_block": 3, "top_k": 50})",
    R"({"op": "sparse_prefill", "q_heads": 3, "head_dim": 128, "sparse_block": 128, "top_k": 65})",
};

}  // namespace kiln::test
