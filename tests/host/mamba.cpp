// Descriptors, arguments and schedules of mamba and short_conv.
#include <kiln/mamba.h>
#include <kiln/short_conv.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <limits>

#include "driver/context.h"
#include "ops/mamba/candidates.h"
#include "ops/mamba/schedule.h"
#include "reference/problem.h"
#include "tests/host/fake_tensors.h"
#include "tests/support/allocations.h"
#include "tests/support/refusal.h"

namespace kiln::test {
namespace {

constexpr const char* kMamba1 = R"({"op": "mamba", "version": 1, "channels": 64})";
constexpr const char* kMamba2 = R"({"op": "mamba", "version": 2, "heads": 4, "groups": 2})";
constexpr const char* kShortConv = R"({"op": "short_conv", "channels": 64})";

std::unique_ptr<Operation> make(const char* base, const char* changes = "{}") {
  Json descriptor = Json::parse(base);
  descriptor.update(Json::parse(changes));
  return make_operation(descriptor);
}

template <typename Args>
struct Arguments : fake::Tensors {
  std::unique_ptr<Operation> operation;
  Args args{};

  template <typename T>
  Limits with(T Args::* field, std::type_identity_t<T> value) const {
    Args changed = args;
    changed.*field = value;
    return operation->validate(&changed, fake::kDevice);
  }

  void check_accepted_without_allocation() const {
    const std::size_t before = allocation_count();
    const Limits batch = operation->validate(&args, fake::kDevice);
    const std::size_t after = allocation_count();
    CHECK(after == before);
    CHECK(batch.max_tokens == 5);
    CHECK(batch.max_requests == 2);
  }
};

using Conv = kiln_short_conv_args;
using Mamba = kiln_mamba_args;

struct ConvArguments : Arguments<Conv> {
  ConvArguments() {
    operation = test::make(kShortConv);
    DLTensor* out = bf16({5, 64});
    out->byte_offset = 1024;
    args = {.x = bf16({5, 64}, {200, 1}),
            .out = out,
            .conv_weight = bf16({64, 4}),
            .conv_state = bf16({3, 64, 3}),
            .q_starts = make(kInt32, {3})};
  }
};

struct MambaArguments : Arguments<Mamba> {
  MambaArguments() {
    operation = test::make(kMamba2);
    args = {.x = bf16({5, 256}),
            .out = bf16({5, 256}),
            .dt = bf16({5, 4}, {1029, 1}),
            .b = bf16({5, 256}),
            .c = bf16({5, 256}),
            .a = make(kFloat32, {4}),
            .state = make(kFloat32, {3, 4, 64, 128}),
            .q_starts = make(kInt32, {3})};
  }
};

mamba::Schedule schedule(int heads, const Limits& batch, int max_q_len = 0) {
  const auto descriptor = mamba::parse_descriptor({{"version", 2}, {"heads", heads}});
  const Target target = arch_target("sm_90a");
  const mamba::Tiles tiles = mamba::candidates(descriptor, mamba::bucket_for(batch), target)[0];
  return mamba::schedule_for(descriptor, tiles, batch, max_q_len, 132);
}

}  // namespace

TEST_CASE("Mamba's canonical descriptors hold their version's defaults", "[mamba]") {
  CHECK(make(kMamba1)->descriptor() == Json::parse(R"({"op": "mamba", "version": 1,
    "dtype": "bf16", "channels": 64, "state_dim": 16, "state_dtype": "fp32", "gate": false})"));
  CHECK(make(kMamba2)->descriptor() == Json::parse(R"({"op": "mamba", "version": 2,
    "dtype": "bf16", "heads": 4, "head_dim": 64, "groups": 2, "state_dim": 128,
    "state_dtype": "fp32", "gate": false, "norm_groups": 0})"));
  CHECK(make(kShortConv)->descriptor() == Json::parse(R"({"op": "short_conv", "dtype": "bf16",
    "channels": 64, "taps": 4, "activation": "silu"})"));
  const Json canonical = make(GENERATE(kMamba1, kMamba2, kShortConv))->descriptor();
  CHECK(make_operation(canonical)->descriptor() == canonical);
}

TEST_CASE("sizes without a Mamba kernel are refused by name", "[mamba]") {
  CHECK_REFUSED(make(R"({"op": "mamba", "heads": 4})"), invalid("version"));
  CHECK_REFUSED(make(kMamba2, R"({"version": 3})"), unsupported("version", "1 or 2"));
  CHECK_REFUSED(make(kMamba2, R"({"channels": 256})"), invalid("channels", "head_dim"));
  CHECK_REFUSED(make(kMamba2, R"({"groups": 3})"), invalid("groups", "4 heads"));
  CHECK_REFUSED(make(kMamba2, R"({"norm_groups": 8})"), invalid("norm_groups"));
  CHECK_REFUSED(make(kMamba2, R"({"head_dim": 40})"), unsupported("head_dim", "16"));
  CHECK_REFUSED(make(kMamba2, R"({"state_dim": 96})"), unsupported("state_dim", "power of two"));
  CHECK_REFUSED(make(kMamba2, R"({"state_dtype": "fp16"})"), unsupported("state_dtype", "bf16"));
  CHECK_REFUSED(make(kMamba2, R"({"heads": 1048576})"), unsupported("heads"));
  CHECK_REFUSED(make(kMamba1, R"({"heads": 2})"), invalid("heads", "version 1"));
  CHECK_REFUSED(make(kMamba1, R"({"channels": 48})"), unsupported("channels", "32"));
  CHECK_REFUSED(make(kMamba1, R"({"state_dim": 128})"), unsupported("state_dim", "8 to 64"));
  CHECK_REFUSED(make(kShortConv, R"({"channels": 12})"), unsupported("channels", "8"));
  CHECK_REFUSED(make(kShortConv, R"({"taps": 9})"), unsupported("taps", "2 to 8"));
  CHECK_REFUSED(make(kShortConv, R"({"activation": "gelu"})"), invalid("activation", "silu"));
}

TEST_CASE("every Mamba shape has legal candidates on every architecture", "[mamba]") {
  const Target target = arch_target(GENERATE("sm_80", "sm_86", "sm_90a", "sm_120"));
  std::vector<Json> shapes;
  for (int state_dim = 8; state_dim <= 256; state_dim *= 2) {
    if (state_dim <= 64)
      shapes.push_back({{"version", 1}, {"channels", 96}, {"state_dim", state_dim}});
    for (int head_dim = 16; state_dim >= 16 && head_dim <= 256; head_dim += 16) {
      shapes.push_back(
          {{"version", 2}, {"heads", 3}, {"head_dim", head_dim}, {"state_dim", state_dim}});
    }
  }
  for (Json& shape : shapes) {
    shape.update({{"op", "mamba"}, {"gate", true}});
    INFO(shape << " on " << target.arch);
    const auto operation = make_operation(shape);
    int most_shared_bytes = 0;
    for (const Config& config : operation->candidates(operation->buckets().size() - 1, target)) {
      for (const KernelSpec& spec : operation->kernels(config, target)) {
        most_shared_bytes = std::max(most_shared_bytes, spec.shared_bytes);
      }
    }
    CHECK(most_shared_bytes > 0);
    CHECK(most_shared_bytes <= target.shared_bytes_per_block);
  }
}

TEST_CASE("an illegal Mamba config names its rule", "[mamba]") {
  const auto kernels = [](const char* base, const char* changes, const char* arch = "sm_90a") {
    const auto operation = make(base);
    Config config = operation->candidates(0, arch_target("sm_90a")).front();
    config.update(Json::parse(changes));
    return operation->kernels(config, arch_target(arch));
  };
  CHECK_REFUSED(kernels(kMamba2, "{}", "sm_80"), invalid("sm_90a"));
  CHECK_REFUSED(kernels(kMamba2, R"({"chunk_stages": 7})"), invalid("shared memory"));
  CHECK_REFUSED(kernels(kMamba2, R"({"chunk_block_dims": 48})"), invalid("head_dim"));
  CHECK_REFUSED(kernels(kMamba2, R"({"step_rows": 3})"), invalid("step_rows"));
  CHECK_REFUSED(kernels(kMamba1, R"({"scan_block_channels": 128})"), invalid("channels"));
  CHECK_REFUSED(kernels(kMamba1, R"({"chunk_stages": 3})"), invalid("chunk_stages", "unknown"));
}

TEST_CASE("each bucket's workload falls in that bucket, and the edges parse", "[mamba]") {
  const auto operation = make(GENERATE(kMamba1, kMamba2, kShortConv));
  const auto limits_of = [&](Json workload) {
    workload.update(operation->descriptor());
    return workload_limits(workload);
  };
  const std::vector<Bucket> buckets = operation->buckets();
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    CHECK(operation->bucket_for(limits_of(buckets[i].workload)) == i);
  }
  for (const Json& edge : edge_workloads(*operation)) CHECK_NOTHROW(limits_of(edge));
}

TEST_CASE("a batch launches only the Mamba kernels that it may need", "[mamba]") {
  constexpr int kAnyLength = std::numeric_limits<int>::max();
  CHECK(schedule(128, {64, 64}).spans == 0);
  CHECK(schedule(128, {64, 64}).longest_stepped == kAnyLength);
  CHECK(schedule(128, {256, 64}, 4).spans == 0);
  CHECK(schedule(128, {256, 64}).spans == 1);
  CHECK(schedule(128, {256, 64}).longest_stepped == mamba::kLongestStepped);
  CHECK(schedule(128, {8192, 1}).longest_stepped == 0);
}

TEST_CASE("a prompt among empty requests is scanned if max_q_len tells of it", "[mamba]") {
  CHECK(schedule(128, {256, 256}).spans == 0);
  CHECK(schedule(128, {256, 256}, 250).spans == 1);
  CHECK(schedule(128, {8, 256}, 4096).spans == 0);
}

TEST_CASE("few heads cut a long prompt into spans that the workspace holds", "[mamba]") {
  CHECK(schedule(128, {8192, 1}).spans == 1);
  CHECK(schedule(16, {8192, 1}).spans == 8);
  const int heads = GENERATE(1, 16, 48, 80, 256);
  const auto descriptor = mamba::parse_descriptor({{"version", 2}, {"heads", heads}});
  int most = 0;
  for (int tokens = 9; tokens < 1 << 29; tokens += tokens / 3) {
    CAPTURE(heads, tokens);
    const mamba::Schedule cut = schedule(heads, {tokens, 1});
    CHECK(mamba::most_summaries(descriptor, tokens) >= std::max(most, cut.summaries()));
    most = mamba::most_summaries(descriptor, tokens);
    CHECK((cut.spans - 1) * cut.span_tokens < tokens);
    CHECK(cut.spans * cut.span_tokens >= tokens);
  }
}

TEST_CASE("prompts that are known to be short stay whole, in spans of their own", "[mamba]") {
  const mamba::Schedule whole = schedule(16, {8192, 8}, 1024);
  CHECK(whole.spans == 8);
  CHECK(whole.summaries() == 0);
  CHECK(schedule(16, {8192, 8}).summaries() == 7);
  CHECK(schedule(16, {8192, 8}, 6000).summaries() == 7);
}

TEST_CASE_METHOD(ConvArguments, "short_conv checks its tensors", "[short_conv]") {
  check_accepted_without_allocation();
  CHECK_NOTHROW(with(&Conv::conv_state, bf16({3, 64, 3}, {1024, 1, 72})));
  CHECK_NOTHROW(with(&Conv::conv_weight, make(kFloat32, {64, 4})));
  CHECK_REFUSED(with(&Conv::out, args.x), invalid("out is x"));
  CHECK_REFUSED(with(&Conv::conv_weight, bf16({64, 4}, {1, 64})),
                invalid("conv_weight", "compact"));
  CHECK_REFUSED(with(&Conv::conv_bias, bf16({32})), invalid("conv_bias", "channels = 64"));
  CHECK_REFUSED(with(&Conv::conv_state, bf16({3, 64, 4})), invalid("conv_state", "taps - 1 = 3"));
  CHECK_REFUSED(with(&Conv::conv_state, bf16({3, 64, 3}, {256, 4, 1})),
                invalid("conv_state", "compact"));
  CHECK_REFUSED(with(&Conv::conv_state, bf16({3, 64, 3}, {1024, 1, 68})),
                invalid("conv_state", "16 bytes"));
  CHECK_REFUSED(with(&Conv::conv_state, bf16({3, 64, 3}, {196, 3, 1})),
                invalid("conv_state", "16 bytes"));
}

TEST_CASE_METHOD(ConvArguments, "a batch's optional tensors must agree", "[short_conv]") {
  CHECK_NOTHROW(with(&Conv::state_slots, make(kInt32, {2}, {5})));
  CHECK_NOTHROW(with(&Conv::has_state, make({kDLBool, 8, 1}, {2})));
  CHECK_REFUSED(with(&Conv::q_starts, nullptr), invalid("5 requests", "has 3"));
  CHECK_REFUSED(with(&Conv::q_starts, make(kInt32, {0})), invalid("q_starts is empty"));
  CHECK_REFUSED(with(&Conv::state_slots, make(kInt64, {2})), invalid("state_slots", "int32"));
  CHECK_REFUSED(with(&Conv::state_slots, make(kInt32, {5})), invalid("requests = 2"));
  CHECK_REFUSED(with(&Conv::has_state, make(kFloat32, {2})), invalid("has_state", "bool"));
}

TEST_CASE_METHOD(MambaArguments, "mamba checks its tensors and numbers", "[mamba]") {
  check_accepted_without_allocation();
  CHECK_NOTHROW(with(&Mamba::state, make(kFloat32, {3, 4, 64, 128}, {40000, 8192, 128, 1})));
  CHECK_REFUSED(with(&Mamba::state, make(kFloat32, {3, 4, 64, 128}, {32768, 8192, 1, 64})),
                invalid("state", "each slot"));
  CHECK_REFUSED(with(&Mamba::state, bf16({3, 4, 64, 128})), invalid("state", "float32"));
  CHECK_REFUSED(with(&Mamba::b, bf16({5, 128})), invalid("b has", "groups * state_dim = 256"));
  CHECK_REFUSED(with(&Mamba::dt, bf16({5, 256})), invalid("dt has", "heads = 4"));
  CHECK_REFUSED(with(&Mamba::a, nullptr), invalid("a is NULL"));
  CHECK_REFUSED(with(&Mamba::skip, bf16({4})), invalid("skip", "float32"));
  CHECK_REFUSED(with(&Mamba::z, args.x), invalid("z is set", "gate"));
  CHECK_REFUSED(with(&Mamba::norm_weight, bf16({256})), invalid("norm_weight", "norm_groups"));
  CHECK_REFUSED(with(&Mamba::dt_min, -1), invalid("dt_min"));
  CHECK_REFUSED(with(&Mamba::dt_max, NAN), invalid("dt_max"));
  CHECK_NOTHROW(with(&Mamba::dt_max, INFINITY));
  CHECK_REFUSED(with(&Mamba::max_q_len, -1), invalid("max_q_len"));

  operation = test::make(kMamba2, R"({"norm_groups": 2})");
  CHECK_REFUSED(with(&Mamba::norm_weight, bf16({256})), invalid("norm_eps"));
}

}  // namespace kiln::test
