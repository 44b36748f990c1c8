#include <kiln/attention.h>

#include <algorithm>
#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <set>

#include "driver/context.h"
#include "ops/families.h"
#include "ops/mla/arguments.h"
#include "ops/mla/tiles.h"
#include "reference/mla_batch.h"
#include "reference/mla_uncast.cuh"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using Args = kiln_mla_args;

constexpr const char* kAllEnds = R"({"latent_dim": 448, "top_k": 8, "page_size": 2, "sinks": true,
    "top_k_lens": true, "extra_top_k": 4, "kv_dtype": "fp8_e4m3", "kv_scales": "group",
    "q_norm": true, "rotate_q": true, "unrotate_out": true, "out_dtype": "fp8_e4m3"})";

Json descriptor_with(const char* fields) {
  Json descriptor = {{"op", "mla"}, {"q_heads", 16}};
  descriptor.update(Json::parse(fields));
  return descriptor;
}

mla::Descriptor parse(const char* fields) { return mla::parse_descriptor(descriptor_with(fields)); }

struct MlaArguments : fake::Tensors {
  mla::Descriptor descriptor{.q_heads = 4, .page_size = 16};
  Args args{.q_latent = bf16({5, 4, 512}),
            .q_rope = bf16({5, 4, 64}),
            .kv_latent = bf16({9, 16, 512}, {9216, 576, 1}),
            .kv_rope = bf16({9, 16, 64}, {9216, 576, 1}),
            .out = bf16({5, 4, 512}),
            .q_starts = make(kInt32, {4}),
            .kv_lens = make(kInt32, {3}),
            .block_table = make(kInt64, {3, 7}),
            .scale = 0.07F};

  Limits validate() { return mla::validate_arguments(descriptor, args, fake::kDevice); }

  template <typename T>
  Limits with(T Args::* field, std::type_identity_t<T> value) {
    Args changed = args;
    changed.*field = value;
    return mla::validate_arguments(descriptor, changed, fake::kDevice);
  }
};

}  // namespace

TEST_CASE("MLA's defaults follow top_k, and survive a round trip", "[mla]") {
  CHECK(parse("{}").page_size == 64);
  CHECK(parse("{}").causal);
  const mla::Descriptor sparse =
      parse(R"({"top_k": 100, "kv_dtype": "fp8_e4m3", "kv_scales": "group"})");
  CHECK(sparse.page_size == 0);
  CHECK_FALSE(sparse.causal);
  CHECK(sparse.rope_format() == Format::kElement);
  const Json canonical = mla::canonical_json(sparse);
  CHECK(mla::canonical_json(mla::parse_descriptor(canonical)) == canonical);
}

TEST_CASE("a wrong MLA descriptor names its field and the remedy", "[mla]") {
  CHECK_REFUSED(parse(R"({"q_heads": 129})"), unsupported("q_heads", "128"));
  CHECK_REFUSED(parse(R"({"latent_dim": 256})"), unsupported("latent_dim", "512"));
  CHECK_REFUSED(parse(R"({"rope_dim": 0})"), unsupported("rope_dim", "64"));
  CHECK_REFUSED(parse(R"({"kv_dtype": "fp8_e5m2"})"), unsupported("kv_dtype", "fp8_e4m3"));
  CHECK_REFUSED(parse(R"({"kv_scales": "group"})"), invalid("kv_scales", "fp8_e4m3"));
  CHECK_REFUSED(parse(R"({"page_size": 0})"), invalid("page_size", "top_k"));
  CHECK_REFUSED(parse(R"({"top_k": 8, "causal": true})"), invalid("causal", "indices"));
  CHECK_REFUSED(parse(R"({"top_k": 65537})"), invalid("top_k", "65536"));
}

TEST_CASE("MLA's later fields are canonical only when set", "[mla]") {
  CHECK(mla::canonical_json(parse(R"({"sinks": false, "extra_top_k": 0, "out_dtype": "bf16"})")) ==
        Json::parse(R"({"op": "mla", "dtype": "bf16", "q_heads": 16, "latent_dim": 512,
            "rope_dim": 64, "page_size": 64, "causal": true, "top_k": 0, "kv_dtype": "bf16",
            "kv_scales": "tensor", "batch_invariant": false})"));
  const Json canonical = mla::canonical_json(parse(kAllEnds));
  Json stated = canonical;
  stated.update(Json::parse(kAllEnds));
  CHECK(stated == canonical);
  CHECK(canonical.at("extra_page_size") == 2);
  CHECK(mla::canonical_json(mla::parse_descriptor(canonical)) == canonical);
}

TEST_CASE("MLA's ends and lists name what they need", "[mla]") {
  CHECK_REFUSED(parse(R"({"latent_dim": 448})"), unsupported("latent_dim", "top_k"));
  CHECK_REFUSED(parse(R"({"top_k": 8, "q_norm": true})"), unsupported("q_norm", "448"));
  CHECK_REFUSED(parse(R"({"rotate_q": true})"), unsupported("rotate_q", "448"));
  CHECK_REFUSED(parse(R"({"unrotate_out": true})"), unsupported("unrotate_out", "448"));
  CHECK_REFUSED(parse(R"({"out_dtype": "fp8_e5m2"})"), unsupported("out_dtype", "fp8_e4m3"));
  CHECK_REFUSED(parse(R"({"top_k_lens": true})"), invalid("top_k_lens", "top_k"));
  CHECK_REFUSED(parse(R"({"extra_top_k": 8})"), unsupported("extra_top_k", "top_k"));
  CHECK_REFUSED(parse(R"({"extra_page_size": 8})"), invalid("extra_page_size", "extra_top_k"));
}

TEST_CASE_METHOD(MlaArguments, "MLA refuses the arguments of fields that are not set", "[mla]") {
  const DLTensor* any = make(kInt32, {5});
  CHECK_REFUSED(with(&Args::sinks, any), invalid("sinks is set"));
  CHECK_REFUSED(with(&Args::top_k_lens, any), invalid("top_k_lens is set"));
  CHECK_REFUSED(with(&Args::extra_rope, any), invalid("extra_rope is set", "extra_top_k"));
  CHECK_REFUSED(with(&Args::extra_indices, any), invalid("extra_indices is set"));
  CHECK_REFUSED(with(&Args::cos_sin, any), invalid("cos_sin is set", "rotate_q"));
  CHECK_REFUSED(with(&Args::out_scale, any), invalid("out_scale is set", "out_dtype"));
  CHECK_REFUSED(with(&Args::q_norm_eps, 1e-6F), invalid("q_norm_eps", "pass 0"));
}

TEST_CASE_METHOD(MlaArguments, "MLA with its ends takes views of DeepSeek-V4's pages", "[mla]") {
  constexpr DLDataType kUint8{kDLUInt, 8, 1};
  descriptor = parse(kAllEnds);
  args = {.q_latent = bf16({5, 16, 448}, {8192, 512, 1}),
          .q_rope = bf16({5, 16, 64}, {8192, 512, 1}),
          .kv_latent = make(kFloat8E4m3, {9, 2, 448}, {1728, 576, 1}),
          .kv_rope = bf16({9, 2, 64}, {864, 288, 1}),
          .kv_scale = make(kUint8, {9, 2, 8}, {1728, 8, 1}),
          .out = make(kFloat8E4m3, {5, 16, 512}),
          .indices = make(kInt32, {5, 8}),
          .scale = 0.04F,
          .sinks = make(kFloat32, {16}),
          .top_k_lens = make(kInt32, {5}),
          .extra_latent = make(kFloat8E4m3, {3, 2, 448}),
          .extra_rope = bf16({3, 2, 64}),
          .extra_scale = make({kDLFloat8_e8m0fnu, 8, 1}, {3, 2, 8}),
          .extra_indices = make(kInt32, {5, 4}),
          .positions = make(kInt64, {5}),
          .cos_sin = make(kFloat32, {100, 64}),
          .out_scale = make(kUint8, {5, 16, 16}),
          .q_norm_eps = 1e-6F};
  const std::size_t before = allocation_count();
  const Limits batch = validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);

  CHECK_REFUSED(with(&Args::q_latent, bf16({5, 16, 512})), invalid("latent_dim = 448"));
  CHECK_REFUSED(with(&Args::out, bf16({5, 16, 512})), invalid("out", "e4m3"));
  CHECK_REFUSED(with(&Args::kv_scale, make(kUint8, {9, 2, 8}, {1732, 8, 1})),
                invalid("kv_scale", "multiples of 8"));
  CHECK_REFUSED(with(&Args::sinks, nullptr), invalid("sinks is NULL"));
  CHECK_REFUSED(with(&Args::top_k_lens, make(kInt32, {4})), invalid("top_k_lens", "tokens = 5"));
  CHECK_REFUSED(with(&Args::extra_rope, bf16({3, 4, 64})), invalid("extra_page_size = 2"));
  CHECK_REFUSED(with(&Args::extra_scale, nullptr), invalid("extra_scale is NULL"));
  CHECK_REFUSED(with(&Args::extra_indices, make(kInt32, {5, 8})), invalid("extra_top_k = 4"));
  CHECK_REFUSED(with(&Args::positions, nullptr), invalid("positions is NULL"));
  CHECK_REFUSED(with(&Args::cos_sin, make(kFloat32, {0, 64})), invalid("cos_sin has no rows"));
  CHECK_REFUSED(with(&Args::out_scale, make(kUint8, {5, 16, 32})), invalid("groups = 16"));
  CHECK_REFUSED(with(&Args::q_norm_eps, 0), invalid("q_norm_eps is 0"));
}

TEST_CASE_METHOD(MlaArguments, "good MLA arguments cost no allocation", "[mla]") {
  const std::size_t before = allocation_count();
  const Limits batch = validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);
  CHECK(batch.max_requests == 3);
}

TEST_CASE_METHOD(MlaArguments, "wrong dense MLA arguments are named", "[mla]") {
  CHECK_REFUSED(with(&Args::scale, 0), invalid("scale is 0"));
  CHECK_REFUSED(with(&Args::q_rope, bf16({6, 4, 64})), invalid("q_rope", "tokens = 5"));
  CHECK_REFUSED(with(&Args::kv_rope, bf16({8, 16, 64})), invalid("kv_rope", "pages = 9"));
  CHECK_REFUSED(with(&Args::kv_lens, nullptr), invalid("kv_lens is NULL"));
  CHECK_REFUSED(with(&Args::kv_scale, make(kFloat32, {1})), invalid("kv_scale is set"));
  CHECK_REFUSED(with(&Args::indices, make(kInt32, {5, 8})), invalid("indices is set"));
  CHECK_REFUSED(with(&Args::q_latent, bf16({1 << 30, 4, 512})), invalid("at most"));
}

TEST_CASE_METHOD(MlaArguments, "sparse MLA takes views of 656-byte rows", "[mla]") {
  descriptor = {.kv_format = Format::kE4m3,
                .group_scales = true,
                .q_heads = 4,
                .page_size = 0,
                .causal = false,
                .top_k = 8};
  args.kv_latent = make(kFloat8E4m3, {90, 512}, {656, 1});
  args.kv_rope = bf16({90, 64}, {328, 1});
  args.kv_scale = make(kFloat32, {90, 4}, {164, 1});
  args.indices = make(kInt32, {5, 8});
  CHECK_REFUSED(validate(), invalid("q_starts is set"));
  args.q_starts = args.kv_lens = args.block_table = nullptr;
  CHECK(validate().max_tokens == 5);
  CHECK_REFUSED(with(&Args::kv_scale, nullptr), invalid("kv_scale is NULL"));
  CHECK_REFUSED(with(&Args::indices, make(kInt32, {5, 9})), invalid("top_k = 8"));
}

TEST_CASE("every MLA candidate is legal, whatever the count of SMs", "[mla]") {
  const auto operation = mla::make_operation(descriptor_with(GENERATE(
      "{}", R"({"q_heads": 128, "page_size": 1})", R"({"q_heads": 100, "batch_invariant": true})",
      R"({"top_k": 64, "kv_dtype": "fp8_e4m3"})", kAllEnds)));
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_90a"));
  Target smaller = target;
  smaller.sm_count = 7;
  for (std::size_t bucket = 0; bucket < operation->buckets().size(); ++bucket) {
    const Limits typical =
        reference::parse_mla_workload(operation->buckets()[bucket].workload).limits();
    CHECK(operation->bucket_for(typical) == bucket);
    const std::vector<Config> configs = operation->candidates(bucket, target);
    CHECK(configs == operation->candidates(bucket, smaller));
    for (const Config& config : configs) CHECK(operation->kernels(config, target).size() == 2);
  }
}

TEST_CASE("a few sparse tokens take MLA's small blocks, where those are quicker", "[mla]") {
  const auto uses_wgmma = [](const char* fields, int tokens) {
    const auto operation = mla::make_operation(descriptor_with(fields));
    const std::size_t bucket =
        operation->bucket_for({.max_tokens = tokens, .max_requests = tokens});
    return operation->candidates(bucket, arch_target("sm_90a")).front().at("wgmma") == 1;
  };
  CHECK_FALSE(uses_wgmma(R"({"q_heads": 128, "top_k": 2048})", 1));
  CHECK(uses_wgmma(R"({"q_heads": 128, "top_k": 2048})", 2));
  CHECK_FALSE(uses_wgmma(R"({"q_heads": 64, "top_k": 512})", 8));
  CHECK(uses_wgmma(R"({"q_heads": 128, "top_k": 65536})", 1));
  CHECK(uses_wgmma(R"({"q_heads": 128, "top_k": 2048, "kv_dtype": "fp8_e4m3"})", 1));
  CHECK(uses_wgmma(R"({"q_heads": 128, "top_k": 2048, "batch_invariant": true})", 1));
}

TEST_CASE("the portable MLA kernel loads by TMA only on Hopper, in boxes within a page", "[mla]") {
  const auto box_keys = [](const char* fields, const char* arch) {
    return mla::box_keys(parse(fields), {}, arch_target(arch));
  };
  CHECK(box_keys("{}", "sm_90a") == 32);
  CHECK(box_keys(R"({"page_size": 24})", "sm_90a") == 8);
  CHECK(box_keys(R"({"page_size": 7})", "sm_90a") == 0);
  CHECK(box_keys(R"({"kv_dtype": "fp8_e4m3"})", "sm_90a") == 0);
  CHECK(box_keys("{}", "sm_80") == 0);
}

TEST_CASE("batch invariance refuses MLA configs that would round differently", "[mla]") {
  const auto operation = mla::make_operation(descriptor_with(R"({"batch_invariant": true})"));
  const auto kernels_with = [&](const char* arch, const char* field, int value) {
    Config config = operation->candidates(0, arch_target(arch)).front();
    config[field] = value;
    return operation->kernels(config, arch_target(arch));
  };
  CHECK_REFUSED(kernels_with("sm_90a", "wgmma", 0), invalid("batch_invariant needs wgmma"));
  CHECK_REFUSED(kernels_with("sm_80", "portable_keys", 64), invalid("portable_keys of 32"));
  CHECK_REFUSED(kernels_with("sm_80", "wgmma", 1), invalid("sm_90a"));
}

TEST_CASE("sparse MLA workloads list just the keys that the reference attends", "[mla]") {
  const mla::Descriptor descriptor =
      parse(GENERATE(R"({"top_k": 50})", R"({"top_k": 50, "page_size": 16})"));
  for (const Json& row : reference::mla_edge_workloads(descriptor)) {
    INFO(row.at("name"));
    const reference::MlaWorkload workload = reference::parse_mla_workload(row);
    const reference::KvPool pool = reference::mla_pool(descriptor, workload);
    std::mt19937_64 random(1);
    const reference::MlaBatch batch =
        reference::place_mla_batch(descriptor, workload, pool, workload.requests, random);
    REQUIRE(std::ssize(batch.visible) == workload.limits().max_tokens);

    const std::set<int> filled(batch.key_slots.begin(), batch.key_slots.end());
    int wrong_tokens = 0;
    for (std::int64_t token = 0; token < std::ssize(batch.visible); ++token) {
      const auto first = batch.indices.entries.begin() + token * batch.indices.stride;
      std::multiset<int> listed(first, first + descriptor.top_k);
      std::erase_if(listed, [&](int slot) {
        return slot < 0 || slot >= pool.pages() * pool.slots_per_page();
      });
      const std::set<int> seen(batch.seen_slots.begin() + batch.visible[token].begin,
                               batch.seen_slots.begin() + batch.visible[token].end);
      const bool right = std::ranges::equal(listed, seen) &&
                         std::ranges::all_of(seen, [&](int slot) { return filled.contains(slot); });
      wrong_tokens += right ? 0 : 1;
    }
    CHECK(wrong_tokens == 0);
  }
}

TEST_CASE("the MLA reference gives a worked example's answer", "[mla]") {
  using namespace reference;
  // Two keys, whose scores are 0 and 2 x 3 + 1 x 4, under a scale of ln(3) / 10.
  constexpr Index kRow = kMlaValueDim + kMlaRopeDim;
  alignas(16) std::array<Bits, kRow> q{};
  alignas(16) std::array<Bits, 2 * kRow> cache{};
  q[0] = narrow<true>(2);
  q[kMlaValueDim] = narrow<true>(1);
  cache[1] = narrow<true>(8);
  cache[kRow] = narrow<true>(3);
  cache[kRow + kMlaValueDim] = narrow<true>(4);

  const std::array<int, 2> slots = {1, 0};
  const SlotRange visible{0, 2};
  std::array<float, 2> scores{};
  std::array<float, kMlaValueDim> out{};
  float lse = 0;
  const MlaParams params{.q = q.data(),
                         .q_latent = {.rows = 1},
                         .q_rope = {.rows = 1, .first = kMlaValueDim},
                         .cache = {.data = reinterpret_cast<Byte*>(cache.data()),
                                   .latent = {.page_stride = 2 * kRow},
                                   .rope = {.first = 2 * kMlaValueDim, .page_stride = 2 * kRow}},
                         .slots = slots.data(),
                         .visible = &visible,
                         .most_keys = 2,
                         .scores = scores.data(),
                         .scale = std::log(3.0F) / 10,
                         .out = out.data(),
                         .lse = &lse};
  for (Index key = 0; key < 2; ++key) score_mla<true, kElementFormat, false>(params, key);
  attend_mla<true, kElementFormat, false>(params, 0);
  CHECK(std::abs(out[0] - 0.75 * 3) < 1e-5);
  CHECK(std::abs(out[1] - 0.25 * 8) < 1e-5);
  CHECK(std::abs(lse - std::log(4.0)) < 1e-5);
}

TEST_CASE("an FP8 output passes only as the nearest value under the least scale", "[mla]") {
  using namespace reference;
  // One group, whose largest value of 400 / 8 needs a scale of 2^-3.
  std::array<float, kMlaOutGroupDim> expected{50, -1.03F};
  const auto uncast_as = [&](int exponent, float second) {
    alignas(2) std::array<Byte, kMlaOutGroupDim> codes{
        narrow_fp8(kE4m3Format, std::ldexp(expected[0], -exponent)),
        narrow_fp8(kE4m3Format, std::ldexp(second, -exponent))};
    const auto scale = static_cast<Bits>(127 + exponent);
    std::array<Bits, kMlaOutGroupDim> out{};
    uncast<false>({.values = reinterpret_cast<const Bits*>(codes.data()),
                   .scales = &scale,
                   .expected = expected.data(),
                   .out = out.data()},
                  0);
    return std::abs(widen<false>(out[0]) - expected[0]) +
           std::abs(widen<false>(out[1]) - expected[1]);
  };
  CHECK(uncast_as(-3, -1.03F) < 1e-3);
  CHECK(uncast_as(-3, -1.125F) > 0.03);
  CHECK(uncast_as(-3, 1.03F) > 1);
  CHECK(uncast_as(-4, -1.03F) > 20);
  CHECK(std::isnan(uncast_as(-2, -1.03F)));
}

}  // namespace kiln::test
