// Descriptors, configs and arguments of the operations around attention.
#include <kiln/attention.h>

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <deque>

#include "descriptor/tensor_check.h"
#include "driver/context.h"
#include "reference/mirrored_tensor.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using Sizes = std::vector<std::int64_t>;

std::unique_ptr<Operation> make_append(const char* changes = "{}") {
  Json descriptor = {{"op", "append"}, {"kv_heads", 2}, {"head_dim", 64}, {"page_size", 16}};
  descriptor.update(Json::parse(changes));
  return make_operation(descriptor);
}

// Validation never reads a GPU tensor's data, so they all share a few bytes.
class Tensors {
 public:
  const DLTensor* make(DLDataType dtype, const Sizes& shape, const Sizes& strides = {}) {
    return views_.emplace_back(data_, 0, dtype, shape, strides).get();
  }

 private:
  alignas(16) char data_[16] = {};
  std::deque<TensorView> views_;
};

template <typename Args>
struct Arguments : Tensors {
  std::unique_ptr<Operation> operation;
  Args args{};

  Limits validate() const { return operation->validate(&args, 0); }

  template <typename T>
  Limits with(T Args::* field, std::type_identity_t<T> value) const {
    Args changed = args;
    changed.*field = value;
    return operation->validate(&changed, 0);
  }

  void check_accepted_without_allocation() const {
    const std::size_t before = allocation_count();
    const Limits batch = validate();
    const std::size_t after = allocation_count();
    CHECK(after == before);
    CHECK(batch.max_tokens == 5);
    CHECK(operation->workspace_bytes(batch, arch_target("sm_90a")) == 0);
  }
};

using Append = kiln_append_args;
using Merge = kiln_merge_args;

struct AppendArguments : Arguments<Append> {
  AppendArguments() {
    operation = make_append(R"({"kv_dtype": "fp8_e4m3", "rope_dim": 32})");
    args = {.k = make(kBfloat16, {5, 2, 64}),
            .v = make(kBfloat16, {5, 2, 64}),
            .k_cache = make(kFloat8E4m3, {9, 16, 2, 64}),
            .v_cache = make(kFloat8E4m3, {9, 16, 2, 64}),
            .slots = make(kInt64, {5}),
            .positions = make(kInt32, {5}),
            .cos_sin = make(kFloat32, {100, 32}),
            .q = make(kBfloat16, {5, 14, 64})};
  }
};

struct MergeArguments : Arguments<Merge> {
  const DLTensor* out = make(kBfloat16, {5, 4, 64});
  const DLTensor* lse = make(kFloat32, {5, 4}, {1, 5});
  std::array<const DLTensor*, 2> outs{out, out};
  std::array<const DLTensor*, 2> lses{lse, lse};

  MergeArguments() {
    operation = make_operation({{"op", "merge"}, {"q_heads", 4}, {"value_dim", 64}});
    args = {.parts = 2, .part_outs = outs.data(), .part_lses = lses.data(), .out = out};
  }
};

}  // namespace

TEST_CASE("an append descriptor's defaults are spelled out, and read back", "[append]") {
  const Json canonical = make_append()->descriptor();
  CHECK(canonical == Json::parse(R"({"op": "append", "dtype": "bf16", "kv_heads": 2, "head_dim": 64,
    "value_dim": 64, "page_size": 16, "kv_dtype": "bf16", "kv_scales": "tensor", "rope_dim": 0,
    "rope_interleaved": false})"));
  CHECK(make_operation(canonical)->descriptor() == canonical);
}

TEST_CASE("append and merge descriptors are refused by the field's name", "[append][merge]") {
  CHECK_REFUSED(make_append(R"({"head_dim": 60})"), invalid("head_dim", "multiple of 8"));
  CHECK_REFUSED(make_append(R"({"rope_dim": 80})"), invalid("rope_dim", "to 64"));
  CHECK_REFUSED(make_append(R"({"rope_dim": 24})"), unsupported("rope_dim", "multiple of 16"));
  CHECK_REFUSED(make_append(R"({"rope_interleaved": true})"), invalid("rope_interleaved"));
  CHECK_REFUSED(make_append(R"({"kv_dtype": "fp16"})"), unsupported("kv_dtype"));
  CHECK_REFUSED(make_append(R"({"kv_scales": "token"})"), invalid("kv_scales", "kv_dtype"));
  CHECK_REFUSED(make_append(R"({"kv_scales": "group", "kv_dtype": "fp8_e5m2"})"),
                unsupported("kv_dtype", "fp8_e4m3"));
  CHECK_REFUSED(make_append(R"({"kv_scales": "group", "kv_dtype": "fp8_e4m3"})"),
                unsupported("kv_heads"));
  CHECK_REFUSED(make_append(R"({"kv_scales": "group", "kv_dtype": "fp8_e4m3", "kv_heads": 1})"),
                invalid("value_dim", "128"));
  CHECK_REFUSED(make_operation({{"op", "merge"}, {"q_heads", 4}}), invalid("value_dim", "missing"));
}

TEST_CASE("FP8 is rounded in software only where no instruction does it", "[append]") {
  const auto operation = make_append(R"({"kv_dtype": "fp8_e4m3"})");
  const Target ampere = arch_target("sm_86");
  const std::vector<Config> on_ada = operation->candidates(0, arch_target("sm_89"));
  CHECK(on_ada.front()["software_fp8"] == 0);
  CHECK(on_ada.back()["software_fp8"] == 1);
  for (const Config& config : operation->candidates(0, ampere)) CHECK(config["software_fp8"] == 1);
  CHECK_REFUSED(operation->kernels(on_ada.front(), ampere), invalid("software_fp8"));
}

TEST_CASE_METHOD(AppendArguments, "append's arguments are checked", "[append][arguments]") {
  check_accepted_without_allocation();
  CHECK_NOTHROW(with(&Append::q, nullptr));
  CHECK_NOTHROW(with(&Append::k_scale, make(kFloat32, {2})));
  CHECK_REFUSED(with(&Append::k_scale, make(kFloat32, {3})), invalid("k_scale", "kv_heads = 2"));
  CHECK_REFUSED(with(&Append::slots, make(kInt64, {4})), invalid("slots", "tokens = 5"));
  CHECK_REFUSED(with(&Append::k_cache, make(kBfloat16, {9, 16, 2, 64})),
                invalid("k_cache", "e4m3"));
  CHECK_REFUSED(with(&Append::v_cache, make(kFloat8E4m3, {8, 16, 2, 64})),
                invalid("v_cache", "pages = 9"));
  CHECK_REFUSED(with(&Append::positions, nullptr), invalid("positions is NULL"));
  CHECK_REFUSED(with(&Append::cos_sin, make(kFloat16, {100, 32})), invalid("cos_sin", "float16"));
  CHECK_REFUSED(with(&Append::cos_sin, make(kFloat32, {0, 32})), invalid("cos_sin has no rows"));
  CHECK_REFUSED(with(&Append::q, make(kBfloat16, {5, 14, 64}, {64, 64, 1})), invalid("q overlaps"));
  CHECK_REFUSED(with(&Append::q, make(kBfloat16, {5, 1 << 29, 64})), invalid("at most 3"));
}

TEST_CASE_METHOD(AppendArguments, "append takes only what its descriptor calls for",
                 "[append][arguments]") {
  operation = make_append(R"({"kv_dtype": "fp8_e4m3"})");
  CHECK_REFUSED(validate(), invalid("positions is set"));

  operation = make_append(R"({"kv_dtype": "fp8_e4m3", "rope_dim": 32, "kv_scales": "token"})");
  CHECK_REFUSED(validate(), invalid("k_scale is NULL"));
  args.k_scale = args.v_scale = make(kFloat32, {9, 16, 2});
  check_accepted_without_allocation();

  operation = make_append(R"({"rope_dim": 32, "page_size": 0})");
  args.k_cache = args.v_cache = make(kBfloat16, {144, 2, 64});
  CHECK_REFUSED(validate(), invalid("k_scale is set"));
}

TEST_CASE_METHOD(MergeArguments, "merge's arguments are checked", "[merge][arguments]") {
  check_accepted_without_allocation();
  CHECK_NOTHROW(with(&Merge::lse, lse));
  CHECK_REFUSED(with(&Merge::parts, 0), invalid("parts is 0"));
  CHECK_REFUSED(with(&Merge::parts, 17), invalid("parts is 17"));
  CHECK_REFUSED(with(&Merge::part_lses, nullptr), invalid("part_lses is NULL"));
  CHECK_REFUSED(with(&Merge::lse, make(kFloat32, {5, 4}, {0, 1})), invalid("lse overlaps"));
  lses[1] = nullptr;
  CHECK_REFUSED(validate(), invalid("part_lses[1] is NULL"));
  outs[1] = make(kBfloat16, {6, 4, 64});
  CHECK_REFUSED(validate(), invalid("part_outs[1]", "tokens = 5"));
}

TEST_CASE("a benchmark row's op names its family", "[append][merge]") {
  for (const Json& descriptor :
       {make_append()->descriptor(), Json{{"op", "merge"}, {"q_heads", 4}, {"value_dim", 64}}}) {
    for (Json row : edge_workloads(*make_operation(descriptor))) {
      row.update(descriptor);
      CHECK(workload_descriptor(row) == descriptor);
      CHECK(workload_limits(row).max_tokens == row["tokens"]);
    }
  }
}

TEST_CASE("the host reference rounds to nearest even, and saturates FP8", "[append][merge]") {
  using reference::round_to;
  CHECK(round_to(kFloat8E4m3, 1.0625) == 1);
  CHECK(round_to(kFloat8E4m3, -1.1875) == -1.25);
  CHECK(round_to(kFloat8E4m3, 0x1p-10) == 0);
  CHECK(round_to(kFloat8E4m3, 0x3p-10) == 0x1p-8);
  CHECK(round_to(kFloat8E4m3, 1e9) == 448);
  CHECK(round_to(kFloat8E5m2, 1.375) == 1.5);
  CHECK(round_to(kFloat8E5m2, -INFINITY) == -57344);
  CHECK(round_to(kBfloat16, 257) == 256);
  CHECK(round_to(kFloat16, 2051) == 2052);
  CHECK(round_to(kFloat16, 0x3p-25) == 0x1p-23);
}

}  // namespace kiln::test
