// With batch_invariant, one prompt's bits are the same however it is batched, cut, paged and tiled.
#include <fmt/ranges.h>
#include <kiln/attention.h>

#include <algorithm>
#include <catch2/generators/catch_generators.hpp>
#include <deque>
#include <span>

#include "reference/host_tensor.h"
#include "tests/gpu/cases.h"
#include "tests/gpu/row_range.h"

namespace kiln::test {
namespace {

using reference::HostTensor;
using reference::UploadedTensor;

constexpr int kPromptTokens = 4300;  // past the second fixed cut of every key tile
constexpr int kPromptRequest = 31;
constexpr const char* kWorkload = R"({
    "batch": [{"count": 30, "q": 1, "kv": 2500}, {"q": 77, "kv": 300}, {"q": 4300, "kv": 4300},
              {"count": 31, "q": 3, "kv": 130}, {"q": 1, "kv": 9000}],
    "options": {"lse": true, "scales": "head"}})";

Json workload_with(const char* logits) {
  Json workload = Json::parse(kWorkload);
  workload["options"]["logits"] = logits;
  return workload;
}

// Ascending token positions. Each piece between two is a request that sees the keys up to its end.
using Cuts = std::vector<int>;

Cuts every(int step, int first, int last) {
  Cuts cuts;
  for (int cut = first; cut < last; cut += step) cuts.push_back(cut);
  cuts.push_back(last);
  return cuts;
}

// Runs pieces of the workload's long prompt, and compares them with its first run in the batch.
class Prompt {
 public:
  Prompt(const GpuFixture& gpu, const LoadedOperation& first, const char* logits)
      : gpu_(gpu),
        job_(gpu.job(first.operation(), workload_with(logits))),
        args_(job_.args<kiln_attention_args>()),
        first_row_(gpu.download<int>(*args_.q_starts)[kPromptRequest]),
        workspace_(first.workspace_bytes({kPromptTokens, kPromptTokens})) {
    if (paged()) {
      pages_ = gpu.download<int>(*RowRange(*args_.block_table, kPromptRequest, 1).get());
    } else {
      first_key_ = gpu.download<int>(*args_.kv_starts)[kPromptRequest];
    }
    job_.enqueue(first, {gpu.stream()});
    gpu.check_output(job_);
    expected_out_ = rows_of<std::uint16_t>(*args_.out, 0, kPromptTokens);
    expected_lse_ = rows_of<std::uint32_t>(*args_.lse, 0, kPromptTokens);
  }

  [[nodiscard]] bool paged() const { return args_.block_table != nullptr; }

  // These return how the bits differ, or nothing.
  [[nodiscard]] std::string among_others(const LoadedOperation& operation) const {
    job_.poison(gpu_.stream());
    job_.enqueue(operation, {gpu_.stream()});
    return differences(0, kPromptTokens);
  }

  [[nodiscard]] std::string in_one_batch(const LoadedOperation& operation, const Cuts& cuts) const {
    job_.poison(gpu_.stream());
    run(operation, cuts);
    return differences(cuts.front(), cuts.back());
  }

  [[nodiscard]] std::string one_by_one(const LoadedOperation& operation, const Cuts& cuts) const {
    job_.poison(gpu_.stream());
    for (std::size_t i = 1; i < cuts.size(); ++i) run(operation, {cuts[i - 1], cuts[i]});
    return differences(cuts.front(), cuts.back());
  }

  // Later pieces read a copy of the cache whose pages are in reverse order.
  void move_pages() {
    for (const DLTensor** tensor : {&args_.k, &args_.v, &args_.k_scale, &args_.v_scale}) {
      if (*tensor != nullptr && (*tensor)->ndim >= 3) *tensor = reversed(**tensor);
    }
    for (int& page : pages_) page = static_cast<int>(args_.k->shape[0]) - 1 - page;
  }

 private:
  void run(const LoadedOperation& operation, const Cuts& cuts) const {
    const std::int64_t requests = std::ssize(cuts) - 1;
    const int first = first_row_ + cuts.front();
    const int tokens = cuts.back() - cuts.front();
    const RowRange q(*args_.q, first, tokens);
    const RowRange out(*args_.out, first, tokens);
    const RowRange lse(*args_.lse, first, tokens);
    std::vector<int> starts = cuts;
    for (int& start : starts) start -= cuts.front();

    UploadedTensor q_starts;
    UploadedTensor kv_lens;
    UploadedTensor keys;
    q_starts.assign(starts, gpu_.stream());
    kv_lens.assign(std::vector<int>(cuts.begin() + 1, cuts.end()), gpu_.stream());
    kiln_attention_args args = args_;
    if (paged()) {
      keys.assign(HostTensor<int>{pages_, {requests, std::ssize(pages_)}, {0, 1}}, gpu_.stream());
      args.block_table = keys.get();
    } else {
      keys.assign(std::vector<int>{first_key_, first_key_ + cuts.back()}, gpu_.stream());
      args.kv_starts = keys.get();
    }
    args.q = q.get();
    args.out = out.get();
    args.lse = lse.get();
    args.q_starts = q_starts.get();
    args.kv_lens = kv_lens.get();
    operation.run(&args, workspace_.data(), workspace_.bytes(), {gpu_.stream()});
    reference::synchronize(gpu_.stream());
  }

  const DLTensor* reversed(const DLTensor& tensor) {
    const std::int64_t pages = tensor.shape[0];
    const std::int64_t page_bytes = stride_of(tensor, 0) * tensor.dtype.bits / 8;
    const DeviceBuffer& copy = moved_buffers_.emplace_back(pages * page_bytes);
    const auto source = reinterpret_cast<CUdeviceptr>(address_of(tensor));
    for (std::int64_t page = 0; page < pages; ++page) {
      check(driver().cuMemcpyDtoDAsync(copy.address() + (pages - 1 - page) * page_bytes,
                                       source + page * page_bytes, page_bytes, gpu_.stream()),
            "moving a page");
    }
    DLTensor& moved = moved_tensors_.emplace_back(tensor);
    moved.data = copy.data();
    moved.byte_offset = 0;
    return &moved;
  }

  template <typename T>
  [[nodiscard]] std::vector<T> rows_of(const DLTensor& tensor, int first, int end) const {
    return gpu_.download<T>(*RowRange(tensor, first_row_ + first, end - first).get());
  }

  template <typename T>
  [[nodiscard]] std::string differences(const char* name, const DLTensor& tensor,
                                        const std::vector<T>& expected, int first, int end) const {
    const std::vector<T> got = rows_of<T>(tensor, first, end);
    const std::size_t width = expected.size() / kPromptTokens;
    std::vector<int> wrong;
    for (int token = first; token < end; ++token) {
      const T* row = got.data() + (token - first) * width;
      if (!std::equal(row, row + width, expected.data() + token * width)) wrong.push_back(token);
    }
    if (wrong.empty()) return {};
    const std::span<const int> shown(wrong.data(), std::min<std::size_t>(wrong.size(), 5));
    return fmt::format(" {} differs at {} of {} positions, from {} to {};", name, wrong.size(),
                       end - first, fmt::join(shown, ", "), wrong.back());
  }

  [[nodiscard]] std::string differences(int first, int end) const {
    return differences("out", *args_.out, expected_out_, first, end) +
           differences("lse", *args_.lse, expected_lse_, first, end);
  }

  const GpuFixture& gpu_;
  Job job_;
  kiln_attention_args args_;
  int first_row_;
  DeviceBuffer workspace_;
  std::vector<int> pages_;
  int first_key_ = 0;
  std::vector<std::uint16_t> expected_out_;
  std::vector<std::uint32_t> expected_lse_;
  std::vector<DeviceBuffer> moved_buffers_;
  std::deque<DLTensor> moved_tensors_;
};

std::string differences_under(const LoadedOperation& operation, const Prompt& prompt) {
  std::string text;
  const auto note = [&](const char* way, const std::string& difference) {
    if (!difference.empty()) text += fmt::format("\n  {}:{}", way, difference);
  };
  const Cuts odd_chunks = {0, 1, 8, 141, 1000, 2047, 2050, 2083, 4001, 4099, 4297, kPromptTokens};
  note("among 63 others", prompt.among_others(operation));
  note("alone", prompt.one_by_one(operation, {0, kPromptTokens}));
  note("in chunks", prompt.one_by_one(operation, odd_chunks));
  for (const int cut : {4, 2048, 2064, 2080, 2112, 4096, 4128, 4160, 4224}) {
    note("decoded alone", prompt.one_by_one(operation, every(1, cut - 4, cut + 4)));
  }
  // Only pages let the requests of a batch share keys.
  if (prompt.paged()) {
    note("as a batch of chunks", prompt.in_one_batch(operation, odd_chunks));
    note("as 64 decodes", prompt.in_one_batch(operation, every(1, 4064, 4128)));
    note("as 4,300 decodes", prompt.in_one_batch(operation, every(1, 0, kPromptTokens)));
    note("as drafts of 3", prompt.in_one_batch(operation, every(3, 1900, 2200)));
  }
  return text;
}

}  // namespace

TEST_CASE_METHOD(GpuFixture, "batch-invariant attention gives a token the same bits everywhere",
                 "[attention][invariant]") {
  std::vector<Json> descriptors = attention_descriptors({
      R"({"q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16})",
      R"({"q_heads": 10, "kv_heads": 2, "head_dim": 64, "page_size": 16, "window": 2500,
          "sinks": true, "dtype": "fp16"})",
      R"({"q_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 64, "kv_dtype": "fp8_e4m3",
          "soft_cap": 30})",
      R"({"q_heads": 3, "kv_heads": 1, "head_dim": 80, "page_size": 3, "kv_dtype": "fp8_e5m2",
          "kv_scales": "token", "window": 100, "alibi": true})",
      R"({"q_heads": 2, "head_dim": 192, "value_dim": 128, "chunk": 3000})",
      R"({"q_heads": 8, "kv_heads": 1, "head_dim": 64, "page_size": 16, "window": 128})",
      R"({"q_heads": 4, "kv_heads": 2, "head_dim": 256, "page_size": 16})",
      R"({"q_heads": 4, "kv_heads": 1, "head_dim": 128, "page_size": 32, "dtype": "fp8_e4m3"})",
  });
  for (Json& descriptor : descriptors) descriptor["batch_invariant"] = true;

  // Growing logits make one row's new maximum rerun the softmax of the rows beside it.
  const char* logits = GENERATE("normal", "growing");
  CAPTURE(logits);
  check_cases(*this, descriptors, Coverage::kEveryCandidate,
              [&](const Subject& subject, std::size_t) {
                INFO(subject.operation->descriptor().dump());
                const LoadedOperation first = load(subject, subject.configs.front());
                Prompt prompt(*this, first, logits);
                for (const Config& config : subject.configs) {
                  const std::string differences = differences_under(load(subject, config), prompt);
                  INFO("config " << config.dump() << differences);
                  CHECK(differences.empty());
                }
                if (prompt.paged()) {
                  prompt.move_pages();
                  const std::string differences = differences_under(first, prompt);
                  INFO("at other pages" << differences);
                  CHECK(differences.empty());
                }
              });
}

}  // namespace kiln::test
