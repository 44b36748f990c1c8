// A layer cut into ranks, shards, operations or batches gives what the whole does.
#include <kiln/moe.h>

#include <algorithm>
#include <deque>

#include "descriptor/tensor_check.h"
#include "reference/mirrored_tensor.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/moe_descriptors.h"

namespace kiln::test {
namespace {

using reference::Bits;
using reference::Byte;
using Sizes = std::vector<std::int64_t>;

Json changed(const char* descriptor, const Json& changes) {
  Json json = Json::parse(descriptor);
  json.update(changes);
  return json;
}

// The entries of `values`, in runs of `length` that start at each of `starts`.
template <typename T>
std::vector<T> gather(const std::vector<T>& values, const Sizes& starts, std::int64_t length) {
  std::vector<T> runs;
  for (const std::int64_t start : starts) {
    runs.insert(runs.end(), values.begin() + start, values.begin() + start + length);
  }
  return runs;
}

// Its tensors are compact and bf16 unless they say otherwise, and last as long as the test.
class PartsFixture : public GpuFixture {
 public:
  [[nodiscard]] LoadedOperation load_for(const Json& descriptor, int tokens) const {
    const Subject served = subject_for(descriptor, {{"tokens", tokens}});
    compile({served});
    return load(served, served.configs.front());
  }

  void run(const LoadedOperation& operation, const void* args) const {
    const DeviceBuffer workspace(
        operation.workspace_bytes(operation.operation().validate(args, kDevice)));
    workspace.fill(0xff, stream());
    operation.run(args, workspace.data(), workspace.bytes(), {stream()});
    reference::synchronize(stream());
  }

  template <typename T>
  const DLTensor* upload(const std::vector<T>& values, DLDataType dtype, const Sizes& shape) {
    const DeviceBuffer& buffer = buffers_.emplace_back(reference::to_device(values, stream()));
    return views_.emplace_back(buffer.data(), kDevice, dtype, shape).get();
  }

  const DLTensor* zeros(DLDataType dtype, std::int64_t rows, std::int64_t columns) {
    return upload(std::vector<Byte>(rows * columns * dtype.bits / 8), dtype, {rows, columns});
  }

  // `count` entries along `axis`, `step` apart.
  const DLTensor* slice(const DLTensor* whole, int axis, std::int64_t first, std::int64_t count,
                        std::int64_t step = 1) {
    Sizes shape(whole->shape, whole->shape + whole->ndim);
    Sizes strides(shape.size());
    for (int i = 0; i < whole->ndim; ++i) strides[i] = stride_of(*whole, i);
    const std::int64_t offset = first * strides[axis];
    shape[axis] = count;
    strides[axis] *= step;
    return views_.emplace_back(address_of(*whole), kDevice, whole->dtype, shape, strides, offset)
        .get();
  }

  void add_output(const LoadedOperation& part, const kiln_moe_args& args,
                  std::vector<float>& sums) const {
    run(part, &args);
    const std::vector<Bits> out = download<Bits>(*args.out);
    sums.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) sums[i] += reference::widen<true>(out[i]);
  }

  // Against the reference's answer for the whole layer.
  void check_sums(const Job& whole, const std::vector<float>& sums) const {
    std::vector<Bits> out(sums.size());
    std::ranges::transform(sums, out.begin(), [](float sum) {
      return reference::narrow<true>(static_cast<float>(reference::round_to(kBfloat16, sum)));
    });
    const auto address =
        reinterpret_cast<CUdeviceptr>(address_of(*whole.args<kiln_moe_args>().out));
    check(driver().cuMemcpyHtoDAsync(address, out.data(), out.size() * sizeof(Bits), stream()),
          "an upload");
    check_output(whole);
  }

 private:
  std::deque<DeviceBuffer> buffers_;
  std::deque<TensorView> views_;
};

}  // namespace

TEST_CASE_METHOD(PartsFixture, "expert-parallel ranks sum to the whole layer", "[moe][parts]") {
  constexpr int kExperts = 10;
  constexpr int kRanks = 3;
  for (const int tokens : {1, 100}) {
    CAPTURE(tokens);
    const Job whole = job(*make_operation(Json::parse(kMxfp4Moe)), {{"tokens", tokens}});
    std::vector<float> sums;
    for (int rank = 0; rank < kRanks; ++rank) {
      // Round robin, so the first rank holds one more.
      std::vector<int> map(kExperts, -1);
      int local = 0;
      for (int expert = rank; expert < kExperts; expert += kRanks) map[expert] = local++;
      kiln_moe_args args = whole.args<kiln_moe_args>();
      args.expert_map = upload(map, kInt32, {kExperts});
      for (kiln_expert_weights* weights : {&args.gate_up, &args.down}) {
        weights->values = slice(weights->values, 0, rank, local, kRanks);
        weights->bias = slice(weights->bias, 0, rank, local, kRanks);
      }
      add_output(load_for(changed(kMxfp4Moe, {{"local_experts", local}}), tokens), args, sums);
    }
    check_sums(whole, sums);
  }
}

TEST_CASE_METHOD(PartsFixture, "shards that cut FP8 blocks sum to the whole layer",
                 "[moe][parts]") {
  const char* layer = R"({"op": "moe", "experts": 4, "top_k": 2, "hidden": 256,
                          "intermediate": 1536, "weights": "fp8_block128"})";
  for (const int tokens : {1, 100}) {
    CAPTURE(tokens);
    const LoadedOperation shard =
        load_for(changed(layer, {{"intermediate", 192}, {"intermediate_block", 64}}), tokens);
    const Job whole = job(*make_operation(Json::parse(layer)), {{"tokens", tokens}});
    const auto& all = whole.args<kiln_moe_args>();
    const auto values = download<Byte>(*all.gate_up.values);
    const auto up_scales = download<float>(*all.gate_up.scales);
    const auto down_scales = download<float>(*all.down.scales);

    std::vector<float> sums;
    for (std::int64_t first = 0; first < 1536; first += 192) {
      // Each expert has two strips along `intermediate` in either projection: gate and up in the
      // first, and the two blocks of `hidden` in the second.
      Sizes rows;
      Sizes up_blocks;
      Sizes down_blocks;
      for (std::int64_t strip = 0; strip < 8; ++strip) {
        rows.push_back((strip * 1536 + first) * 256);
        for (std::int64_t channel = first; channel < first + 192; channel += 64) {
          down_blocks.push_back(strip * 12 + channel / 128);
          up_blocks.push_back(2 * down_blocks.back());
        }
      }
      kiln_moe_args args = all;
      args.gate_up = {upload(gather(values, rows, 192L * 256), kFloat8E4m3, {4, 384, 256}),
                      upload(gather(up_scales, up_blocks, 2), kFloat32, {4, 6, 2})};
      args.down = {slice(all.down.values, 2, first, 192),
                   upload(gather(down_scales, down_blocks, 1), kFloat32, {4, 2, 3})};
      add_output(shard, args, sums);
    }
    check_sums(whole, sums);
  }
}

TEST_CASE_METHOD(PartsFixture, "route and two grouped GEMMs make the layer", "[moe][parts]") {
  constexpr std::int64_t kTokens = 100;
  constexpr std::int64_t kRows = 2 * kTokens;
  constexpr std::int64_t kHidden = 512;
  const Job whole = job(*make_operation(Json::parse(kMoe)), {{"tokens", kTokens}});
  const auto& layer = whole.args<kiln_moe_args>();

  const kiln_route_args route{.router_logits = layer.router_logits,
                              .expert_ids = zeros(kInt32, kTokens, 2),
                              .expert_weights = zeros(kFloat32, kTokens, 2)};
  run(load_for({{"op", "route"}, {"experts", 8}, {"top_k", 2}}, kTokens), &route);
  const auto ids = download<int>(*route.expert_ids);
  const auto weights = download<float>(*route.expert_weights);

  Sizes slots;  // of each row
  Sizes token_starts;
  std::vector<int> row_starts = {0};
  for (int expert = 0; expert < 8; ++expert) {
    for (std::int64_t slot = 0; slot < kRows; ++slot) {
      if (ids[slot] != expert) continue;
      slots.push_back(slot);
      token_starts.push_back(slot / 2 * kHidden);
    }
    row_starts.push_back(static_cast<int>(slots.size()));
  }
  REQUIRE(row_starts.back() == kRows);

  const kiln_grouped_gemm_args up{
      .x = upload(gather(download<Bits>(*layer.x), token_starts, kHidden), kBfloat16,
                  {kRows, kHidden}),
      .out = zeros(kBfloat16, kRows, 256),
      .weights = layer.gate_up,
      .row_starts = upload(row_starts, kInt32, {9})};
  const kiln_grouped_gemm_args down{.x = up.out,
                                    .out = zeros(kBfloat16, kRows, kHidden),
                                    .weights = layer.down,
                                    .row_starts = up.row_starts};
  const char* gemm = R"({"op": "grouped_gemm", "experts": 8, "inputs": 256, "outputs": 512})";
  run(load_for(changed(gemm, {{"inputs", 512}, {"outputs", 256}, {"activation", "swiglu"}}), kRows),
      &up);
  run(load_for(Json::parse(gemm), kRows), &down);

  const auto rows = download<Bits>(*down.out);
  std::vector<float> sums(kTokens * kHidden);
  for (std::int64_t i = 0; i < kRows * kHidden; ++i) {
    sums[token_starts[i / kHidden] + i % kHidden] +=
        weights[slots[i / kHidden]] * reference::widen<true>(rows[i]);
  }
  check_sums(whole, sums);
}

TEST_CASE_METHOD(PartsFixture, "NaN padding leaves other tokens' bits alone", "[moe][parts]") {
  const std::vector<Subject> subjects = {subject(Json::parse(kMoe), Coverage::kServing),
                                         subject(Json::parse(kFp8BlockMoe), Coverage::kBothTiers),
                                         subject(Json::parse(kFp8TensorMoe), Coverage::kBothTiers)};
  compile(subjects);
  for (const Subject& each : subjects) {
    const auto with_padding = [&](int nan_tokens) {
      return job(*each.operation,
                 {{"tokens", 48}, {"options", {{"routing", "int32"}, {"nan_tokens", nan_tokens}}}});
    };
    const Job clean = with_padding(0);
    const Job padded = with_padding(19);
    for (const Config& config : each.configs) {
      INFO(each.operation->descriptor().dump() << config.dump());
      const LoadedOperation loaded = load(each, config);
      const auto live_bits = [&](const Job& batch) {
        run(loaded, batch.problem->args());
        return download<Bits>(*slice(batch.args<kiln_moe_args>().out, 0, 0, 29));
      };
      CHECK((live_bits(clean) == live_bits(padded)));
    }
  }
}

TEST_CASE_METHOD(PartsFixture, "batch_invariant MoE has the same bits in any batch and config",
                 "[moe][parts]") {
  std::vector<Subject> subjects;
  for (const char* weights : {"bf16", "fp8_block128", "mxfp4"}) {
    subjects.push_back(subject(changed(kMoe, {{"weights", weights}, {"batch_invariant", true}}),
                               Coverage::kEveryCandidate));
  }
  compile(subjects);
  for (const Subject& each : subjects) {
    INFO(each.operation->descriptor().dump());
    const Job whole = job(*each.operation, {{"tokens", 600}});
    const auto& all = whole.args<kiln_moe_args>();
    run(load(each, each.configs.front()), &all);
    check_output(whole);
    const auto expected = download<Bits>(*all.out);

    for (const Config& config : each.configs) {
      const LoadedOperation loaded = load(each, config);
      for (const auto& [first, count] : {std::pair(0, 600), {599, 1}, {7, 3}, {301, 70}}) {
        INFO(config.dump() << ", " << count << " tokens from " << first);
        kiln_moe_args args = all;
        for (const DLTensor** tensor : {&args.x, &args.out, &args.router_logits}) {
          *tensor = slice(*tensor, 0, first, count);
        }
        whole.poison(stream());
        run(loaded, &args);
        CHECK((download<Bits>(*args.out) == gather(expected, {first * 512L}, count * 512L)));
      }
    }
  }
}

}  // namespace kiln::test
