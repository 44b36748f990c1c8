// MLA against the reference, and against itself bit for bit.
#include <kiln/attention.h>

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators.hpp>
#include <initializer_list>

#include "reference/host_tensor.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {
namespace {

using Descriptors = std::initializer_list<const char*>;

constexpr const char* kAllEnds = R"({"q_heads": 64, "latent_dim": 448, "top_k": 512,
    "extra_top_k": 128, "sinks": true, "q_norm": true, "rotate_q": true, "unrotate_out": true,
    "out_dtype": "fp8_e4m3"})";
constexpr const char* kInvariantEnds = R"({"q_heads": 24, "latent_dim": 448, "top_k": 4000,
    "top_k_lens": true, "extra_top_k": 128, "sinks": true, "q_norm": true, "rotate_q": true,
    "unrotate_out": true, "out_dtype": "fp8_e4m3", "batch_invariant": true})";
constexpr const char* kEndsWithFp8Cache = R"({"q_heads": 128, "latent_dim": 448, "top_k": 1024,
    "top_k_lens": true, "page_size": 2, "extra_top_k": 100, "extra_page_size": 64, "sinks": true,
    "kv_dtype": "fp8_e4m3", "kv_scales": "group", "q_norm": true, "rotate_q": true,
    "unrotate_out": true, "out_dtype": "fp8_e4m3"})";

// Rows `begin` to `end` of a tensor's first axis.
TensorView slice(const DLTensor* tensor, std::int64_t begin, std::int64_t end) {
  if (tensor == nullptr) return {};
  std::vector<std::int64_t> shape(tensor->shape, tensor->shape + tensor->ndim);
  std::vector<std::int64_t> strides(shape.size());
  for (int axis = 0; axis < tensor->ndim; ++axis) strides[axis] = stride_of(*tensor, axis);
  shape[0] = end - begin;
  return {address_of(*tensor), kDevice, tensor->dtype, shape, strides, begin * strides[0]};
}

struct MlaFixture : GpuFixture {
  [[nodiscard]] Subject mla(const char* fields, Coverage coverage) const {
    Json descriptor = Json::parse(fields);
    descriptor["op"] = "mla";
    return subject(descriptor, coverage);
  }

  // The serving configs, and the first candidate of each kernel, which may not be among them.
  [[nodiscard]] Subject both_kernels(const char* fields) const {
    Subject both = mla(fields, Coverage::kServing);
    for (const Config& config : both.operation->candidates(0, target())) {
      const auto same_kernel = [&](const Config& other) {
        return other.at("wgmma") == config.at("wgmma");
      };
      if (std::ranges::none_of(both.configs, same_kernel)) both.configs.push_back(config);
    }
    return both;
  }

  // `only` names the edge workloads to run; empty, it stands for all.
  void check_edges(const std::vector<Subject>& subjects,
                   const std::vector<std::string>& only = {}) const {
    compile(subjects);
    for (const Subject& each : subjects) {
      std::vector<Json> workloads = edge_workloads(*each.operation);
      if (!only.empty()) {
        std::erase_if(workloads, [&](const Json& workload) {
          return std::ranges::count(only, workload.at("name").get<std::string>()) == 0;
        });
        REQUIRE(workloads.size() == only.size());
      }
      check_configs(each, workloads);
    }
  }

  void check_both_kernels(Descriptors descriptors,
                          const std::vector<std::string>& only = {}) const {
    std::vector<Subject> subjects;
    for (const char* fields : descriptors) subjects.push_back(both_kernels(fields));
    check_edges(subjects, only);
  }

  // Runs one request's tokens `begin` to `end` as a batch of their own.
  void run_alone(const LoadedOperation& operation, const Job& job, int request, int begin, int end,
                 int kv_len) const {
    kiln_mla_args args = job.args<kiln_mla_args>();
    std::vector<TensorView> views;
    views.reserve(10);
    for (const DLTensor** tensor :
         {&args.q_latent, &args.q_rope, &args.out, &args.lse, &args.indices, &args.top_k_lens,
          &args.extra_indices, &args.positions, &args.out_scale}) {
      *tensor = views.emplace_back(slice(*tensor, begin, end)).get();
    }
    reference::UploadedTensor q_starts;
    reference::UploadedTensor kv_lens;
    if (args.indices == nullptr) {
      q_starts.assign(std::vector{0, end - begin}, stream());
      kv_lens.assign(std::vector{kv_len}, stream());
      args.q_starts = q_starts.get();
      args.kv_lens = kv_lens.get();
      args.block_table = views.emplace_back(slice(args.block_table, request, request + 1)).get();
    }
    operation.run(&args, job.workspace.data(), job.workspace.bytes(), {stream()});
    reference::synchronize(stream());
  }

  // Of the output, its scales and the LSE.
  [[nodiscard]] std::vector<std::uint32_t> bits(const Job& job) const {
    const auto& args = job.args<kiln_mla_args>();
    std::vector<std::uint32_t> all = download<std::uint32_t>(*args.lse);
    const auto append = [&](const auto& more) { all.insert(all.end(), more.begin(), more.end()); };
    if (args.out_scale == nullptr) {
      append(download<std::uint16_t>(*args.out));
    } else {
      append(download<std::uint8_t>(*args.out));
      append(download<std::uint8_t>(*args.out_scale));
    }
    return all;
  }
};

}  // namespace

TEST_CASE_METHOD(MlaFixture, "every MLA candidate is right", "[mla][edges]") {
  check_edges({mla(R"({"q_heads": 16})", Coverage::kEveryCandidate),
               mla(R"({"q_heads": 128, "page_size": 16})", Coverage::kEveryCandidate),
               mla(R"({"q_heads": 128, "top_k": 2048})", Coverage::kEveryCandidate)});
}

TEST_CASE_METHOD(MlaFixture, "MLA is right for any heads and page size", "[mla][edges]") {
  check_both_kernels({R"({"q_heads": 1, "page_size": 1})",
                      R"({"q_heads": 4, "page_size": 480, "dtype": "fp16"})",
                      R"({"q_heads": 8, "page_size": 24, "causal": false})",
                      R"({"q_heads": 20, "page_size": 7, "batch_invariant": true})",
                      R"({"q_heads": 64, "top_k": 100, "page_size": 16, "dtype": "fp16"})"});
}

TEST_CASE_METHOD(MlaFixture, "MLA is right with both forms of FP8 cache", "[mla][edges]") {
  check_both_kernels(
      {R"({"q_heads": 16, "kv_dtype": "fp8_e4m3"})",
       R"({"q_heads": 20, "top_k": 77, "kv_dtype": "fp8_e4m3", "dtype": "fp16"})",
       R"({"q_heads": 8, "kv_dtype": "fp8_e4m3", "kv_scales": "group", "dtype": "fp16"})",
       R"({"q_heads": 128, "top_k": 512, "page_size": 64, "kv_dtype": "fp8_e4m3",
           "kv_scales": "group"})"});
}

TEST_CASE_METHOD(MlaFixture, "every MLA candidate is right with all its ends", "[mla][ends]") {
  check_edges({mla(kAllEnds, Coverage::kEveryCandidate)});
}

TEST_CASE_METHOD(MlaFixture, "each of MLA's ends is right alone", "[mla][ends]") {
  check_both_kernels(
      {R"({"q_heads": 16, "latent_dim": 448, "top_k": 300})",
       R"({"q_heads": 20, "latent_dim": 448, "top_k": 200, "q_norm": true, "dtype": "fp16"})",
       R"({"q_heads": 8, "latent_dim": 448, "top_k": 70, "rotate_q": true, "page_size": 16})",
       R"({"q_heads": 72, "latent_dim": 448, "top_k": 130, "unrotate_out": true})",
       R"({"q_heads": 3, "out_dtype": "fp8_e4m3"})"});
}

TEST_CASE_METHOD(MlaFixture, "MLA's sinks, list lengths and extra keys serve a latent of 512",
                 "[mla][ends]") {
  check_both_kernels({R"({"q_heads": 20, "sinks": true, "dtype": "fp16"})",
                      R"({"q_heads": 16, "top_k": 300, "top_k_lens": true, "sinks": true})",
                      R"({"q_heads": 8, "top_k": 100, "page_size": 16, "extra_top_k": 40,
                          "extra_page_size": 0, "kv_dtype": "fp8_e4m3", "kv_scales": "group"})"});
}

TEST_CASE_METHOD(MlaFixture, "MLA's ends are right with both forms of FP8 cache", "[mla][ends]") {
  check_both_kernels(
      {kEndsWithFp8Cache,
       R"({"q_heads": 16, "latent_dim": 448, "top_k": 100, "kv_dtype": "fp8_e4m3", "dtype": "fp16",
           "kv_scales": "group", "rotate_q": true, "unrotate_out": true, "out_dtype": "fp8_e4m3"})",
       R"({"q_heads": 32, "latent_dim": 448, "top_k": 77, "extra_top_k": 128, "sinks": true,
           "kv_dtype": "fp8_e4m3", "q_norm": true, "out_dtype": "fp8_e4m3"})"});
}

TEST_CASE_METHOD(MlaFixture, "MLA follows lengths and indices that change between runs", "[mla]") {
  const Subject subject =
      both_kernels(GENERATE(R"({"q_heads": 16})", R"({"q_heads": 128, "top_k": 2048})", kAllEnds));
  compile({subject});
  const Job shared = job(*subject.operation, Json::parse(R"({"batch": [{"count": 20, "q": 2,
      "kv": 300}], "options": {"spare_kv": 20000, "lse": true}})"));
  std::uint64_t seed = 0;
  for (const Config& config : subject.configs) {
    INFO(config.dump());
    const LoadedOperation operation = load(subject, config);
    shared.problem->redraw(++seed, stream());
    shared.poison(stream());
    shared.enqueue(operation, {stream()});
    check_output(shared);
  }
}

TEST_CASE_METHOD(MlaFixture, "MLA reaches keys past byte 2^32", "[mla]") {
  skip_unless_free(12);
  const Subject subject = both_kernels(R"({"q_heads": 16})");
  compile({subject});
  check_configs(subject,
                {Json::parse(R"({"batch": [{"q": 2, "kv": 500}], "options": {"far": true}})")});
}

TEST_CASE_METHOD(MlaFixture, "an invariant MLA token has the same bits in any batch or chunk",
                 "[mla][invariance]") {
  const char* fields = GENERATE(
      R"({"q_heads": 16, "batch_invariant": true})", R"({"q_heads": 128, "batch_invariant": true})",
      R"({"q_heads": 64, "top_k": 5000, "batch_invariant": true})", kInvariantEnds);
  INFO(fields);
  const Subject subject = mla(fields, Coverage::kEveryCandidate);
  compile({subject});
  const std::vector<std::array<int, 2>> requests = {{1, 40000}, {90, 2100}, {1, 3},   {3, 4097},
                                                    {1, 9000},  {6, 4},     {40, 540}};
  // Growing logits make one row's new maximum rerun the softmax of the rows beside it.
  const char* logits = GENERATE("normal", "growing");
  INFO(logits);
  Json workload = {{"batch", Json::array()}, {"options", {{"lse", true}, {"logits", logits}}}};
  for (const auto& [q, kv] : requests) workload["batch"].push_back({{"q", q}, {"kv", kv}});
  const Job shared = job(*subject.operation, workload);
  const LoadedOperation best_guess = load(subject, subject.configs.front());
  shared.enqueue(best_guess, {stream()});
  check_output(shared);
  const std::vector<std::uint32_t> together = bits(shared);

  int chunk = 1;
  for (const Config& config : subject.configs) {
    INFO(config.dump() << " in chunks of " << chunk);
    const LoadedOperation operation = load(subject, config);
    shared.poison(stream());
    int request = 0;
    int first = 0;
    for (const auto& [q, kv] : requests) {
      for (int begin = 0; begin < q; begin += chunk) {
        const int end = std::min(q, begin + chunk);
        run_alone(operation, shared, request, first + begin, first + end,
                  std::max(0, kv - (q - end)));
      }
      ++request;
      first += q;
    }
    const bool same = bits(shared) == together;
    CHECK(same);
    chunk = chunk * 7 % 100;
  }
}

// Short enough for compute-sanitizer.
TEST_CASE_METHOD(MlaFixture, "each MLA kernel keeps to its tensors", "[mla][sanitizer]") {
  check_both_kernels(
      {R"({"q_heads": 20, "page_size": 16})",
       R"({"q_heads": 8, "top_k": 100, "kv_dtype": "fp8_e4m3", "kv_scales": "group"})",
       kEndsWithFp8Cache},
      {"one-decode", "no-keys", "graph-padding", "head-major"});
}

}  // namespace kiln::test
