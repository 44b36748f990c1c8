// A small descriptor of each family that has a reference.
#pragma once

#include <array>

namespace kiln::test {

constexpr std::array kFamilyExamples = {
    R"({"op": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16})",
    R"({"op": "mla", "q_heads": 16})",
    R"({"op": "indexer", "q_heads": 1, "head_dim": 64})",
    R"({"op": "top_k", "top_k": 513})",
    R"({"op": "sparse_prefill", "q_heads": 3, "head_dim": 128, "sparse_block": 64, "top_k": 4})",
    R"({"op": "append", "kv_heads": 2, "head_dim": 64, "page_size": 16})",
    R"({"op": "merge", "q_heads": 4, "value_dim": 64})",
    R"({"op": "delta_rule", "heads": 2, "head_dim": 128})",
    R"({"op": "moe", "experts": 8, "top_k": 2, "hidden": 512, "intermediate": 256})",
    R"({"op": "placement", "experts": 231, "ranks": 77, "top_k": 3})",
    R"({"op": "row_gather", "heads": 5, "head_dim": 8, "ngram": 2})",
    R"({"op": "attn_res", "hidden": 128})",
    R"({"op": "attn_res_summary", "hidden": 128})",
    R"({"op": "mhc", "hidden": 128})",
    R"({"op": "hyper_connection", "hidden": 128, "rank": 64})",
    R"({"op": "route", "experts": 8, "top_k": 2})",
    R"({"op": "grouped_gemm", "experts": 8, "inputs": 256, "outputs": 512})",
    R"({"op": "gemm", "inputs": 272, "outputs": 136})",
    R"({"op": "mamba", "version": 2, "heads": 8, "groups": 2})",
    R"({"op": "short_conv", "channels": 1544})",
};

}  // namespace kiln::test
