#include <kiln/gemm.h>

#include <algorithm>
#include <array>
#include <catch2/generators/catch_generators.hpp>
#include <deque>

#include "driver/context.h"
#include "reference/token_workload.h"
#include "tests/gpu/fixture.h"
#include "tests/gpu/row_range.h"

namespace kiln::test {
namespace {

using reference::token_workload;

// Between them, every epilogue and format, with sizes that no tile, stage or block divides.
constexpr std::array kFeatures = {
    R"({"inputs": 1096, "outputs": 1032, "bias": true, "residual": true})",
    R"({"inputs": 2120, "outputs": 328, "router_outputs": 72, "bias": true, "split_k": 3})",
    R"({"dtype": "fp16", "inputs": 2048, "outputs": 200, "activation": "swiglu", "bias": true,
        "gate_up_layout": "up_first", "out_dtype": "fp32", "residual": true, "split_k": 8})",
    R"({"inputs": 1168, "outputs": 648, "weights": "fp8_block128", "x_dtype": "fp8_e4m3",
        "activation": "geglu_tanh", "gate_up_layout": "up_first", "residual": true})",
    R"({"dtype": "fp16", "inputs": 1424, "outputs": 1160, "weights": "fp8_block128",
        "activation": "gelu", "bias": true, "split_k": 2})",
    R"({"inputs": 1024, "outputs": 520, "router_outputs": 64, "weights": "fp8_block128",
        "x_dtype": "fp8_e4m3", "split_k": 4})",
    R"j({"inputs": 8, "outputs": 264, "activation": "tanh(gate) * up",
         "gate_up_layout": "interleaved"})j",
};

// Each way to cut the work, whether or not the cost model would choose it for these sizes.
constexpr std::array kSchedules = {
    R"({"token_tile": 8, "token_step": 8, "weight_rows": 48, "warpgroups": 1, "depth": 256})",
    R"({"token_tile": 48, "token_step": 24, "weight_rows": 64, "warpgroups": 1,
        "spread_pieces": 1})",
    R"({"token_tile": 32, "token_step": 32, "weight_rows": 224, "spread_pieces": 1,
        "scale_steps": 4})",
    R"({"token_tile": 96, "token_step": 48, "weight_rows": 112, "multicast": 1})",
    R"({"token_tile": 40, "token_step": 40, "weight_rows": 256, "multicast": 2, "band_rows": 200})",
    R"({"token_tile": 64, "token_step": 64, "weight_rows": 192, "warpgroups": 3,
        "scale_steps": 8})",
    R"({"upright": 1, "token_tile": 128, "token_step": 64, "weight_rows": 80, "multicast": 1,
        "take_turns": 1})",
    R"({"upright": 1, "token_tile": 256, "token_step": 256, "weight_rows": 64, "multicast": 2,
        "scale_steps": 8})",
};

Json descriptor_of(const char* fields) {
  Json descriptor = Json::parse(fields);
  descriptor["op"] = "gemm";
  return descriptor;
}

struct GemmFixture : GpuFixture {
  // With those of kSchedules that are legal for it.
  [[nodiscard]] Subject scheduled(const char* fields) const {
    Subject made{make_operation(descriptor_of(fields))};
    for (const char* changes : kSchedules) {
      Config config = made.operation->candidates(0, target()).front();
      config.update({{"warpgroups", 2},
                     {"depth", 128},
                     {"stages", 0},
                     {"multicast", 0},
                     {"spread_pieces", 0}});
      config.update(Json::parse(changes));
      if (config["spread_pieces"] == 1 && made.operation->descriptor()["split_k"] == 1) continue;
      made.configs.push_back(config);
    }
    return made;
  }

  // With what a smaller GPU would run for its least and its largest batches.
  [[nodiscard]] static Subject portable(const char* fields) {
    Subject made{make_operation(descriptor_of(fields))};
    for (const std::size_t bucket : {std::size_t{0}, made.operation->buckets().size() - 1}) {
      made.configs.push_back(made.operation->candidates(bucket, arch_target("sm_86")).front());
    }
    return made;
  }

  // The bytes of all the outputs, after running the rows between each two `cuts` as a batch.
  [[nodiscard]] std::vector<std::uint16_t> run_in_pieces(const LoadedOperation& operation,
                                                         const Job& job,
                                                         const std::vector<int>& cuts) const {
    const auto& whole = job.args<kiln_gemm_args>();
    job.poison(stream());
    for (std::size_t i = 1; i < cuts.size(); ++i) {
      kiln_gemm_args args = whole;
      std::deque<RowRange> ranges;
      for (const DLTensor** tensor :
           {&args.x, &args.x_scales, &args.out, &args.residual, &args.router_logits}) {
        if (*tensor == nullptr) continue;
        *tensor = ranges.emplace_back(**tensor, cuts[i - 1], cuts[i] - cuts[i - 1]).get();
      }
      operation.run(&args, job.workspace.data(), job.workspace.bytes(), {stream()});
    }
    std::vector<std::uint16_t> bits = bits_of(*whole.out);
    if (whole.router_logits != nullptr) {
      std::ranges::copy(bits_of(*whole.router_logits), std::back_inserter(bits));
    }
    return bits;
  }

  [[nodiscard]] std::vector<std::uint16_t> bits_of(const DLTensor& tensor) const {
    std::array<std::int64_t, 2> shape = {tensor.shape[0], tensor.shape[1] * tensor.dtype.bits / 16};
    DLTensor halves = tensor;
    halves.shape = shape.data();
    halves.strides = nullptr;
    return download<std::uint16_t>(halves);
  }

  void check_invariance(const Subject& subject, int tokens) const {
    const Job shared = job(*subject.operation, {{"tokens", tokens}});
    std::vector<std::uint16_t> first;
    for (const Config& config : subject.configs) {
      INFO(subject.operation->descriptor().dump() << " with " << config.dump());
      const LoadedOperation loaded = load(subject, config);
      const std::vector<std::uint16_t> whole = run_in_pieces(loaded, shared, {0, tokens});
      if (first.empty()) {
        check_output(shared);
        first = whole;
      }
      CHECK((whole == first));
      CHECK((run_in_pieces(loaded, shared, {0, 1, 2, 5, 18, 83, 340, tokens}) == first));
    }
  }
};

}  // namespace

TEST_CASE_METHOD(GemmFixture, "every gemm schedule is right, and gives a row the same bits",
                 "[gemm][edges][invariance][sanitizer]") {
  std::vector<Subject> subjects;
  for (const char* fields : kFeatures) {
    subjects.push_back(scheduled(fields));
    subjects.push_back(portable(fields));
  }
  compile(subjects);
  for (const Subject& each : subjects) {
    check_configs(each, edge_workloads(*each.operation));
    // Enough for each block to take several tiles.
    check_invariance(each, 3001);
  }
}

TEST_CASE_METHOD(GemmFixture, "every gemm candidate gives a row the same bits",
                 "[gemm][candidates][invariance]") {
  const char* fields = GENERATE(
      R"({"inputs": 4096, "outputs": 4096, "residual": true})",
      R"({"inputs": 7168, "outputs": 256, "out_dtype": "fp32"})",
      R"({"inputs": 2048, "outputs": 2304, "weights": "fp8_block128", "activation": "swiglu"})");
  const Subject every = subject(descriptor_of(fields), Coverage::kEveryCandidate);
  compile({every});
  check_invariance(every, 777);
}

TEST_CASE_METHOD(GemmFixture, "gemm's out may be its residual", "[gemm][aliasing]") {
  for (const char* fields : {kFeatures[0], kFeatures[2]}) {
    for (const Subject& each : {scheduled(fields), portable(fields)}) {
      for (const Config& config : each.configs) {
        const Job run = job(*each.operation, {{"tokens", 700}});
        const LoadedOperation loaded = load(each, config);
        const std::vector<std::uint16_t> apart = run_in_pieces(loaded, run, {0, 700});
        kiln_gemm_args args = run.args<kiln_gemm_args>();
        args.out = args.residual;
        loaded.run(&args, run.workspace.data(), run.workspace.bytes(), {stream()});
        CHECK((bits_of(*args.out) == apart));
      }
    }
  }
}

TEST_CASE_METHOD(GemmFixture, "a gemm's rows of NaN reach no other", "[gemm][aliasing]") {
  for (const char* fields : {kFeatures[1], kFeatures[4]}) {
    for (const Subject& each : {scheduled(fields), portable(fields)}) {
      constexpr int kLiveRows = 13;
      const Job run = job(*each.operation, {{"tokens", 40}});
      const auto& args = run.args<kiln_gemm_args>();
      const LoadedOperation loaded = load(each, each.configs[1]);
      const std::vector<std::uint16_t> clean = run_in_pieces(loaded, run, {0, 40});
      const std::int64_t row_bytes = 2 * args.x->shape[1];
      check(driver().cuMemsetD8Async(
                reinterpret_cast<CUdeviceptr>(address_of(*args.x)) + kLiveRows * row_bytes, 0xff,
                (40 - kLiveRows) * row_bytes, stream()),
            "poisoning rows");
      const std::vector<std::uint16_t> padded = run_in_pieces(loaded, run, {0, 40});
      CHECK(std::equal(clean.begin(), clean.begin() + kLiveRows * args.out->shape[1],
                       padded.begin()));
      CHECK((clean != padded));
    }
  }
}

TEST_CASE_METHOD(GemmFixture, "gemm is right past 2^31 elements", "[gemm][large]") {
  skip_unless_free(20);
  const Json workload = token_workload("a-vocabulary", 8400);
  const char* fields = R"({"inputs": 64, "outputs": 262144})";
  Subject both = subject_for(descriptor_of(fields), workload);
  both.configs.push_back(portable(fields).configs.back());
  check_configs(both, {workload});
}

}  // namespace kiln::test
