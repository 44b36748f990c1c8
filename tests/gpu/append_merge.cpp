// The operations around attention: alone against the reference, and with it through the C API.
#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstring>
#include <kiln/kiln.hpp>
#include <numeric>
#include <span>

#include "descriptor/tensor_check.h"
#include "reference/mirrored_tensor.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {
namespace {

using reference::Index;
using reference::MirroredTensor;
using Row = std::vector<double>;

constexpr const char* kTokenScaledAppend =
    R"({"op": "append", "dtype": "fp16", "kv_heads": 3, "head_dim": 80, "value_dim": 72,
        "page_size": 5, "kv_dtype": "fp8_e5m2", "kv_scales": "token", "rope_dim": 48})";
constexpr const char* kLatentAppend =
    R"({"op": "append", "kv_heads": 1, "head_dim": 64, "value_dim": 512, "page_size": 16,
        "kv_dtype": "fp8_e4m3", "kv_scales": "group", "rope_dim": 64, "rope_interleaved": true})";
constexpr const char* kExponentAppend =
    R"({"op": "append", "kv_heads": 1, "head_dim": 64, "value_dim": 448, "page_size": 2,
        "kv_dtype": "fp8_e4m3", "kv_scales": "group", "rope_dim": 64, "rope_interleaved": true})";
constexpr const char* kRaggedMerge =
    R"({"op": "merge", "dtype": "fp16", "q_heads": 7, "value_dim": 72})";

struct CompanionFixture : GpuFixture {
  void check_edges(Coverage coverage, std::initializer_list<const char*> descriptors) const {
    std::vector<Subject> subjects;
    for (const char* text : descriptors) subjects.push_back(subject(Json::parse(text), coverage));
    compile(subjects);
    for (const Subject& each : subjects) check_configs(each, edge_workloads(*each.operation));
  }

  template <typename Value>
  MirroredTensor tensor(DLDataType dtype, const std::vector<Index>& shape, Value value_at) const {
    MirroredTensor made(dtype, shape);
    const Index count = std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies());
    for (Index i = 0; i < count; ++i) made.set(i, value_at(i));
    made.upload(stream());
    return made;
  }

  MirroredTensor poisoned(DLDataType dtype, const std::vector<Index>& shape) const {
    MirroredTensor made(dtype, shape);
    made.upload(stream());
    return made;
  }

  MirroredTensor random(const std::vector<Index>& shape) {
    return tensor(kBfloat16, shape,
                  [&](Index) { return reference::normal(reference::hash(++draws)); });
  }

  MirroredTensor integers(const std::vector<int>& values) const {
    return tensor(kInt32, {std::ssize(values)}, [&](Index i) { return values[i]; });
  }

  [[nodiscard]] Op create(const Json& descriptor) const { return {runtime, descriptor.dump()}; }

  Runtime runtime{{.cache_path = shared_cache_path().c_str()}};
  std::uint64_t draws = 0;
};

Row input_row(const MirroredTensor& tensor, Index token, Index head) {
  Row row(tensor.get()->shape[2]);
  for (Index i = 0; i < std::ssize(row); ++i)
    row[i] = tensor.input(tensor.offset({token, head, i}));
  return row;
}

struct Attended {
  Row out;
  double lse = 0;
};

Attended attend(const Row& query, const std::vector<Row>& keys, const std::vector<Row>& values) {
  Row out(values.front().size());
  double total = 0;
  for (std::size_t key = 0; key < keys.size(); ++key) {
    const double score = std::inner_product(query.begin(), query.end(), keys[key].begin(), 0.0);
    const double weight = std::exp(score / std::sqrt(query.size()));
    total += weight;
    for (std::size_t i = 0; i < out.size(); ++i) out[i] += weight * values[key][i];
  }
  for (double& value : out) value /= total;
  return {out, std::log(total)};
}

// By relative L2 error. `out` has been downloaded.
bool is_near(MirroredTensor& out, Index token, Index head, const Row& expected, double tolerance) {
  double squared_error = 0;
  double squared_norm = 0;
  for (Index i = 0; i < std::ssize(expected); ++i) {
    squared_error += std::pow(out.take(out.offset({token, head, i})) - expected[i], 2);
    squared_norm += std::pow(expected[i], 2);
  }
  return std::sqrt(squared_error / squared_norm) < tolerance;
}

double rope_angle(Index position, Index pair, Index pairs) {
  return static_cast<double>(position) * std::pow(1e4, -static_cast<double>(pair) / pairs);
}

Row rotated(Row row, Index position) {
  const Index pairs = std::ssize(row) / 2;
  for (Index i = 0; i < pairs; ++i) {
    const double angle = rope_angle(position, i, pairs);
    const double x = row[i];
    const double y = row[pairs + i];
    row[i] = x * std::cos(angle) - y * std::sin(angle);
    row[pairs + i] = y * std::cos(angle) + x * std::sin(angle);
  }
  return row;
}

// A scale of 0 stands for the row's own.
Row through_e4m3(Row row, double scale) {
  if (scale == 0) scale = std::max(std::ranges::max(row), -std::ranges::min(row)) / 448;
  for (double& value : row) value = scale * reference::round_to(kFloat8E4m3, value / scale);
  return row;
}

}  // namespace

TEST_CASE_METHOD(CompanionFixture, "every append candidate is right", "[append][edges]") {
  check_edges(Coverage::kEveryCandidate,
              {kTokenScaledAppend, kLatentAppend, kExponentAppend,
               R"({"op": "append", "kv_heads": 2, "head_dim": 128, "kv_dtype": "fp8_e4m3"})",
               R"({"op": "append", "kv_heads": 2, "head_dim": 64, "page_size": 1,
                   "kv_dtype": "fp8_e5m2", "rope_dim": 64})"});
}

TEST_CASE_METHOD(CompanionFixture, "append is right for any dims and rotation", "[append][edges]") {
  check_edges(
      Coverage::kServing,
      {R"({"op": "append", "kv_heads": 8, "head_dim": 128, "page_size": 16, "rope_dim": 128})",
       R"({"op": "append", "kv_heads": 5, "head_dim": 8, "value_dim": 1024})",
       R"({"op": "append", "kv_heads": 1, "head_dim": 512, "page_size": 480, "rope_dim": 512})",
       R"({"op": "append", "dtype": "fp16", "kv_heads": 2, "head_dim": 96, "rope_dim": 16,
                   "rope_interleaved": true, "kv_dtype": "fp8_e4m3", "kv_scales": "token"})"});
}

TEST_CASE_METHOD(CompanionFixture, "every merge candidate is right", "[merge][edges]") {
  check_edges(Coverage::kEveryCandidate,
              {kRaggedMerge, R"({"op": "merge", "q_heads": 8, "value_dim": 128})",
               R"({"op": "merge", "q_heads": 2, "value_dim": 512})",
               R"({"op": "merge", "q_heads": 1, "value_dim": 8})"});
}

TEST_CASE_METHOD(CompanionFixture, "append keeps to its tensors", "[append][sanitizer]") {
  check_edges(Coverage::kServing, {kTokenScaledAppend, kLatentAppend});
}

TEST_CASE_METHOD(CompanionFixture, "merge keeps to its tensors", "[merge][sanitizer]") {
  check_edges(Coverage::kServing, {kRaggedMerge});
}

TEST_CASE_METHOD(CompanionFixture, "append fills 656-byte latent rows, past 2^32 bytes too",
                 "[append]") {
  constexpr Index kPages = 3, kPageSize = 16, kRowBytes = 656, kPageBytes = Index{1} << 31;
  const LoadedOperation operation = serve(kLatentAppend);
  const Job apart = job(operation.operation(), {{"tokens", 32}, {"options", {{"group", 0}}}});
  apart.enqueue(operation, {stream()});
  check_output(apart);
  const auto& original = apart.args<kiln_append_args>();
  REQUIRE(original.k_cache->shape[0] == kPages);

  // The latent values, then their scales, then the rope values.
  const auto latent = download<std::byte>(*original.v_cache);
  const auto scales = download<float>(*original.v_scale);
  const auto rope = download<reference::Bits>(*original.k_cache);
  const DeviceBuffer cache((kPages - 1) * kPageBytes + kPageSize * kRowBytes);
  cache.fill(0xff, stream());
  const TensorView latent_view(cache.data(), kDevice, kFloat8E4m3, {kPages, kPageSize, 1, 512},
                               {kPageBytes, kRowBytes, 0, 1});
  const TensorView scale_view(cache.data(), kDevice, kFloat32, {kPages, kPageSize, 4},
                              {kPageBytes / 4, kRowBytes / 4, 1}, 512 / 4);
  const TensorView rope_view(cache.data(), kDevice, kBfloat16, {kPages, kPageSize, 1, 64},
                             {kPageBytes / 2, kRowBytes / 2, 0, 1}, 528 / 2);
  kiln_append_args packed = original;
  packed.k_cache = rope_view.get();
  packed.v_cache = latent_view.get();
  packed.v_scale = scale_view.get();
  operation.run(&packed, nullptr, 0, {stream()});

  for (Index slot = 0; slot < kPages * kPageSize; ++slot) {
    CAPTURE(slot);
    const TensorView row_view(cache.data(), kDevice, kFloat8E4m3, {kRowBytes}, {},
                              slot / kPageSize * kPageBytes + slot % kPageSize * kRowBytes);
    const auto row = download<std::byte>(*row_view.get());
    CHECK(std::memcmp(row.data(), &latent[slot * 512], 512) == 0);
    CHECK(std::ranges::equal(std::span(row).subspan(512, 16),
                             std::as_bytes(std::span(scales).subspan(slot * 4, 4))));
    CHECK(std::memcmp(&row[528], &rope[slot * 64], 128) == 0);
  }
}

TEST_CASE_METHOD(CompanionFixture, "attention reads what append rotated into an FP8 paged cache",
                 "[append][api]") {
  constexpr int kTokens = 40, kQHeads = 8, kKvHeads = 2, kDim = 128, kPages = 5, kPageSize = 16;
  const std::vector<int> pages = {3, 0, 4};
  const bool per_token = GENERATE(false, true);
  CAPTURE(per_token);
  const double key_scale = per_token ? 0 : 0.02F;
  const double value_scale = per_token ? 0 : 3;
  const auto scale_tensor = [&](double scale) {
    return per_token ? poisoned(kFloat32, {kPages, kPageSize, kKvHeads})
                     : tensor(kFloat32, {1}, [&](Index) { return scale; });
  };

  const MirroredTensor q = random({kTokens, kQHeads, kDim});
  const MirroredTensor k = random({kTokens, kKvHeads, kDim});
  const MirroredTensor v = random({kTokens, kKvHeads, kDim});
  const MirroredTensor k_cache = poisoned(kFloat8E4m3, {kPages, kPageSize, kKvHeads, kDim});
  const MirroredTensor v_cache = poisoned(kFloat8E4m3, {kPages, kPageSize, kKvHeads, kDim});
  const MirroredTensor k_scale = scale_tensor(key_scale);
  const MirroredTensor v_scale = scale_tensor(value_scale);
  const MirroredTensor slots = tensor(
      kInt64, {kTokens}, [&](Index i) { return pages[i / kPageSize] * kPageSize + i % kPageSize; });
  const MirroredTensor positions = tensor(kInt64, {kTokens}, std::identity());
  const MirroredTensor cos_sin = tensor(kFloat32, {kTokens, kDim}, [&](Index i) {
    const double angle = rope_angle(i / kDim, i % (kDim / 2), kDim / 2);
    return i % kDim < kDim / 2 ? std::cos(angle) : std::sin(angle);
  });
  const MirroredTensor table = tensor(kInt32, {1, 3}, [&](Index i) { return pages[i]; });
  const MirroredTensor q_starts = integers({0, kTokens});
  const MirroredTensor kv_lens = integers({kTokens});
  MirroredTensor out = poisoned(kBfloat16, {kTokens, kQHeads, kDim});

  const auto descriptor = [&](Json fields) {
    fields.update({{"kv_heads", kKvHeads},
                   {"head_dim", kDim},
                   {"page_size", kPageSize},
                   {"kv_dtype", "fp8_e4m3"},
                   {"kv_scales", per_token ? "token" : "tensor"}});
    return fields;
  };
  const Op append = create(descriptor({{"op", "append"}, {"rope_dim", kDim}}));
  const Op attention = create(descriptor({{"op", "attention"}, {"q_heads", kQHeads}}));
  CHECK(append.workspace_size(kTokens) == 0);
  const DeviceBuffer workspace(attention.workspace_size(kTokens, 1));
  append.run(kiln_append_args{.k = k.get(),
                              .v = v.get(),
                              .k_cache = k_cache.get(),
                              .v_cache = v_cache.get(),
                              .slots = slots.get(),
                              .positions = positions.get(),
                              .cos_sin = cos_sin.get(),
                              .q = q.get(),
                              .k_scale = k_scale.get(),
                              .v_scale = v_scale.get()},
             nullptr, 0, stream());
  attention.run(kiln_attention_args{.q = q.get(),
                                    .k = k_cache.get(),
                                    .v = v_cache.get(),
                                    .out = out.get(),
                                    .q_starts = q_starts.get(),
                                    .kv_lens = kv_lens.get(),
                                    .block_table = table.get(),
                                    .k_scale = k_scale.get(),
                                    .v_scale = v_scale.get()},
                workspace.data(), workspace.bytes(), stream());
  out.download(stream());

  int wrong_rows = 0;
  for (int head = 0; head < kQHeads; ++head) {
    const int kv_head = head / (kQHeads / kKvHeads);
    std::vector<Row> keys, values;
    for (int token = 0; token < kTokens; ++token) {
      keys.push_back(through_e4m3(rotated(input_row(k, token, kv_head), token), key_scale));
      values.push_back(through_e4m3(input_row(v, token, kv_head), value_scale));
      const Attended expected = attend(rotated(input_row(q, token, head), token), keys, values);
      // Room for a few ties, which floats and doubles may break differently.
      if (!is_near(out, token, head, expected.out, 4e-2)) ++wrong_rows;
    }
  }
  CHECK(wrong_rows == 0);
}

TEST_CASE_METHOD(CompanionFixture, "a shared prefix merged with each suffix equals one pass",
                 "[merge][api]") {
  // Two requests, whose suffixes follow the prefix in k and v.
  constexpr int kPrefix = 300, kFirst = 5, kTokens = 25, kHeads = 8, kDim = 64;
  const MirroredTensor q = random({kTokens, kHeads, kDim});
  const MirroredTensor k = random({kPrefix + kTokens, kHeads, kDim});
  const MirroredTensor v = random({kPrefix + kTokens, kHeads, kDim});
  MirroredTensor out = poisoned(kBfloat16, {kTokens, kHeads, kDim});
  MirroredTensor lse = poisoned(kFloat32, {kTokens, kHeads});
  const MirroredTensor prefix_out = poisoned(kBfloat16, {kTokens, kHeads, kDim});
  const MirroredTensor prefix_lse = poisoned(kFloat32, {kTokens, kHeads});
  const MirroredTensor one_request = integers({0, kTokens});
  const MirroredTensor two_requests = integers({0, kFirst, kTokens});
  const MirroredTensor prefix = integers({0, kPrefix});
  const MirroredTensor suffixes = integers({kPrefix, kPrefix + kFirst, kPrefix + kTokens});

  const Op unmasked = create(Json::parse(kContiguousAttention));
  const Op causal = create({{"op", "attention"}, {"q_heads", kHeads}, {"head_dim", kDim}});
  const Op merge = create({{"op", "merge"}, {"q_heads", kHeads}, {"value_dim", kDim}});
  CHECK(merge.workspace_size(kTokens) == 0);
  const DeviceBuffer workspace(
      std::max(unmasked.workspace_size(kTokens), causal.workspace_size(kTokens)));
  unmasked.run(kiln_attention_args{.q = q.get(),
                                   .k = k.get(),
                                   .v = v.get(),
                                   .out = prefix_out.get(),
                                   .lse = prefix_lse.get(),
                                   .q_starts = one_request.get(),
                                   .kv_starts = prefix.get()},
               workspace.data(), workspace.bytes(), stream());
  causal.run(kiln_attention_args{.q = q.get(),
                                 .k = k.get(),
                                 .v = v.get(),
                                 .out = out.get(),
                                 .lse = lse.get(),
                                 .q_starts = two_requests.get(),
                                 .kv_starts = suffixes.get()},
             workspace.data(), workspace.bytes(), stream());
  const std::array outs = {prefix_out.get(), out.get()};
  const std::array lses = {prefix_lse.get(), lse.get()};
  merge.run(kiln_merge_args{.parts = 2,
                            .part_outs = outs.data(),
                            .part_lses = lses.data(),
                            .out = out.get(),
                            .lse = lse.get()},
            nullptr, 0, stream());
  out.download(stream());
  lse.download(stream());

  int wrong_rows = 0;
  for (int head = 0; head < kHeads; ++head) {
    std::vector<Row> keys, values;
    for (int key = 0; key < kPrefix + kTokens; ++key) {
      const int token = key - kPrefix;
      if (token == kFirst) {
        keys.resize(kPrefix);
        values.resize(kPrefix);
      }
      keys.push_back(input_row(k, key, head));
      values.push_back(input_row(v, key, head));
      if (token < 0) continue;
      const Attended expected = attend(input_row(q, token, head), keys, values);
      const bool right = is_near(out, token, head, expected.out, 1.5e-2) &&
                         std::abs(lse.take(lse.offset({token, head})) - expected.lse) < 5e-3;
      if (!right) ++wrong_rows;
    }
  }
  CHECK(wrong_rows == 0);
}

}  // namespace kiln::test
