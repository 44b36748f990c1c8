// Mamba's scans and the short convolution, against the reference and against themselves.
#include <kiln/mamba.h>
#include <kiln/short_conv.h>

#include <catch2/generators/catch_generators.hpp>

#include "reference/device.h"
#include "reference/state_workload.h"
#include "tests/gpu/cases.h"

namespace kiln::test {
namespace {

using reference::Bits;
using reference::state_workload;

constexpr const char* kMamba1 = R"({"op": "mamba", "version": 1, "channels": 256, "gate": true})";
constexpr const char* kMamba2 = R"({"op": "mamba", "version": 2, "heads": 8, "groups": 2})";
constexpr const char* kShortConv = R"({"op": "short_conv", "channels": 1544})";

// Each case is `base` with some fields changed.
void check_edges(const GpuFixture& gpu, const char* base, Coverage coverage,
                 std::initializer_list<const char*> changes) {
  std::vector<Json> descriptors;
  for (const char* text : changes) {
    descriptors.push_back(Json::parse(base));
    descriptors.back().update(Json::parse(text));
  }
  check_cases(gpu, descriptors, coverage, [&](const Subject& subject, std::size_t) {
    gpu.check_configs(subject, edge_workloads(*subject.operation));
  });
}

}  // namespace

TEST_CASE_METHOD(GpuFixture, "every Mamba-2 candidate passes the edges", "[mamba]") {
  check_edges(*this, kMamba2, Coverage::kEveryCandidate,
              {"{}", R"({"dtype": "fp16", "state_dtype": "fp16", "gate": true, "state_dim": 64})"});
}

TEST_CASE_METHOD(GpuFixture, "Mamba-2 is right in every shape", "[mamba]") {
  check_edges(*this, kMamba2, Coverage::kServing,
              {R"({"heads": 128, "groups": 8, "gate": true, "norm_groups": 8})",
               R"({"heads": 6, "groups": 3, "head_dim": 80, "state_dtype": "bf16"})",
               R"({"heads": 3, "groups": 1, "head_dim": 128, "state_dim": 256, "gate": true})",
               R"({"heads": 2, "head_dim": 256, "dtype": "fp16"})",
               R"({"heads": 21, "groups": 7, "head_dim": 96, "state_dim": 32, "norm_groups": 1})",
               R"({"heads": 1, "groups": 1, "head_dim": 16, "state_dim": 16})"});
}

TEST_CASE_METHOD(GpuFixture, "every Mamba-1 candidate passes the edges", "[mamba]") {
  check_edges(*this, kMamba1, Coverage::kEveryCandidate, {"{}"});
}

TEST_CASE_METHOD(GpuFixture, "Mamba-1 is right in every shape", "[mamba]") {
  check_edges(*this, kMamba1, Coverage::kServing,
              {R"({"channels": 5120, "state_dtype": "bf16"})",
               R"({"channels": 96, "state_dim": 8, "dtype": "fp16", "state_dtype": "fp16"})",
               R"({"channels": 32, "state_dim": 64, "gate": false})",
               R"({"channels": 160, "state_dim": 32, "dtype": "fp16"})"});
}

TEST_CASE_METHOD(GpuFixture, "every short_conv candidate passes the edges", "[short_conv]") {
  check_edges(*this, kShortConv, Coverage::kEveryCandidate,
              {"{}", R"({"taps": 3, "activation": "none", "dtype": "fp16", "channels": 8})",
               R"({"taps": 2, "channels": 256})", R"({"taps": 8})"});
}

TEST_CASE_METHOD(GpuFixture, "Mamba is right after 64k tokens", "[mamba]") {
  const Subject each = subject(Json::parse(GENERATE(kMamba1, kMamba2)), Coverage::kServing);
  compile({each});
  check_configs(each, {state_workload("weak", {65536, 100}, {{"decay", "weak"}}),
                       state_workload("strong", {65536}, {{"decay", "strong"}})});
}

TEST_CASE_METHOD(GpuFixture, "recurrent layers reach past 2^31 elements", "[mamba][large]") {
  skip_unless_free(36);
  const char* descriptor =
      GENERATE(R"({"op": "mamba", "version": 2, "heads": 256, "state_dim": 16})",
               R"({"op": "mamba", "version": 1, "channels": 16384, "state_dim": 8})",
               R"({"op": "short_conv", "channels": 16384})");
  Json workload = state_workload("far", {44000, 44000, 44000, 1});
  workload.update(Json::parse(descriptor));
  const Subject each = subject_for(Json::parse(descriptor), workload);
  compile({each});
  check_configs(each, {workload});
}

TEST_CASE_METHOD(GpuFixture, "recurrent layers give the same bits on every run", "[mamba]") {
  const char* descriptor = GENERATE(kMamba1, kMamba2, kShortConv);
  CAPTURE(descriptor);
  const LoadedOperation operation = serve(descriptor);
  const Job batch = job(operation.operation(), state_workload("mixed", {1, 3000, 2, 450, 1}));
  const DLTensor& out = descriptor == kShortConv ? *batch.args<kiln_short_conv_args>().out
                                                 : *batch.args<kiln_mamba_args>().out;
  const auto run = [&] {
    batch.poison(stream());
    batch.enqueue(operation, {stream()});
    return download<Bits>(out);
  };
  const std::vector<Bits> first = run();
  check_output(batch);
  int different = 0;
  for (int repeat = 0; repeat < 20; ++repeat) different += run() != first ? 1 : 0;
  CHECK(different == 0);
}

TEST_CASE_METHOD(GpuFixture, "a prompt in pieces and steps equals one run", "[mamba]") {
  const char* descriptor = GENERATE(kMamba1, kMamba2, kShortConv);
  CAPTURE(descriptor);
  const LoadedOperation operation = serve(descriptor);
  const Job whole = job(operation.operation(), state_workload("prompt", {700}));
  const auto run_pieces = [&](auto args) {
    int begin = 0;
    for (const int end : {2, 333, 334, 698, 699, 700}) {
      const DeviceBuffer starts = reference::to_device<int>({begin, end}, stream());
      DLTensor starts_view = *args.q_starts;
      starts_view.data = starts.data();
      auto piece = args;
      piece.q_starts = &starts_view;
      if constexpr (requires { piece.max_q_len; }) piece.max_q_len = end - begin;
      operation.run(&piece, whole.workspace.data(), whole.workspace.bytes(), {stream()});
      reference::synchronize(stream());
      begin = end;
    }
  };
  whole.poison(stream());
  if (descriptor == kShortConv) {
    run_pieces(whole.args<kiln_short_conv_args>());
  } else {
    run_pieces(whole.args<kiln_mamba_args>());
  }
  check_output(whole);
}

TEST_CASE_METHOD(GpuFixture, "a convolution's decode step may work in place", "[short_conv]") {
  const LoadedOperation operation = serve(kShortConv);
  const Job steps = job(operation.operation(), state_workload("steps", std::vector(9, 1)));
  auto args = steps.args<kiln_short_conv_args>();
  steps.poison(stream());
  const auto address = [](const DLTensor* tensor) {
    return reinterpret_cast<CUdeviceptr>(address_of(*tensor));
  };
  const std::size_t bytes = args.x->shape[0] * args.x->shape[1] * sizeof(Bits);
  check(driver().cuMemcpyDtoDAsync(address(args.out), address(args.x), bytes, stream()), "a copy");
  args.x = args.out;
  operation.run(&args, nullptr, 0, {stream()});
  check_output(steps);
}

}  // namespace kiln::test
