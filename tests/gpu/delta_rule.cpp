// The delta rule against the reference, and against itself bit for bit.
#include <kiln/delta_rule.h>

#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <deque>
#include <initializer_list>

#include "reference/host_tensor.h"
#include "reference/state_workload.h"
#include "tests/gpu/fixture.h"

namespace kiln::test {
namespace {

using Args = kiln_delta_rule_args;

constexpr const char* kBounded = R"({"heads": 3})";
constexpr const char* kSoftplus = R"({"heads": 2, "gate": "softplus"})";
constexpr const char* kScalar =
    R"({"heads": 1, "value_heads": 2, "decay": "head", "gate": "softplus"})";
constexpr const char* kKimiLayer = R"({"heads": 2, "gate": "softplus", "conv_taps": 4,
    "out_norm": "sigmoid", "norm_eps": 1e-5, "draft_tokens": 3})";
constexpr const char* kQwenLayer = R"({"heads": 2, "value_heads": 6, "decay": "head",
    "gate": "softplus", "conv_taps": 4, "out_norm": "silu", "draft_tokens": 3})";

struct DeltaRuleFixture : GpuFixture {
  [[nodiscard]] Subject delta_rule(const char* fields, Coverage coverage) const {
    Json descriptor = Json::parse(fields);
    descriptor["op"] = "delta_rule";
    descriptor.emplace("head_dim", 128);
    return subject(descriptor, coverage);
  }

  void check_edges(std::initializer_list<const char*> descriptors, Coverage coverage) const {
    std::vector<Subject> subjects;
    for (const char* fields : descriptors) subjects.push_back(delta_rule(fields, coverage));
    compile(subjects);
    for (const Subject& each : subjects) check_configs(each, edge_workloads(*each.operation));
  }

  // Runs `count` of a batch's tokens as the only request, in the slot of its `request`.
  void run_part(const LoadedOperation& operation, const Job& job, int first, int count,
                int drafts = 0, int accepted = 0, int request = 0) const {
    Args args = job.args<Args>();
    reference::UploadedTensor q_starts;
    reference::UploadedTensor slots;
    reference::UploadedTensor draft_lens;
    reference::UploadedTensor accepted_lens;
    q_starts.assign(std::vector{first, first + count}, stream());
    slots.assign(std::vector{download<int>(*args.state_slots).at(request)}, stream());
    if (args.drafts != nullptr) {
      draft_lens.assign(std::vector{drafts}, stream());
      accepted_lens.assign(std::vector{accepted}, stream());
    }
    args.q_starts = q_starts.get();
    args.state_slots = slots.get();
    args.draft_lens = draft_lens.get();
    args.accepted_lens = accepted_lens.get();
    args.max_q_len = count;
    operation.run(&args, job.workspace.data(), job.workspace.bytes(), {stream()});
    reference::synchronize(stream());
  }

  // Of the output, and of a float32 state.
  [[nodiscard]] std::pair<std::vector<std::uint16_t>, std::vector<std::uint32_t>> bits(
      const Job& job) const {
    return {download<std::uint16_t>(*job.args<Args>().out),
            download<std::uint32_t>(*job.args<Args>().state)};
  }
};

}  // namespace

TEST_CASE_METHOD(DeltaRuleFixture, "every delta rule candidate is right", "[delta_rule][edges]") {
  check_edges({kBounded, kSoftplus, kScalar}, Coverage::kEveryCandidate);
}

TEST_CASE_METHOD(DeltaRuleFixture, "whole delta rule layers are right", "[delta_rule][edges]") {
  check_edges({kKimiLayer, kQwenLayer, R"({"heads": 3, "conv_taps": 4, "out_norm": "sigmoid"})"},
              Coverage::kEveryCandidate);
}

TEST_CASE_METHOD(DeltaRuleFixture, "the delta rule serves other sizes and types",
                 "[delta_rule][edges]") {
  check_edges(
      {R"({"heads": 3, "head_dim": 64, "state_dtype": "bf16"})",
       R"({"heads": 2, "head_dim": 64, "dtype": "fp16", "conv_taps": 3, "draft_tokens": 7})",
       R"({"heads": 1, "value_heads": 3, "value_dim": 64, "gate_bound": 12,
                   "state_dtype": "bf16", "out_norm": "silu"})",
       R"({"heads": 2, "value_heads": 4, "head_dim": 64, "value_dim": 128, "dtype": "fp16",
                   "decay": "head", "state_dtype": "fp16", "conv_taps": 2, "draft_tokens": 1})"},
      Coverage::kServing);
}

TEST_CASE_METHOD(DeltaRuleFixture, "the delta rule is right after 65536 tokens at both extremes",
                 "[delta_rule][long]") {
  const Subject subject = delta_rule(GENERATE(kBounded, kSoftplus, kScalar), Coverage::kServing);
  compile({subject});
  std::vector<Json> workloads;
  // A faint beta makes the state remember the whole sequence.
  for (const char* options :
       {R"({"decays": "strongest"})", R"({"decays": "erratic"})", R"({"decays": "none"})",
        R"({"decays": "none", "betas": "faint"})", R"({"decays": "weak", "betas": "faint"})"}) {
    workloads.push_back({{"batch", {{{"q", 65536}}}}, {"options", Json::parse(options)}});
  }
  check_configs(subject, workloads);
}

TEST_CASE_METHOD(DeltaRuleFixture, "a request's bits depend on neither its batch nor the config",
                 "[delta_rule][bits]") {
  const Subject subject =
      delta_rule(GENERATE(kBounded, kScalar, kKimiLayer), Coverage::kEveryCandidate);
  compile({subject});
  const std::vector<int> lengths = {63, 0, 65, 1, 300, 7};
  const Job shared = job(
      *subject.operation,
      reference::state_workload("packed", lengths, {{"decays", GENERATE("normal", "strongest")}}));
  const LoadedOperation first = load(subject, subject.configs.front());
  int token = 0;
  for (int request = 0; request < std::ssize(lengths); token += lengths[request++]) {
    run_part(first, shared, token, lengths[request], 0, 0, request);
  }
  check_output(shared);
  const auto alone = bits(shared);

  for (const Config& config : subject.configs) {
    INFO(config.dump());
    const LoadedOperation loaded = load(subject, config);
    shared.poison(stream());
    shared.enqueue(loaded, {stream()});
    CHECK((bits(shared) == alone));
  }
}

TEST_CASE_METHOD(DeltaRuleFixture, "a prompt in pieces of whole chunks gives the same bits",
                 "[delta_rule][bits]") {
  const Subject subject = delta_rule(GENERATE(kBounded, kQwenLayer), Coverage::kServing);
  compile({subject});
  const LoadedOperation loaded = load(subject, subject.configs.front());
  const Job shared = job(*subject.operation, Json::parse(R"({"batch": [{"q": 500}]})"));
  shared.enqueue(loaded, {stream()});
  const auto whole = bits(shared);

  shared.poison(stream());
  run_part(loaded, shared, 0, 48);
  run_part(loaded, shared, 48, 256);
  run_part(loaded, shared, 304, 196);
  check_output(shared);
  CHECK((bits(shared) == whole));
}

TEST_CASE_METHOD(DeltaRuleFixture, "speculation leaves the bits of decoding one token at a time",
                 "[delta_rule][bits]") {
  constexpr int kTokens = 14;
  const Subject subject = delta_rule(GENERATE(kKimiLayer, kQwenLayer), Coverage::kServing);
  compile({subject});
  const LoadedOperation loaded = load(subject, subject.configs.front());
  const Job shared = job(*subject.operation, {{"batch", {{{"q", kTokens}}}}});
  for (int token = 0; token < kTokens; ++token) run_part(loaded, shared, token, 1);
  check_output(shared);
  const auto plain = bits(shared);

  // Each step has a sure token and three drafts. The rejected ones come again in the next.
  shared.poison(stream());
  int token = 0;
  int accepted = 0;
  for (const int accepts : {2, 0, 3, 1, 3}) {
    run_part(loaded, shared, token, 4, 3, accepted);
    token += 1 + accepts;
    accepted = accepts;
  }
  REQUIRE(token == kTokens);
  run_part(loaded, shared, token, 0, 0, accepted);
  CHECK((bits(shared) == plain));
}

// The tensors claim to start far ahead of their memory, and only their last rows are used.
TEST_CASE_METHOD(DeltaRuleFixture, "the delta rule reaches past 2^32 elements",
                 "[delta_rule][large]") {
  constexpr int kTokensAhead = 1 << 25;
  constexpr int kSlotsAhead = 1 << 22;
  const Subject subject = delta_rule(GENERATE(kKimiLayer, kQwenLayer), Coverage::kEveryCandidate);
  compile({subject});
  const Job near = job(*subject.operation,
                       reference::state_workload("far", {4, 150, 3, 70, 90}, {{"drafts", 3}}));
  Args args = near.args<Args>();
  std::deque<TensorView> views;
  const auto extend = [&](const DLTensor*& tensor, std::int64_t rows) {
    std::vector<std::int64_t> shape(tensor->shape, tensor->shape + tensor->ndim);
    const std::vector<std::int64_t> strides(tensor->strides, tensor->strides + tensor->ndim);
    shape[0] += rows;
    char* start = address_of<char>(*tensor) - rows * strides[0] * (tensor->dtype.bits / 8);
    tensor = views.emplace_back(start, kDevice, tensor->dtype, shape, strides).get();
  };
  for (const DLTensor** tensor :
       {&args.q, &args.k, &args.v, &args.gate, &args.beta, &args.out, &args.out_gate}) {
    extend(*tensor, kTokensAhead);
  }
  for (const DLTensor** pool : {&args.state, &args.conv_state, &args.drafts}) {
    extend(*pool, kSlotsAhead);
  }
  std::deque<reference::UploadedTensor> indices;
  const auto shift = [&](const DLTensor*& tensor, int distance) {
    std::vector<int> values = download<int>(*tensor);
    for (int& value : values) value += distance;
    indices.emplace_back().assign(values, stream());
    tensor = indices.back().get();
  };
  shift(args.q_starts, kTokensAhead);
  shift(args.state_slots, kSlotsAhead);

  for (const Config& config : subject.configs) {
    INFO(config.dump());
    const LoadedOperation loaded = load(subject, config);
    near.poison(stream());
    loaded.run(&args, near.workspace.data(), near.workspace.bytes(), {stream()});
    check_output(near);
  }
}

TEST_CASE_METHOD(DeltaRuleFixture, "each delta rule kernel keeps to its tensors",
                 "[delta_rule][sanitizer]") {
  const Subject subject = delta_rule(GENERATE(kBounded, kQwenLayer), Coverage::kServing);
  compile({subject});
  check_configs(subject, {reference::state_workload("ragged", {4, 9, 0, 50, 1, 33, 17},
                                                    {{"drafts", 3}, {"padding", true}})});
}

TEST_CASE_METHOD(DeltaRuleFixture, "a delta rule graph replays with other lengths and slots",
                 "[delta_rule][graph]") {
  const Subject subject = delta_rule(kQwenLayer, Coverage::kServing);
  compile({subject});
  const LoadedOperation loaded = load(subject, subject.configs.front());
  const Job shared = job(*subject.operation, Json::parse(R"({
      "batch": [{"count": 9, "q": 4}, {"q": 200}, {"count": 2, "q": 0}, {"q": 40}],
      "options": {"drafts": 3, "has_state": "bool", "padding": true}})"));
  const bool dependent_launch = GENERATE(true, false);
  const Graph graph(stream(), [&] { shared.enqueue(loaded, {stream(), dependent_launch}); });
  for (int seed = 1; seed <= 4; ++seed) {
    shared.problem->redraw(seed, stream());
    graph.launch(stream());
    check_output(shared);
  }
}

}  // namespace kiln::test
