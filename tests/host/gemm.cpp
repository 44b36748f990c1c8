#include <kiln/gemm.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "deploy/model_plan.h"
#include "driver/context.h"
#include "ops/dense_gemm/cost.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

Json gemm_descriptor(const char* changes) {
  Json descriptor = {{"op", "gemm"}, {"inputs", 272}, {"outputs", 136}};
  descriptor.update(Json::parse(changes));
  return descriptor;
}

std::unique_ptr<Operation> make_gemm(const char* changes = "{}") {
  return make_operation(gemm_descriptor(changes));
}

struct GemmArguments : fake::Tensors {
  std::unique_ptr<Operation> operation;
  kiln_gemm_args args{};

  explicit GemmArguments(const char* changes) : operation(make_gemm(changes)) {
    args = {.x = bf16({5, 272}), .out = apart(bf16({5, 136})), .weight = bf16({136, 272})};
  }

  static DLTensor* apart(DLTensor* tensor) {
    tensor->byte_offset = 4096;
    return tensor;
  }

  [[nodiscard]] Limits validate() const { return operation->validate(&args, fake::kDevice); }
};

// Each as "inputs>outputs", and what else is not the default.
std::vector<std::string> projections_of(const char* config, ModelOptions options) {
  options.gemm = true;
  std::vector<std::string> found;
  for (const Json& each : plan_model(ModelConfig::parse(config), options).descriptors) {
    if (each["op"] != "gemm") continue;
    std::string text = each["inputs"].dump() + ">" + each["outputs"].dump();
    if (each["router_outputs"] != 0) text += "+" + each["router_outputs"].dump();
    if (each["activation"] != "none") text += " " + each["activation"].get<std::string>();
    if (each["weights"] == "fp8_block128") text += " fp8";
    if (each["out_dtype"] == "fp32") text += " fp32";
    if (each["bias"] == true) text += " bias";
    found.push_back(text);
  }
  return found;
}

}  // namespace

TEST_CASE("a gemm descriptor's defaults are spelt out", "[gemm]") {
  const Json canonical = make_gemm()->descriptor();
  CHECK(canonical == Json::parse(R"({"op": "gemm", "dtype": "bf16", "inputs": 272, "outputs": 136,
    "router_outputs": 0, "weights": "bf16", "x_dtype": "bf16", "out_dtype": "bf16",
    "activation": "none", "clamp": 0, "alpha": 0, "gate_up_layout": "gate_first", "bias": false,
    "residual": false, "split_k": 1, "batch_invariant": true})"));
  CHECK(make_operation(canonical)->descriptor() == canonical);
  CHECK(make_gemm(R"({"batch_invariant": false})")->descriptor() == canonical);
}

TEST_CASE("a gemm's pieces of K follow from its sizes alone", "[gemm]") {
  // A change here changes the bits of released operations.
  const auto [sizes, pieces, depth] = GENERATE(table<const char*, int, int>({
      {R"({"inputs": 14336, "outputs": 4096})", 1, 14336},
      {R"({"inputs": 7168, "outputs": 256})", 7, 1024},
      {R"({"inputs": 1024, "outputs": 64})", 1, 1024},
      {R"({"inputs": 2120, "split_k": 3})", 3, 768},
      {R"({"inputs": 264, "split_k": 8})", 2, 256},
  }));
  const dense_gemm::Descriptor parsed = dense_gemm::parse_descriptor(gemm_descriptor(sizes));
  CHECK(parsed.pieces() == pieces);
  CHECK(parsed.piece_depth() == depth);
}

TEST_CASE("a gemm descriptor's mistakes are named", "[gemm]") {
  CHECK_REFUSED(make_gemm(R"({"inputs": 100})"), invalid("inputs", "8"));
  CHECK_REFUSED(make_gemm(R"({"outputs": 50257})"), unsupported("outputs", "8"));
  CHECK_REFUSED(make_gemm(R"({"router_outputs": 60})"), unsupported("router_outputs", "8"));
  CHECK_REFUSED(make_gemm(R"({"inputs": 264, "weights": "fp8_block128"})"),
                invalid("inputs", "16"));
  CHECK_REFUSED(make_gemm(R"({"split_k": 0})"), invalid("split_k"));
  CHECK_REFUSED(make_gemm(R"({"weights": "mxfp4"})"), unsupported("weights", "fp8_block128"));
  CHECK_REFUSED(make_gemm(R"({"x_dtype": "fp8_e4m3"})"), unsupported("x_dtype", "fp8_block128"));
  CHECK_REFUSED(make_gemm(R"({"out_dtype": "fp16"})"), unsupported("out_dtype", "fp32"));
  CHECK_REFUSED(make_gemm(R"({"router_outputs": 8, "activation": "gelu"})"),
                invalid("activation", "router_outputs"));
  CHECK_REFUSED(make_gemm(R"({"router_outputs": 8, "residual": true})"),
                invalid("residual", "router_outputs"));
  CHECK_REFUSED(make_gemm(R"({"router_outputs": 8, "out_dtype": "fp32"})"),
                invalid("router_outputs", "out_dtype"));
}

TEST_CASE("a gemm's tensors are checked, without allocating", "[gemm]") {
  GemmArguments plain("{}");
  const std::size_t before = allocation_count();
  const Limits batch = plain.validate();
  CHECK(allocation_count() == before);
  CHECK(batch.max_tokens == 5);
  plain.args.residual = plain.args.out;
  CHECK_REFUSED(plain.validate(), invalid("residual", R"("residual": true)"));
  plain.args = {.x = plain.args.x, .out = plain.bf16({5, 136}), .weight = plain.args.weight};
  CHECK_REFUSED(plain.validate(), invalid("out is x"));
  plain.args.x = plain.bf16({1 << 30, 272});
  CHECK_REFUSED(plain.validate(), invalid("tokens", "split"));

  GemmArguments routed(R"({"router_outputs": 16})");
  CHECK_REFUSED(routed.validate(), invalid("weight", "outputs + router_outputs"));
  routed.args.weight = routed.bf16({152, 272});
  CHECK_REFUSED(routed.validate(), invalid("router_logits"));

  GemmArguments fp8(
      R"({"weights": "fp8_block128", "x_dtype": "fp8_e4m3", "activation": "swiglu"})");
  fp8.args.x = fp8.make(kFloat8E4m3, {5, 272});
  fp8.args.weight = fp8.make(kFloat8E4m3, {272, 272});
  CHECK_REFUSED(fp8.validate(), invalid("x_scales"));
  fp8.args.x_scales = fp8.make(kFloat32, {5, 3}, {1, 8});
  fp8.args.weight_scales = fp8.make(kFloat32, {3, 3});
  CHECK_REFUSED(fp8.validate(), invalid("weight_scales", "blocks of N"));
  fp8.args.weight_scales = fp8.make(kFloat32, {4, 3}, {4, 1});
  CHECK_REFUSED(fp8.validate(), invalid("weight_scales", "make it 3"));
  fp8.args.weight_scales = fp8.make(kFloat32, {4, 3});
  CHECK(fp8.validate().max_tokens == 5);
}

TEST_CASE("a GPU is offered one gemm backend, for every bucket and size", "[gemm]") {
  const auto operation = make_gemm(GENERATE(
      R"({"inputs": 8, "outputs": 8})", R"({"inputs": 65536, "outputs": 1048576, "split_k": 8})",
      R"({"inputs": 65536, "outputs": 8, "weights": "fp8_block128", "activation": "swiglu",
          "bias": true})"));
  for (const auto& [arch, backend] : {std::pair{"sm_90a", 1}, {"sm_86", 0}}) {
    const Target target = arch_target(arch);
    for (std::size_t bucket = 0; bucket < operation->buckets().size(); ++bucket) {
      const std::vector<Config> candidates = operation->candidates(bucket, target);
      REQUIRE(!candidates.empty());
      for (const Config& config : candidates) {
        CHECK(config["backend"] == backend);
        CHECK(operation->kernels(config, target).front().shared_bytes <=
              target.shared_bytes_per_block);
      }
    }
  }
}

TEST_CASE("a gemm's cut covers its rows, without allocating", "[gemm]") {
  const dense_gemm::Descriptor descriptor =
      dense_gemm::parse_descriptor(gemm_descriptor(R"({"inputs": 4096, "outputs": 4096})"));
  const int rows = GENERATE(1, 17, 1000, 1 << 21);
  for (const dense_gemm::Tiles& tiles : ranked_tiles(descriptor, 8192, arch_target("sm_90a"))) {
    const dense_gemm::RowCutter cutter(descriptor, tiles, 78);
    const std::size_t before = allocation_count();
    const dense_gemm::Cut cut = cutter.cut(rows);
    CHECK(allocation_count() == before);
    const int cluster_rows =
        cut.tile_rows * (tiles.multicast == dense_gemm::kSharedWeights ? 2 : 1);
    CHECK(cut.tile_rows % tiles.token_step == 0);
    CHECK(cut.tile_rows <= tiles.token_tile);
    CHECK(cut.token_tiles == ceil_div(rows, cluster_rows));
  }
}

TEST_CASE("a gemm's cut does not depend on the runs before it", "[gemm]") {
  const dense_gemm::Descriptor descriptor =
      dense_gemm::parse_descriptor(gemm_descriptor(R"({"inputs": 4096, "outputs": 4096})"));
  for (const dense_gemm::Tiles& tiles : ranked_tiles(descriptor, 512, arch_target("sm_90a"))) {
    const dense_gemm::RowCutter used(descriptor, tiles, 132);
    for (const int rows : {512, 512, 1, 300, 300, 1 << 21, 512}) {
      const dense_gemm::RowCutter fresh(descriptor, tiles, 132);
      CHECK(used.cut(rows).tile_rows == fresh.cut(rows).tile_rows);
    }
  }
}

TEST_CASE("pre-warm plans a model's projections only when asked", "[deploy][gemm]") {
  using Found = std::vector<std::string>;
  constexpr const char* kQwen2 = R"({"model_type": "qwen2", "hidden_size": 3584,
    "num_attention_heads": 28, "num_key_value_heads": 4, "intermediate_size": 18944,
    "vocab_size": 152000})";
  CHECK(projections_of(kQwen2, {.tensor_parallel = 2}) ==
        Found{"3584>2304 bias", "1792>3584", "3584>9472 swiglu", "9472>3584", "3584>76000"});
  for (const Json& each : plan_model(ModelConfig::parse(kQwen2), {}).descriptors) {
    CHECK(each["op"] != "gemm");
  }

  constexpr const char* kDeepSeek = R"({"model_type": "deepseek_v3", "hidden_size": 7168,
    "num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
    "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    "intermediate_size": 18432, "vocab_size": 129280,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";
  CHECK(projections_of(kDeepSeek, {.tensor_parallel = 8, .separate_shared_experts = true}) ==
        Found{"7168>2112 fp8", "1536>3072 fp8", "512>4096 fp8", "2048>7168 fp8", "7168>256 fp32",
              "7168>256 swiglu fp8", "256>7168 fp8", "7168>2304 swiglu fp8", "2304>7168 fp8",
              "7168>16160"});

  // Its experts are unserved for their activation, but the projections around them are not.
  constexpr const char* kLatent = R"({"hidden_size": 7168, "num_attention_heads": 56,
    "num_experts": 896, "num_experts_per_tok": 16, "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584, "hidden_act": "situ"})";
  CHECK(projections_of(kLatent, {}) ==
        Found{"7168>21504", "7168>7168", "7168>3584+896", "3584>7168"});
}

TEST_CASE("pre-warm names the projections that it cannot plan", "[deploy][gemm]") {
  const ModelPlan plan = plan_model(ModelConfig::parse(R"({"hidden_size": 4096,
    "num_attention_heads": 32, "attn_layer_period": 8, "mamba_d_state": 16, "mamba_d_conv": 4,
    "mamba_expand": 2, "intermediate_size": 14336, "hidden_act": "xielu",
    "quantization_config": {"quant_method": "awq", "bits": 4}})"),
                                    {.gemm = true});
  const std::string unserved = fmt::format("{}", plan.unserved);
  for (const char* phrase : {"quantization_config", "[[op]]", "dense MLPs"}) {
    CHECK_THAT(unserved, Catch::Matchers::ContainsSubstring(phrase));
  }
}

}  // namespace kiln::test
