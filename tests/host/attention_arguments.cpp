#include <kiln/attention.h>

#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "ops/attention/arguments.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

using fake::kDevice;
using fake::Sizes;
using fake::Tensors;

struct AttentionArguments : Tensors {
  attention::Descriptor descriptor{
      .q_heads = 8, .kv_heads = 2, .head_dim = 64, .value_dim = 64, .page_size = 16};
  DLTensor* q = bf16({5, 8, 64});
  kiln_attention_args args{.q = q,
                           .k = bf16({9, 16, 2, 64}),
                           .v = bf16({9, 16, 2, 64}),
                           .out = bf16({5, 8, 64}),
                           .q_starts = make(kInt32, {4}),
                           .kv_lens = make(kInt32, {3}),
                           .block_table = make(kInt32, {3, 7})};

  void use_fp8_cache() {
    descriptor.kv_format = Format::kE4m3;
    args.k = args.v = make(kFloat8E4m3, {9, 16, 2, 64});
  }

  DLTensor* on_cpu(float& value, const Sizes& shape = {}) {
    DLTensor* tensor = make(kFloat32, shape);
    tensor->data = &value;
    tensor->device = {kDLCPU, 0};
    return tensor;
  }

  Limits validate() { return attention::validate_arguments(descriptor, args, kDevice); }

  template <typename T>
  Limits with(T kiln_attention_args::* field, std::type_identity_t<T> value) {
    kiln_attention_args changed = args;
    changed.*field = value;
    return attention::validate_arguments(descriptor, changed, kDevice);
  }
};

using Attention = kiln_attention_args;

}  // namespace

TEST_CASE_METHOD(AttentionArguments, "good attention arguments cost no allocation", "[arguments]") {
  const std::size_t before = allocation_count();
  const Limits batch = validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);
  CHECK(batch.max_tokens == 5);
  CHECK(batch.max_requests == 3);
}

TEST_CASE_METHOD(AttentionArguments, "the layouts of engines are accepted", "[arguments]") {
  CHECK_NOTHROW(with(&Attention::q, bf16({5, 8, 64}, {768, 64, 1})));
  CHECK_NOTHROW(with(&Attention::out, bf16({5, 8, 64}, {64, 320, 1})));
  CHECK_NOTHROW(with(&Attention::k, bf16({9, 16, 2, 64}, {4096, 128, 2048, 1})));
  CHECK_NOTHROW(with(&Attention::block_table, make(kInt64, {3, 7}, {11, 1})));
  CHECK_NOTHROW(with(&Attention::lse, make(kFloat32, {5, 8}, {1, 5})));

  args.q = bf16({1, 8, 64}, {-3, 64, 1});
  args.out = bf16({1, 8, 64}, {0, 64, 1});
  CHECK(validate().max_tokens == 1);
}

TEST_CASE_METHOD(AttentionArguments, "an empty tensor needs no data", "[arguments]") {
  const auto empty = [&](DLDataType dtype, const Sizes& shape) {
    DLTensor* tensor = make(dtype, shape);
    tensor->data = nullptr;
    return tensor;
  };
  args.q = args.out = empty(kBfloat16, {0, 8, 64});
  args.k = args.v = empty(kBfloat16, {0, 16, 2, 64});
  args.q_starts = make(kInt32, {1});
  args.kv_lens = empty(kInt32, {0});
  args.block_table = empty(kInt32, {0, 0});
  CHECK(validate().max_tokens == 0);
  CHECK(validate().max_requests == 0);
}

TEST_CASE_METHOD(AttentionArguments, "a malformed tensor is named", "[arguments]") {
  const DLTensor good = *q;
  const auto broken = [&](auto change) {
    *q = good;
    change();
    return validate();
  };
  CHECK_REFUSED(broken([&] { q->data = nullptr; }), invalid("q has NULL data"));
  CHECK_REFUSED(broken([&] { q->shape = nullptr; }), invalid("q has a NULL shape"));
  CHECK_REFUSED(broken([&] { q->ndim = -1; }), invalid("q has rank -1", "q_heads = 8"));
  CHECK_REFUSED(broken([&] { q->byte_offset = 8; }), invalid("q starts at", "16 bytes"));
  CHECK_REFUSED(broken([&] { q->device = {kDLCPU, kDevice}; }), invalid("q is on", "move it"));
  CHECK_REFUSED(broken([&] { q->device.device_id = 0; }), invalid("q is on CUDA device 0"));
  CHECK_REFUSED(broken([&] { q->dtype = kFloat16; }), invalid("dtype float16", "pass bfloat16"));
  CHECK_REFUSED(broken([&] { q->dtype.lanes = 2; }), invalid("bfloat16x2"));
}

TEST_CASE_METHOD(AttentionArguments, "a wrong shape is named", "[arguments]") {
  CHECK_REFUSED(with(&Attention::q, bf16({5, 4, 64})), invalid("[5, 4, 64]", "q_heads = 8"));
  CHECK_REFUSED(with(&Attention::q, bf16({-1, 8, 64})), invalid("q has shape", "tokens"));
  CHECK_REFUSED(with(&Attention::q, bf16({1L << 31, 8, 64})), invalid("tokens", "2147483647"));
  CHECK_REFUSED(with(&Attention::out, bf16({6, 8, 64})), invalid("out has", "tokens = 5"));
  CHECK_REFUSED(with(&Attention::k, bf16({9, 2, 16, 64})), invalid("k has", "page_size = 16"));
  CHECK_REFUSED(with(&Attention::v, bf16({8, 16, 2, 64})), invalid("v has", "pages = 9"));
  CHECK_REFUSED(with(&Attention::lse, make(kFloat32, {8, 5})), invalid("lse has shape"));
  CHECK_REFUSED(with(&Attention::q_starts, make(kInt32, {0})), invalid("q_starts"));
  CHECK_REFUSED(with(&Attention::kv_lens, make(kInt32, {4})), invalid("kv_lens", "requests = 3"));
  CHECK_REFUSED(with(&Attention::block_table, make(kInt32, {2, 7})), invalid("block_table"));
}

TEST_CASE_METHOD(AttentionArguments, "a wrong stride is named", "[arguments]") {
  const auto q_strided = [&](const Sizes& strides) {
    return with(&Attention::q, bf16({5, 8, 64}, strides));
  };
  CHECK_REFUSED(q_strided({1024, 128, 2}), invalid("stride 2 along head_dim", "contiguous"));
  CHECK_REFUSED(q_strided({516, 64, 1}), invalid("stride 516 along tokens", "16 bytes"));
  CHECK_REFUSED(q_strided({-512, 64, 1}), invalid("positive"));
  CHECK_REFUSED(q_strided({512, 0, 1}), invalid("stride 0 along q_heads"));
  CHECK_REFUSED(q_strided({1L << 39, 64, 1}), invalid("2^40"));
  CHECK_REFUSED(with(&Attention::kv_lens, make(kInt32, {3}, {2})), invalid("kv_lens has stride"));
  CHECK_REFUSED(with(&Attention::block_table, make(kInt32, {3, 7}, {1, 3})), invalid("max_pages"));
  CHECK_REFUSED(with(&Attention::out, bf16({5, 8, 64}, {256, 64, 1})), invalid("out overlaps"));
  CHECK_REFUSED(with(&Attention::lse, make(kFloat32, {5, 8}, {0, 1})), invalid("lse overlaps"));

  DLTensor* table = make(kInt64, {3, 7});
  table->byte_offset = 4;
  CHECK_REFUSED(with(&Attention::block_table, table), invalid("block_table", "8 bytes"));
}

TEST_CASE_METHOD(AttentionArguments, "missing and superfluous fields are named", "[arguments]") {
  for (const auto field : {&Attention::q, &Attention::k, &Attention::v, &Attention::out,
                           &Attention::q_starts, &Attention::kv_lens, &Attention::block_table}) {
    CHECK_REFUSED(with(field, nullptr), invalid("is NULL"));
  }
  for (const auto field :
       {&Attention::kv_starts, &Attention::q_scale, &Attention::k_scale, &Attention::v_scale,
        &Attention::sinks, &Attention::page_starts, &Attention::page_ids,
        &Attention::last_page_lens, &Attention::alibi_slopes, &Attention::tree_mask,
        &Attention::selected_blocks}) {
    CHECK_REFUSED(with(field, q), invalid("is set", "pass NULL"));
  }
  for (const float scale : {-1.0F, INFINITY, NAN}) {
    CHECK_REFUSED(with(&Attention::scale, scale), invalid("scale"));
  }
  CHECK_REFUSED(with(&Attention::max_q_len, -1), invalid("max_q_len"));
  CHECK_REFUSED(with(&Attention::q_starts, make(kInt64, {4})), invalid("q_starts", "int32"));
}

TEST_CASE_METHOD(AttentionArguments, "contiguous KV takes starts, not a table", "[arguments]") {
  descriptor.page_size = 0;
  args.k = args.v = bf16({100, 2, 64});
  args.kv_starts = make(kInt32, {4});
  CHECK_REFUSED(validate(), invalid("block_table is set", "page_size"));
  args.block_table = nullptr;
  CHECK(validate().max_requests == 3);
  CHECK_NOTHROW(with(&Attention::kv_lens, nullptr));
  CHECK_REFUSED(with(&Attention::page_ids, args.kv_lens), invalid("page_ids is set", "page_size"));
  CHECK_REFUSED(with(&Attention::kv_starts, nullptr), invalid("kv_starts is NULL"));
  CHECK_REFUSED(with(&Attention::kv_starts, make(kInt32, {3})), invalid("requests + 1 = 4"));
  CHECK_REFUSED(with(&Attention::v, bf16({99, 2, 64})), invalid("kv_tokens = 100"));
}

TEST_CASE_METHOD(AttentionArguments, "CSR page lists replace the block table", "[arguments]") {
  args.block_table = nullptr;
  args.page_starts = make(kInt32, {4});
  CHECK_REFUSED(validate(), invalid("page_ids is NULL"));
  args.page_ids = make(kInt32, {20});
  CHECK(validate().max_requests == 3);
  CHECK_REFUSED(with(&Attention::kv_lens, nullptr), invalid("kv_lens", "last_page_lens"));
  args.last_page_lens = make(kInt32, {3});
  CHECK_NOTHROW(with(&Attention::kv_lens, nullptr));
  CHECK_REFUSED(with(&Attention::page_starts, make(kInt32, {3})), invalid("requests + 1 = 4"));
  CHECK_REFUSED(with(&Attention::page_ids, make(kInt64, {20})), invalid("page_ids", "int32"));
  CHECK_REFUSED(with(&Attention::page_ids, make(kInt32, {20}, {2})), invalid("contiguous"));
  CHECK_REFUSED(with(&Attention::last_page_lens, make(kInt32, {4})), invalid("last_page_lens"));
}

TEST_CASE_METHOD(AttentionArguments, "v and out have the value's width", "[arguments]") {
  descriptor.value_dim = 32;
  CHECK_REFUSED(validate(), invalid("out has", "value_dim = 32"));
  args.out = bf16({5, 8, 32});
  CHECK_REFUSED(validate(), invalid("v has", "value_dim = 32"));
  CHECK_NOTHROW(with(&Attention::v, bf16({9, 16, 2, 32})));
}

TEST_CASE_METHOD(AttentionArguments, "FP8 tensors must say which FP8 they are", "[arguments]") {
  use_fp8_cache();
  CHECK_NOTHROW(validate());
  const Sizes shape = {9, 16, 2, 64};
  CHECK_REFUSED(with(&Attention::k, make({kDLUInt, 8, 1}, shape)),
                invalid("uint8", "view its bytes as float8_e4m3fn"));
  CHECK_REFUSED(with(&Attention::v, make(kFloat8E5m2, shape)), invalid("v has dtype float8_e5m2"));
  CHECK_REFUSED(with(&Attention::k, make(kFloat8E4m3, shape, {2304, 144, 72, 1})),
                invalid("16 bytes"));
  CHECK_REFUSED(with(&Attention::q_scale, make(kFloat32, {})), invalid("q_scale is set"));

  descriptor.q_format = Format::kE4m3;
  CHECK_REFUSED(validate(), invalid("q has dtype bfloat16"));
  args.q = make(kFloat8E4m3, {5, 8, 64});
  CHECK_NOTHROW(with(&Attention::q_scale, make(kFloat32, {2})));
}

TEST_CASE_METHOD(AttentionArguments, "a scale takes each form that engines use", "[arguments]") {
  use_fp8_cache();
  float value = 0.02F;
  for (const DLTensor* scale :
       {make(kFloat32, {}), make(kFloat32, {1}), make(kFloat32, {2}, {5}), make(kFloat32, {3, 2}),
        make(kFloat32, {3, 2}, {0, 0}), on_cpu(value), on_cpu(value, {1})}) {
    CHECK_NOTHROW(with(&Attention::k_scale, scale));
  }
  CHECK_REFUSED(with(&Attention::v_scale, make(kFloat32, {8})), invalid("v_scale", "kv_heads = 2"));
  CHECK_REFUSED(with(&Attention::v_scale, make(kFloat32, {2, 2})), invalid("requests = 3"));
  CHECK_REFUSED(with(&Attention::v_scale, make(kFloat32, {9, 16, 2})), invalid("rank 3"));
  CHECK_REFUSED(with(&Attention::v_scale, bf16({})), invalid("float32"));
  CHECK_REFUSED(with(&Attention::v_scale, on_cpu(value, {2})), invalid("move it"));
  for (float bad : {0.0F, -1.0F, INFINITY, NAN}) {
    CHECK_REFUSED(with(&Attention::k_scale, on_cpu(bad)), invalid("k_scale is", "positive"));
  }
}

TEST_CASE_METHOD(AttentionArguments, "token scales have the cache's shape", "[arguments]") {
  use_fp8_cache();
  descriptor.token_scales = true;
  args.k_scale = make(kFloat32, {9, 16, 2}, {32, 1, 16});
  CHECK_REFUSED(validate(), invalid("v_scale is NULL"));
  CHECK_NOTHROW(with(&Attention::v_scale, args.k_scale));
  CHECK_REFUSED(with(&Attention::v_scale, make(kFloat32, {})), invalid("v_scale has rank 0"));
  CHECK_REFUSED(with(&Attention::v_scale, make(kFloat32, {8, 16, 2})), invalid("pages = 9"));
}

TEST_CASE_METHOD(AttentionArguments, "each feature needs its tensor, at no allocation",
                 "[arguments]") {
  use_fp8_cache();
  float scale = 3;
  descriptor.sinks = descriptor.alibi = descriptor.tree_mask = true;
  descriptor.sparse_block = 4;
  args.k_scale = make(kFloat32, {3, 2}, {0, 1});
  args.v_scale = on_cpu(scale);
  args.sinks = args.alibi_slopes = make(kFloat32, {8});
  args.tree_mask = make(kInt32, {5, 2}, {3, 1});
  args.selected_blocks = make(kInt32, {5, 2, 16}, {16, 0, 1});
  const std::size_t before = allocation_count();
  validate();
  const std::size_t after = allocation_count();
  CHECK(after == before);

  for (const auto field : {&Attention::sinks, &Attention::alibi_slopes}) {
    CHECK_REFUSED(with(field, nullptr), invalid("is NULL", "q_heads = 8"));
    CHECK_REFUSED(with(field, bf16({8})), invalid("float32"));
    CHECK_REFUSED(with(field, make(kFloat32, {8}, {2})), invalid("contiguous"));
  }
  CHECK_REFUSED(with(&Attention::tree_mask, nullptr), invalid("tree_mask is NULL"));
  CHECK_REFUSED(with(&Attention::tree_mask, make(kInt32, {5, 0})), invalid("one word or more"));
  CHECK_REFUSED(with(&Attention::tree_mask, make(kInt32, {5, 2}, {1, 5})), invalid("contiguous"));
  CHECK_REFUSED(with(&Attention::selected_blocks, nullptr), invalid("selected_blocks is NULL"));
  CHECK_REFUSED(with(&Attention::selected_blocks, make(kInt32, {5, 8, 16})), invalid("kv_heads"));
}

}  // namespace kiln::test
