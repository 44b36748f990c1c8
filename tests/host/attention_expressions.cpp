// Expressions as descriptors and runs meet them.
#include <kiln/attention.h>

#include <catch2/catch_test_macros.hpp>

#include "driver/context.h"
#include "ops/attention/arguments.h"
#include "ops/attention/kernel_arguments.h"
#include "render/render.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

Json attention_with(const char* fields) {
  Json descriptor = {{"op", "attention"}, {"q_heads", 8}, {"head_dim", 64}, {"page_size", 16}};
  descriptor.update(Json::parse(fields));
  return descriptor;
}

Json moe_with(const char* activation) {
  return {{"op", "moe"},   {"experts", 8},        {"top_k", 2},
          {"hidden", 256}, {"intermediate", 128}, {"activation", activation}};
}

std::vector<std::string> sources_of(const Json& descriptor) {
  const auto operation = make_operation(descriptor);
  const Target target = arch_target("sm_90a");
  std::vector<std::string> sources;
  const Config config = operation->candidates(operation->buckets().size() - 1, target).at(0);
  for (const KernelSpec& spec : operation->kernels(config, target)) sources.push_back(render(spec));
  return sources;
}

struct InputArguments : fake::Tensors {
  attention::Descriptor descriptor = attention::parse_descriptor(attention_with(
      R"j({"mask": "kv_pos < limit", "score": "score + table[head, kv_pos]",
           "inputs": {"limit": "int32", "table": "bf16[:,:]"}})j"));
  std::vector<kiln_input> inputs = {{"table", bf16({8, 30}, {1, 8})}, {"limit", make(kInt32, {})}};
  kiln_attention_args args{.q = bf16({5, 8, 64}),
                           .k = bf16({9, 16, 8, 64}),
                           .v = bf16({9, 16, 8, 64}),
                           .out = bf16({5, 8, 64}),
                           .q_starts = make(kInt32, {4}),
                           .kv_lens = make(kInt32, {3}),
                           .block_table = make(kInt32, {3, 7})};

  Limits validate() {
    args.inputs = inputs.data();
    args.input_count = inputs.size();
    return attention::validate_arguments(descriptor, args, fake::kDevice);
  }

  Limits with_table(const DLTensor* table) {
    inputs[0].tensor = table;
    return validate();
  }
};

}  // namespace

TEST_CASE("only a descriptor that has expressions names them", "[variants]") {
  const Json plain = make_operation(attention_with("{}"))->descriptor();
  CHECK_FALSE(plain.contains("mask"));
  CHECK(make_operation(attention_with(R"({"mask": "", "inputs": {}})"))->descriptor() == plain);

  const Json canonical =
      make_operation(attention_with(R"({"mask": "kv_pos < n", "inputs": {"n": "int32"}})"))
          ->descriptor();
  CHECK(canonical.at("mask") == "kv_pos < n");
  CHECK(make_operation(canonical)->descriptor() == canonical);
}

TEST_CASE("spellings of one expression share their kernels", "[variants]") {
  const auto sources =
      sources_of(attention_with(R"({"mask": "kv_idx <= q_idx && q_idx - kv_idx < 512"})"));
  CHECK(sources ==
        sources_of(attention_with(
            R"({"mask": "gap = q_pos - kv_pos; 8 * head_dim > gap and q_pos >= kv_pos"})")));
  CHECK(sources !=
        sources_of(attention_with(R"({"mask": "kv_idx <= q_idx && q_idx - kv_idx < 511"})")));
  CHECK(sources_of(moe_with("up * tanh(gate)")) == sources_of(moe_with("tanh(gate)*up")));
  CHECK(sources_of(moe_with("up * tanh(gate)")) != sources_of(moe_with("gate * tanh(up)")));
}

TEST_CASE("a window as an expression gets the tiles of the field", "[variants]") {
  const Target target = arch_target("sm_90a");
  const auto field = make_operation(attention_with(R"({"window": 128})"));
  const auto expression = make_operation(attention_with(R"({"mask": "q_pos - kv_pos < 128"})"));
  const std::size_t last = field->buckets().size() - 1;
  CHECK(expression->candidates(last, target).at(0) == field->candidates(last, target).at(0));
}

TEST_CASE("a descriptor's bad expression is refused by name", "[variants]") {
  const auto create = [](const char* fields) { return make_operation(attention_with(fields)); };
  CHECK_REFUSED(create(R"({"mask": "kv_pos <= qpos"})"), invalid("\"mask\"", "column 11", "q_pos"));
  CHECK_REFUSED(create(R"({"score": 3})"), invalid("\"score\"", "give a string"));
  CHECK_REFUSED(create(R"({"inputs": {"n": "int32"}})"), invalid("\"inputs\"", "leave it out"));
  CHECK_REFUSED(create(R"({"score": "score", "soft_cap": 30})"), unsupported("soft_cap", "score"));
  CHECK_REFUSED(create(R"({"mask": "true", "tree_mask": true})"), unsupported("tree_mask", "mask"));
  CHECK_REFUSED(make_operation(moe_with("swigloo")), invalid("\"activation\"", "swiglu"));
  CHECK_REFUSED(make_operation(moe_with("up * silu(gaet)")), invalid("column 11", "gate"));
}

TEST_CASE_METHOD(InputArguments, "inputs reach their slots with no allocation", "[variants]") {
  int limit = 77;
  DLTensor* scalar = make(kInt32, {});
  scalar->data = &limit;
  scalar->device = {kDLCPU, 0};
  inputs[1].tensor = scalar;

  const std::size_t before = allocation_count();
  validate();
  const attention::Scoring scoring = attention::scoring_of(descriptor, args);
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(scoring.mask_inputs.slots[0].data == nullptr);
  CHECK(scoring.mask_inputs.slots[0].value == 77);
  CHECK(scoring.score_inputs.slots[0].last[1] == 29);
  CHECK(scoring.score_inputs.slots[0].strides[1] == 8);
}

TEST_CASE_METHOD(InputArguments, "a bad input is refused by name", "[variants]") {
  SECTION("for its tensor") {
    CHECK_REFUSED(with_table(nullptr), invalid("lacks \"table\""));
    CHECK_REFUSED(with_table(make(kFloat32, {8, 30})), invalid("table", "bfloat16"));
    CHECK_REFUSED(with_table(bf16({240})), invalid("table", "rank 1"));
    CHECK_REFUSED(with_table(bf16({8, 0})), invalid("table is empty"));
    CHECK_REFUSED(with_table(bf16({8, 30}, {-30, 1})), invalid("table", "-30"));
    CHECK_REFUSED(with_table(bf16({8, 1 << 29})), invalid("table", "2^31"));
  }
  SECTION("for its name") {
    inputs.push_back(inputs[0]);
    CHECK_REFUSED(validate(), invalid("\"table\" twice"));
    inputs.back().name = "tabel";
    CHECK_REFUSED(validate(), invalid("\"tabel\"", "\"limit\""));
    inputs.back().name = nullptr;
    CHECK_REFUSED(validate(), invalid("NULL name"));
  }
}

}  // namespace kiln::test
