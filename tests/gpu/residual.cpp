#include <kiln/residual.h>

#include <initializer_list>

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
    for (const int tokens : {3, 700}) {
      const Job run = job(served.operation(), {{"tokens", tokens}});
      Args args = run.args<Args>();
      std::vector<std::vector<std::uint16_t>> results;
      for (const DLTensor* out : {args.out, args.y}) {
        args.out = out;
        run.poison(stream());
        served.run(&args, run.workspace.data(), run.workspace.bytes(), {stream()});
        results.push_back(download<std::uint16_t>(*out));
      }
      CHECK((results[0] == results[1]));
    }
  }
};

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
  check_edges({R"({"op": "attn_res_summary", "hidden": 7168})",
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

TEST_CASE_METHOD(ResidualFixture, "every hyper_connection candidate is right",
                 "[residual][hyper_connection][edges]") {
  check_edges({kHyperConnection,
               R"({"op": "hyper_connection", "dtype": "fp16", "hidden": 1088, "rank": 64,
                   "zero_centered_norm": false})"});
  check_out_may_be_y<kiln_hyper_connection_args>(kHyperConnection);
}

}  // namespace kiln::test
