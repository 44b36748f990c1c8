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
#include "reference/mla_batch.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using Args = kiln_mla_args;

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
      R"({"top_k": 64, "kv_dtype": "fp8_e4m3"})")));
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

}  // namespace kiln::test
