#include <kiln/residual.h>

#include <array>
#include <initializer_list>

#include "ops/resources.h"
#include "reference/token_workload.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {
namespace {

struct ResidualFixture : GpuFixture {
  void check_edges(std::initializer_list<const char*> descriptors) const {
    std::vector<Subject> subjects;
    for (const char* text : descriptors) {
      subjects.push_back(subject(Json::parse(text), Coverage::kEveryCandidate));
    }
    compile(subjects);
    for (const Subject& each : subjects) {
      std::vector<Json> workloads = edge_workloads(*each.operation);
      // Enough for the persistent kernels' rings to wrap.
      workloads.push_back(reference::token_workload("2501-tokens", 2501));
      check_configs(each, workloads);
    }
  }

  // The result must not depend on the run, nor on whether `out` is `y`.
  template <typename Args>
  void check_out_may_be_y(const char* descriptor) const {
    const LoadedOperation served = serve(descriptor);
    for (const int tokens : kOneInEachBucket) {
      CAPTURE(descriptor, tokens);
      const Job run = job(served.operation(), {{"tokens", tokens}});
      Args args = run.args<Args>();
      const Bits first = result(served, run, args, *args.out);
      args.out = args.y;
      CHECK((result(served, run, args, *args.out) == first));
    }
  }

  // Spreads the tokens of the input `moved`, so that the last lies past 2^32 bytes.
  template <typename Args>
  void check_far_tokens(const char* descriptor, const DLTensor* Args::* moved,
                        const DLTensor* Args::* out) const {
    const LoadedOperation served = serve(descriptor);
    for (const int tokens : kOneInEachBucket) {
      CAPTURE(descriptor, tokens);
      const Job run = job(served.operation(), {{"tokens", tokens}});
      Args args = run.args<Args>();
      const Bits compact = result(served, run, args, *(args.*out));

      run.poison(stream());
      DLTensor far = *(args.*moved);
      std::vector<std::int64_t> strides(far.strides, far.strides + far.ndim);
      const std::size_t token_bytes = kElementBytes * strides[0];
      strides[0] = round_up<std::int64_t>((std::int64_t{1} << 31) / (tokens - 1) + 1, 8);
      const std::size_t pitch = kElementBytes * strides[0];
      const DeviceBuffer memory((tokens - 1) * pitch + token_bytes);
      const auto source = reinterpret_cast<CUdeviceptr>(address_of(far));
      for (int token = 0; token < tokens; ++token) {
        check(driver().cuMemcpyDtoDAsync(memory.address() + token * pitch,
                                         source + token * token_bytes, token_bytes, stream()),
              "spreading the tokens");
      }
      far.data = memory.data();
      far.byte_offset = 0;
      far.strides = strides.data();
      args.*moved = &far;
      CHECK((result(served, run, args, *(args.*out)) == compact));
    }
  }

 private:
  using Bits = std::vector<std::uint16_t>;
  static constexpr std::array kOneInEachBucket = {3, 100, 700};

  template <typename Args>
  [[nodiscard]] Bits result(const LoadedOperation& served, const Job& run, const Args& args,
                            const DLTensor& out) const {
    run.poison(stream());
    served.run(&args, run.workspace.data(), run.workspace.bytes(), {stream()});
    return download<std::uint16_t>(out);
  }
};

constexpr const char* kSummary = R"({"op": "attn_res_summary", "hidden": 7168})";
constexpr const char* kAttnRes = R"({"op": "attn_res", "hidden": 7168})";
constexpr const char* kMhc = R"({"op": "mhc", "hidden": 4096})";
constexpr const char* kSinglePassMhc = R"({"op": "mhc", "hidden": 7168, "single_pass": true})";
constexpr const char* kHyperConnection =
    R"({"op": "hyper_connection", "hidden": 2560, "rank": 320})";

}  // namespace

TEST_CASE_METHOD(ResidualFixture, "every attn_res candidate is right",
                 "[residual][attn_res][edges]") {
  check_edges({kAttnRes, R"({"op": "attn_res", "hidden": 64})",
               R"({"op": "attn_res", "dtype": "fp16", "hidden": 1088, "norm_eps": 1e-5})"});
  check_out_may_be_y<kiln_attn_res_args>(kAttnRes);
}

TEST_CASE_METHOD(ResidualFixture, "every attn_res_summary candidate is right",
                 "[residual][attn_res_summary][edges]") {
  check_edges({kSummary,
               R"({"op": "attn_res_summary", "dtype": "fp16", "hidden": 1088, "max_blocks": 5})",
               R"({"op": "attn_res_summary", "dtype": "fp16", "hidden": 1088, "max_blocks": 11})",
               R"({"op": "attn_res_summary", "hidden": 64, "max_blocks": 1})",
               R"({"op": "attn_res_summary", "hidden": 16384, "max_blocks": 2})"});
}

TEST_CASE_METHOD(ResidualFixture, "every mhc candidate is right", "[residual][mhc][edges]") {
  check_edges(
      {kMhc, kSinglePassMhc,
       R"({"op": "mhc", "dtype": "fp16", "hidden": 1088, "sinkhorn_rounds": 2, "eps": 0.01})",
       R"({"op": "mhc", "hidden": 384, "fp8_scales": "exact"})",
       R"({"op": "mhc", "hidden": 384, "single_pass": true, "fp8_scales": "power_of_two"})",
       R"({"op": "mhc", "dtype": "fp16", "hidden": 64, "single_pass": true})"});
  check_out_may_be_y<kiln_mhc_args>(kMhc);
  check_out_may_be_y<kiln_mhc_args>(kSinglePassMhc);
}

TEST_CASE_METHOD(ResidualFixture, "mhc's second kernel normalises what the first gives up",
                 "[residual][mhc]") {
  const Json workload = reference::token_workload("2501-tokens", 2501);
  Subject impatient = subject_for(Json::parse(kSinglePassMhc), workload);
  const Config guess = impatient.configs.front();
  impatient.configs.clear();
  // Every block gives up at once, or those that are ahead do so on their way.
  for (const int patience : {0, 1}) {
    impatient.configs.push_back(guess);
    impatient.configs.back().update({{"patience", patience}, {"norm_steps", 2}, {"norm_lag", 1}});
  }
  compile({impatient});
  check_configs(impatient, {workload});
}

TEST_CASE_METHOD(ResidualFixture, "every hyper_connection candidate is right",
                 "[residual][hyper_connection][edges]") {
  check_edges({kHyperConnection,
               R"({"op": "hyper_connection", "dtype": "fp16", "hidden": 1088, "rank": 64,
                   "zero_centered_norm": false})",
               R"({"op": "hyper_connection", "hidden": 64, "rank": 192})"});
  check_out_may_be_y<kiln_hyper_connection_args>(kHyperConnection);
}

TEST_CASE_METHOD(ResidualFixture, "residuals reach past 2^31 elements", "[residual][large]") {
  skip_unless_free(6);
  using Merge = kiln_attn_res_args;
  using Summary = kiln_attn_res_summary_args;
  using Hyper = kiln_hyper_connection_args;
  check_far_tokens(kAttnRes, &Merge::blocks, &Merge::out);
  check_far_tokens(kSummary, &Summary::blocks, &Summary::summaries);
  check_far_tokens(kMhc, &kiln_mhc_args::streams, &kiln_mhc_args::out);
  check_far_tokens(kHyperConnection, &Hyper::streams, &Hyper::out);
}

}  // namespace kiln::test
