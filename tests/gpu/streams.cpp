// Runs as an engine issues them: from graphs, back to back, and on several streams.
#include <kiln/kiln.h>

#include <algorithm>
#include <cmath>

#include "tests/gpu/fixture.h"
#include "tests/gpu/row_range.h"

namespace kiln::test {
namespace {

using Output = std::vector<std::uint16_t>;

struct StreamFixture : GpuFixture {
  void check_replays(const LoadedOperation& operation, const char* workload, int redraws) const {
    INFO(workload);
    const Job replayed = job(operation.operation(), Json::parse(workload));
    const Graph graph(stream(), [&] { replayed.enqueue(operation, {stream()}); });
    for (int seed = 0; seed <= redraws; ++seed) {
      CAPTURE(seed);
      if (seed > 0) replayed.problem->redraw(seed, stream());
      replayed.problem->poison_outputs(stream());
      graph.launch(stream());
      check_output(replayed);
    }
  }

  template <typename Args>
  void check_same_bits(const Example& example) const {
    INFO(example.descriptor);
    const LoadedOperation operation = serve(example.descriptor);
    const Job repeated = job(operation.operation(), Json::parse(example.workload));
    const auto run = [&](unsigned char workspace_byte, bool dependent_launch) {
      repeated.problem->poison_outputs(stream());
      repeated.workspace.fill(workspace_byte, stream());
      repeated.enqueue(operation, {stream(), dependent_launch});
      return download<std::uint16_t>(*repeated.args<Args>().out);
    };
    const Output first = run(0xff, true);
    check_output(repeated);
    for (const int byte : {0xff, 0x00, 0x01, 0x7f, 0x80}) {
      for (const bool dependent_launch : {true, false}) {
        CAPTURE(byte, dependent_launch);
        const bool same_bits = run(byte, dependent_launch) == first;
        CHECK(same_bits);
      }
    }
  }
};

}  // namespace

TEST_CASE_METHOD(StreamFixture, "a graph replays with other lengths and pages", "[attention]") {
  for (const char* descriptor : {kAttention, kContiguousAttention}) {
    INFO(descriptor);
    const LoadedOperation operation = serve(descriptor);
    check_replays(operation, kAttentionExample.workload, 3);
    check_replays(operation, R"({"batch": [{"count": 48, "q": 1, "kv": 700}],
                                 "options": {"max_q_len": 1, "lse": true}})",
                  3);
    check_replays(operation, R"({"batch": [{"q": 1, "kv": 1}], "options": {"spare_kv": 107000}})",
                  1);
  }
}

TEST_CASE_METHOD(StreamFixture, "a graph replays with other page lists, scales and masks",
                 "[attention]") {
  for (const char* descriptor : {
           R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16,
          "kv_dtype": "fp8_e4m3", "tree_mask": true, "sinks": true})",
           R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16,
          "sparse_block": 64})"}) {
    INFO(descriptor);
    check_replays(serve(descriptor), R"({
        "batch": [{"q": 1, "kv": 3000}, {"q": 100, "kv": 500}, {"count": 9, "q": 5, "kv": 150}],
        "options": {"page_list": "csr_last_page", "scales": "mixed", "lse": true}})",
                  3);
  }
}

TEST_CASE_METHOD(GpuFixture, "a graph captured at one key replays 100,000 at full speed",
                 "[attention]") {
  const LoadedOperation operation = serve(kAttention);
  const Job grown = job(operation.operation(), Json::parse(R"({
      "batch": [{"q": 1, "kv": 1}], "options": {"spare_kv": 107000}})"));
  const auto run = [&] { grown.enqueue(operation, {stream()}); };
  const Graph graph(stream(), run);
  grown.problem->redraw(1, stream());
  REQUIRE(download<int>(*grown.args<kiln_attention_args>().kv_lens).front() >= 100'000);

  const auto best_us = [&](const std::function<void()>& enqueue) {
    double best = INFINITY;
    for (int round = 0; round < 10; ++round) {
      const Event start;
      const Event end;
      start.record(stream());
      enqueue();
      end.record(stream());
      best = std::min(best, end.us_since(start));
    }
    return best;
  };
  const double replay_us = best_us([&] { graph.launch(stream()); });
  check_output(grown);
  CHECK(replay_us < 1.25 * best_us(run));
}

TEST_CASE_METHOD(StreamFixture, "a graph replays with other routing", "[moe]") {
  const LoadedOperation operation = serve(kMoe);
  check_replays(operation, R"({"tokens": 1})", 4);
  check_replays(operation, R"({"tokens": 1500})", 2);
  check_replays(operation, R"({"tokens": 20,
                               "options": {"routing": "int32", "pattern": "some_skipped"}})",
                4);
}

TEST_CASE_METHOD(StreamFixture, "the workspace's contents and dependent launch change no bit",
                 "[attention][mla][moe]") {
  check_same_bits<kiln_attention_args>(kAttentionExample);
  check_same_bits<kiln_mla_args>(kMlaExample);
  check_same_bits<kiln_moe_args>(kMoeExample);
}

TEST_CASE_METHOD(GpuFixture, "the queries past a prompt's end change no bit of it", "[attention]") {
  constexpr int kTokens = 70;
  constexpr int kPadding = 40;
  const Json workload = {{"batch", Json::array({{{"q", kTokens}, {"kv", 3000}}})},
                         {"options", {{"padded_tokens", kPadding}}}};
  for (const char* descriptor :
       {R"({"op": "attention", "q_heads": 14, "kv_heads": 2, "head_dim": 128, "dtype": "fp16"})",
        R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": "fp8_e4m3"})",
        R"({"op": "attention", "q_heads": 8, "kv_heads": 2, "head_dim": 128, "alibi": true})"}) {
    const LoadedOperation operation = serve(descriptor);
    const Job padded = job(operation.operation(), workload);
    const auto args = padded.args<kiln_attention_args>();
    const RowRange padding(*args.q, kTokens, kPadding);
    const std::size_t padding_bytes = kPadding * stride_of(*args.q, 0) * args.q->dtype.bits / 8;
    const auto run = [&](unsigned char byte) {
      check(driver().cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(address_of(*padding.get())),
                                     byte, padding_bytes, stream()),
            "filling the padding");
      padded.poison(stream());
      padded.enqueue(operation, {stream()});
      return download<std::uint16_t>(*RowRange(*args.out, 0, kTokens).get());
    };
    const Output beside_zeros = run(0x00);
    check_output(padded);
    for (const int large_or_nan : {0x55, 0xff}) {
      CAPTURE(descriptor, large_or_nan);
      const bool same_bits = run(large_or_nan) == beside_zeros;
      CHECK(same_bits);
    }
  }
}

TEST_CASE_METHOD(GpuFixture, "a run waits for the input that the run before it writes", "[moe]") {
  const LoadedOperation operation = serve(kMoe);
  for (const int tokens : {1, 600}) {
    CAPTURE(tokens);
    const Job chained =
        job(operation.operation(), {{"tokens", tokens}, {"options", {{"in_place", true}}}});
    const auto three_layers = [&](bool dependent_launch) {
      const Graph graph(stream(), [&] {
        for (int layer = 0; layer < 3; ++layer)
          chained.enqueue(operation, {stream(), dependent_launch});
      });
      chained.poison(stream());
      graph.launch(stream());
      return download<std::uint16_t>(*chained.args<kiln_moe_args>().out);
    };
    const bool same_bits = three_layers(true) == three_layers(false);
    CHECK(same_bits);
  }
}

TEST_CASE_METHOD(GpuFixture, "attention waits for the queries that the run before it writes",
                 "[attention]") {
  const LoadedOperation operation = serve(kAttention);
  for (const char* workload :
       {kAttentionExample.workload, R"({"batch": [{"q": 1, "kv": 9000}]})"}) {
    INFO(workload);
    const Job first = job(operation.operation(), Json::parse(workload));
    const Job second = job(operation.operation(), Json::parse(workload));
    auto chained = second.args<kiln_attention_args>();
    chained.q = first.args<kiln_attention_args>().out;
    const auto two_layers = [&](bool dependent_launch) {
      const Graph graph(stream(), [&] {
        first.enqueue(operation, {stream(), dependent_launch});
        operation.run(&chained, first.workspace.data(), first.workspace.bytes(),
                      {stream(), dependent_launch});
      });
      first.poison(stream());
      second.poison(stream());
      graph.launch(stream());
      return download<std::uint16_t>(*chained.out);
    };
    const bool same_bits = two_layers(true) == two_layers(false);
    CHECK(same_bits);
  }
}

TEST_CASE_METHOD(GpuFixture, "operations take turns on one workspace", "[attention][mla][moe]") {
  const LoadedOperation attention = serve(kAttention);
  const LoadedOperation mla = serve(kMla);
  const LoadedOperation moe = serve(kMoe);
  const std::pair<const LoadedOperation&, Job> turns[] = {
      {attention, job(attention.operation(), Json::parse(kAttentionExample.workload))},
      {attention, job(attention.operation(), Json::parse(R"({"batch": [{"q": 1, "kv": 5000}]})"))},
      {mla, job(mla.operation(), Json::parse(kMlaExample.workload))},
      {mla, job(mla.operation(), Json::parse(R"({"batch": [{"q": 1, "kv": 5000}]})"))},
      {moe, job(moe.operation(), Json::parse(kMoeExample.workload))},
      {moe, job(moe.operation(), {{"tokens", 3}})},
  };
  std::size_t bytes = 0;
  for (const auto& [operation, turn] : turns) bytes = std::max(bytes, turn.workspace.bytes());
  const DeviceBuffer workspace(bytes);

  // In a graph, each kernel follows the last as closely as it can.
  const Graph graph(stream(), [&] {
    for (int round = 0; round < 3; ++round) {
      for (const auto& [operation, turn] : turns) {
        operation.run(turn.problem->args(), workspace.data(), bytes, {stream()});
      }
    }
  });
  graph.launch(stream());
  for (const auto& [operation, turn] : turns) check_output(turn);
}

TEST_CASE_METHOD(GpuFixture, "one operation runs on two streams at once", "[attention][mla][moe]") {
  const OwnedStream other_stream;
  for (const Example& example : {kAttentionExample, kMlaExample, kMoeExample}) {
    INFO(example.descriptor);
    const LoadedOperation operation = serve(example.descriptor);
    const Job first = job(operation.operation(), Json::parse(example.workload));
    const Job second = job(operation.operation(), Json::parse(example.workload));
    second.problem->redraw(1, other_stream.handle());
    for (int round = 0; round < 50; ++round) {
      first.enqueue(operation, {stream()});
      second.enqueue(operation, {other_stream.handle()});
    }
    other_stream.synchronize();
    check_output(first);
    check_output(second);
  }
}

}  // namespace kiln::test
