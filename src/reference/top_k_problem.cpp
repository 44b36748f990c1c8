#include "reference/top_k_problem.h"

#include <fmt/format.h>
#include <kiln/sparse.h>

#include <optional>

#include "ops/resources.h"
#include "reference/attention_inputs.h"
#include "reference/output.h"
#include "reference/paged_requests.h"
#include "reference/token_workload.h"

namespace kiln::reference {
namespace {

using top_k::Descriptor;

// The usual poison reads as -1, which is a result.
constexpr unsigned char kIndexPoisonByte = 0x7b;
constexpr int kIndexPoison = 0x7b7b7b7b;
constexpr Index kMargin = 64;

class TopKProblem final : public Problem {
 public:
  TopKProblem(const Descriptor& descriptor, const TopKWorkload& workload, const KernelLoader& load)
      : descriptor_(descriptor),
        workload_(workload),
        columns_(workload.columns < 0 ? 64 * descriptor.top_k : workload.columns),
        draw_(load(top_k_kernels()[0])),
        list_(load(top_k_kernels()[1])),
        score_layout_(layout(columns_, round_up(std::max(columns_, 1), 4) + gap(8), 0)),
        index_layout_(layout(descriptor.top_k, descriptor.top_k + gap(3), kMargin)),
        scores_(allocate<float>(rows() * score_layout_.group_stride)),
        indices_(allocate<int>(end_of(index_layout_) + kMargin)),
        scores_view_(view_of(scores_, kFloat32, score_layout_)),
        indices_view_(view_of(indices_, kInt32, index_layout_)) {
    if (descriptor.page_size > 0) {
      paged_.emplace(descriptor.page_size,
                     AttentionWorkload{.requests = requests(), .int64_table = workload.strided});
    }
    const OwnedStream stream;
    redraw(0, stream.handle());
    args_ = {.size = sizeof args_,
             .scores = scores_view_.get(),
             .lens = lens_.get(),
             .indices = indices_view_.get(),
             .q_starts = paged_ ? paged_->q_starts() : nullptr,
             .block_table = paged_ ? paged_->block_table() : nullptr};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    Work work;
    for (const int length : row_lens_) work.bytes += 4.0 * (length + descriptor_.top_k);
    return work;
  }

  void poison_outputs(CUstream stream) override { indices_.fill(kIndexPoisonByte, stream); }

  Verdict verify(CUstream stream) override {
    synchronize(stream);
    if (expected_.empty()) solve(stream);
    const std::vector<int> got = to_host<int>(indices_, stream);
    Verdict verdict{.passed = true};
    if (got == expected_) return verdict;
    Faults faults;
    for (Index i = 0; i < std::ssize(got); ++i) {
      if (got[i] == expected_[i]) continue;
      faults.add([&] {
        return fmt::format("row {}, place {} holds {}, expected {}",
                           (i - kMargin) / index_layout_.group_stride,
                           (i - kMargin) % index_layout_.group_stride, got[i], expected_[i]);
      });
    }
    faults.report(fmt::format("indices are wrong, where poison is {}", kIndexPoison), verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937_64 random(seed);
    if (paged_) paged_->install(requests(), random, stream);
    std::vector<int> lens(workload_.tokens, columns_);
    if (workload_.ragged) {
      for (int& length : lens) length = draw_length(random);
      lens_.assign(lens, stream);
    }
    row_lens_.clear();
    for (int token = 0; token < workload_.tokens; ++token) {
      const bool idle = paged_ && token >= paged_->batch().q_starts.back();
      row_lens_.insert(row_lens_.end(), descriptor_.heads,
                       idle ? 0 : std::clamp(lens[token], 0, columns_));
    }
    device_row_lens_ = to_device(row_lens_, stream);
    launch(draw_,
           DrawScoresParams{.threads = rows() * score_layout_.group_stride,
                            .scores = data_of<float>(scores_),
                            .row_stride = score_layout_.group_stride,
                            .row_lens = data_of<int>(device_row_lens_),
                            .kind = workload_.scores,
                            .seed = random()},
           stream);
    synchronize(stream);
    expected_.clear();
  }

 private:
  [[nodiscard]] Index rows() const { return Index{workload_.tokens} * descriptor_.heads; }
  [[nodiscard]] int gap(int elements) const { return workload_.strided ? elements : 0; }

  [[nodiscard]] Strided layout(Index width, Index stride, Index first) const {
    return {workload_.tokens, descriptor_.heads, width, descriptor_.heads * stride, stride, first};
  }

  [[nodiscard]] std::vector<Request> requests() const {
    const int live = workload_.tokens - (workload_.ragged ? workload_.tokens / 8 : 0);
    return {{live / 3, columns_}, {0, 0}, {live - live / 3, columns_}};
  }

  int draw_length(std::mt19937_64& random) const {
    const int top_k = descriptor_.top_k;
    const std::array edges = {-5, 0, 1, top_k - 1, top_k, top_k + 1, columns_, columns_ + 9};
    if (random() % 3 == 0) return edges.at(random() % edges.size());
    return static_cast<int>(random() % (columns_ + 1) >> random() % 4);
  }

  [[nodiscard]] int slot_of(Index token, int column) const {
    const PlacedBatch& batch = paged_->batch();
    const auto request =
        std::ranges::upper_bound(batch.q_starts, token) - batch.q_starts.begin() - 1;
    const PlacedKey& key = batch.keys[batch.position_zeros[request] + column];
    return key.page * descriptor_.page_size + key.slot;
  }

  void solve(CUstream stream) {
    const DeviceBuffer listed = allocate<int>(rows() * descriptor_.top_k);
    launch(list_,
           TopKParams{.threads = rows(),
                      .scores = data_of<float>(scores_),
                      .row_stride = score_layout_.group_stride,
                      .row_lens = data_of<int>(device_row_lens_),
                      .top_k = descriptor_.top_k,
                      .columns = data_of<int>(listed)},
           stream);
    // As unsigned numbers, the -1s sort last.
    std::vector<unsigned> columns = to_host<unsigned>(listed, stream);
    expected_.assign(indices_.bytes() / sizeof(int), kIndexPoison);
    for (Index row = 0; row < rows(); ++row) {
      const auto own = std::span(columns).subspan(row * descriptor_.top_k, descriptor_.top_k);
      std::ranges::sort(own);
      std::ranges::transform(own, &expected_[kMargin + row * index_layout_.group_stride],
                             [&](int column) {
                               if (!paged_ || column < 0) return column;
                               return slot_of(row / descriptor_.heads, column);
                             });
    }
  }

  Descriptor descriptor_;
  TopKWorkload workload_;
  int columns_;
  Kernel draw_, list_;
  Strided score_layout_, index_layout_;
  DeviceBuffer scores_, indices_;
  TensorView scores_view_, indices_view_;
  UploadedTensor lens_;
  std::optional<PagedRequests> paged_;
  kiln_top_k_args args_{};

  std::vector<int> row_lens_;
  DeviceBuffer device_row_lens_;
  std::vector<int> expected_;  // all of the buffer; empty until it is solved
};

}  // namespace

TopKWorkload parse_top_k_workload(const Json& workload) {
  const int tokens = parse_tokens(workload, "top_k workload");
  const Json options = workload.value("options", Json::object());
  const Fields fields(options, "top_k workload's options",
                      {"columns", "scores", "ragged", "strided"});
  // In the order of ScoreKind.
  const Fields::Names kinds = {"normal", "ties", "equal", "rising", "bursts", "special", "masked"};
  return {.tokens = tokens,
          .columns = fields.integer("columns", {.min = -1, .max = 1 << 24}, -1),
          .scores = static_cast<ScoreKind>(
              std::ranges::find(kinds, fields.choice("scores", kinds)) - kinds.begin()),
          .ragged = fields.boolean("ragged", false),
          .strided = fields.boolean("strided", false)};
}

std::vector<Json> top_k_edge_workloads(const Descriptor& descriptor) {
  const int columns = 9 * descriptor.top_k + 3001;
  std::vector<Json> workloads = {
      token_workload("no-tokens", 0),
      token_workload("no-columns", 2, {{"columns", 0}}),
      token_workload("1-column", 1, {{"columns", 1}}),
      token_workload("top_k-columns", 3, {{"columns", descriptor.top_k}}),
      token_workload("one-more-column", 3, {{"columns", descriptor.top_k + 1}}),
      token_workload("long", 2, {{"columns", 140001}}),
      token_workload("long-ties", 2, {{"columns", 140001}, {"scores", "ties"}}),
      token_workload("stage-full-of-equals", 1, {{"columns", 131072}, {"scores", "equal"}}),
      token_workload("ragged", 70, {{"columns", columns}, {"ragged", true}, {"strided", true}}),
      token_workload("bursts", 70, {{"columns", 3 * columns}, {"scores", "bursts"}})};
  for (const char* kind : {"ties", "equal", "rising", "special", "masked"}) {
    workloads.push_back(
        token_workload(kind, 24, {{"columns", columns}, {"scores", kind}, {"ragged", true}}));
  }
  return workloads;
}

std::vector<KernelSpec> top_k_kernels() {
  return {kernel_spec("draw_scores", ElementType::kBf16),
          kernel_spec("list_top_k", ElementType::kBf16)};
}

std::unique_ptr<Problem> make_top_k_problem(const Descriptor& descriptor,
                                            const TopKWorkload& workload,
                                            const KernelLoader& load) {
  return std::make_unique<TopKProblem>(descriptor, workload, load);
}

}  // namespace kiln::reference
