// Descriptors that several MoE tests serve, so that they share their kernels.
#pragma once

namespace kiln::test {

// As DeepSeek-V3, with a shard's width.
constexpr const char* kFp8BlockMoe =
    R"({"op": "moe", "experts": 16, "top_k": 4, "hidden": 1408, "intermediate": 192,
        "weights": "fp8_block128", "scoring": "sigmoid", "groups": 4, "top_groups": 2,
        "routed_scale": 2.5, "shared_experts": 1})";
constexpr const char* kFp8TensorMoe =
    R"({"op": "moe", "dtype": "fp16", "experts": 6, "top_k": 2, "hidden": 208, "intermediate": 400,
        "weights": "fp8_tensor", "activation": "geglu", "gate_up_layout": "up_first",
        "bias": true})";
// As gpt-oss, with a clamp that bites.
constexpr const char* kMxfp4Moe =
    R"({"op": "moe", "experts": 10, "top_k": 4, "hidden": 2880, "intermediate": 160,
        "weights": "mxfp4", "activation": "clamped_swiglu", "clamp": 1,
        "gate_up_layout": "interleaved", "bias": true})";
constexpr const char* kInt4Moe =
    R"({"op": "moe", "dtype": "fp16", "experts": 12, "top_k": 3, "hidden": 192, "intermediate": 288,
        "weights": "int4", "group_size": 96, "local_experts": 5, "shared_experts": 2})";
// Narrow experts and wide rows, so that its larger buckets run the down projection in stripes.
constexpr const char* kStripedMoe =
    R"({"op": "moe", "experts": 20, "top_k": 8, "hidden": 4096, "intermediate": 128,
        "weights": "fp8_channel", "local_experts": 16, "shared_experts": 1, "bias": true})";

constexpr const char* kGroupedRoute =
    R"({"op": "route", "experts": 256, "top_k": 8, "scoring": "sigmoid", "groups": 8,
        "top_groups": 4, "routed_scale": 2.5})";
constexpr const char* kContiguousGemm =
    R"({"op": "grouped_gemm", "experts": 7, "inputs": 200, "outputs": 72, "activation": "swiglu",
        "bias": true})";
constexpr const char* kMaskedGemm =
    R"({"op": "grouped_gemm", "experts": 5, "inputs": 320, "outputs": 400, "masked": true,
        "weights": "fp8_block128"})";

}  // namespace kiln::test
