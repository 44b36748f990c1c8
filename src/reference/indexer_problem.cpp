#include "reference/indexer_problem.h"

#include <fmt/format.h>
#include <kiln/sparse.h>

#include <bit>

#include "descriptor/fields.h"
#include "ops/resources.h"
#include "reference/attention_inputs.h"
#include "reference/compare.cuh"
#include "reference/fp8_rate.h"
#include "reference/indexer.cuh"
#include "reference/output.h"
#include "reference/paged_requests.h"

namespace kiln::reference {
namespace {

using indexer::Descriptor;

// Relative to the product of the vectors' lengths, of which a typical score is a tenth. Hopper sums
// FP8 products in fewer bits than a float has.
constexpr double kTolerance = 2e-6;
constexpr double kFp8Tolerance = 1e-3;
constexpr double kMostCheckedProducts = 0x1p33;
constexpr Index kJudgingThreads = 1 << 17;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class IndexerProblem final : public Problem {
 public:
  IndexerProblem(const Descriptor& descriptor, const IndexerWorkload& workload,
                 const KernelLoader& load)
      : descriptor_(descriptor),
        workload_(workload),
        tokens_(workload.limits().max_tokens),
        fill_(load(indexer_kernels(descriptor)[0])),
        judge_(load(indexer_kernels(descriptor)[1])),
        paged_(descriptor.page_size * descriptor.key_tokens, workload.batch),
        q_layout_(layout(tokens_, descriptor.q_heads, descriptor.head_dim)),
        k_layout_(layout(paged_.pool().pages(), descriptor.page_size, descriptor.head_dim)),
        score_layout_(layout(tokens_, descriptor.score_heads(), columns())),
        q_(allocate<Byte>(end_of(q_layout_) * bytes_of(descriptor.kv_format))),
        k_(allocate<Byte>(end_of(k_layout_) * bytes_of(descriptor.kv_format))),
        scores_(allocate<float>(tokens_ * score_layout_.row_stride)),
        lens_(allocate<int>(tokens_ + 1)),
        q_view_(view_of(q_, dtype_of(descriptor.kv_format, descriptor.dtype), q_layout_)),
        k_view_(view_of(k_, dtype_of(descriptor.kv_format, descriptor.dtype), k_layout_)),
        scores_view_(view_of(scores_, kFloat32, score_layout_)),
        lens_view_(lens_.data(), current_device(), kInt32, {tokens_}) {
    const OwnedStream stream;
    std::mt19937_64 random(0);
    poison_outputs(stream.handle());
    install(workload.batch.requests, random, stream.handle());
    args_ = {.size = sizeof args_,
             .q = q_view_.get(),
             .k = k_view_.get(),
             .k_scale = k_scale_.get(),
             .weights = weights_.get(),
             .q_starts = paged_.q_starts(),
             .kv_lens = paged_.kv_lens(),
             .block_table = paged_.block_table(),
             .scores = scores_view_.get(),
             .lens = lens_view_.get()};
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const int key_bytes = descriptor_.row_bytes() + (descriptor_.fp8() ? 4 : 0);
    Work work{.flops = 2 * products() * (descriptor_.fp8() ? kFp8FlopWeight : 1)};
    for (const IndexQuery& query : queries_) {
      work.bytes += descriptor_.q_heads * descriptor_.row_bytes() +
                    4.0 * descriptor_.score_heads() * query.columns;
    }
    work.bytes += static_cast<double>(keys_.bytes()) / sizeof(IndexKey) * key_bytes;
    return work;
  }

  void poison_outputs(CUstream stream) override {
    scores_.fill(kPoisonByte, stream);
    lens_.fill(kPoisonByte, stream);
  }

  Verdict verify(CUstream stream) override {
    Verdict verdict{.passed = true};
    verify_lens(stream, verdict);
    verify_scores(stream, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937_64 random(seed);
    install(paged_.pool().draw_requests(random), random, stream);
  }

 private:
  [[nodiscard]] Index columns() const {
    if (workload_.columns > 0) return workload_.columns;
    const Index keys = paged_.pool().max_pages() * descriptor_.page_size;
    return ceil_div<Index>(keys, descriptor_.column_keys()) + (descriptor_.open_block ? 1 : 0);
  }

  [[nodiscard]] Strided layout(Index rows, Index groups, Index width) const {
    const Index stride =
        round_up<Index>(std::max<Index>(width, 1), 16) + (workload_.strided ? 16 : 0);
    return {rows, groups, width, groups * stride, stride};
  }

  [[nodiscard]] double products() const {
    double keys = 0;
    for (const IndexQuery& query : queries_) keys += query.keys;
    return keys * descriptor_.q_heads * descriptor_.head_dim;
  }

  void install(const std::vector<Request>& requests, std::mt19937_64& random, CUstream stream) {
    paged_.install(requests, random, stream);
    list_queries();
    q_.fill(kPoisonByte, stream);
    fill_rows(fill_, q_, q_layout_, leading_rows(q_layout_, paged_.batch().q_starts.back()),
              {.seed = random(), .format = descriptor_.kv_format}, stream);
    install_keys(random, stream);
    install_weights(random, stream);
  }

  void list_queries() {
    queries_.clear();
    Index first_key = 0;
    for (const Request& request : paged_.batch().requests) {
      for (int query = 0; query < request.q; ++query) {
        const int tokens_seen = std::max(0, request.kv - request.q + query + 1);
        const int pooled = tokens_seen / descriptor_.key_tokens;
        const int room = static_cast<int>(columns());
        const int keys = std::min(pooled, room * descriptor_.column_keys());
        const int blocks = ceil_div(keys, descriptor_.column_keys());
        const bool open = descriptor_.open_block && tokens_seen > 0 && pooled < room;
        queries_.push_back({.first_key = first_key,
                            .keys = keys,
                            .scored = std::max(0, blocks - descriptor_.local_blocks),
                            .columns = blocks + (open ? 1 : 0)});
      }
      first_key += request.kv / descriptor_.key_tokens;
    }
    queries_.resize(tokens_);
  }

  void install_keys(std::mt19937_64& random, CUstream stream) {
    const Index page_stride = descriptor_.page_size + (workload_.strided ? 3 : 0);
    HostTensor<float> scales{std::vector(k_layout_.rows * page_stride, kNan),
                             {k_layout_.rows, descriptor_.page_size},
                             {page_stride, 1}};
    std::uniform_real_distribution<float> draw_scale(0.25F, 4);
    std::vector<IndexKey> keys;
    std::vector<FillRow> filled;
    for (const PlacedKey& token : paged_.batch().keys) {
      if ((token.position + 1) % descriptor_.key_tokens != 0) continue;
      const int slot = token.slot / descriptor_.key_tokens;
      const bool nan = workload_.nan_keys && random() % 200 == 0;
      IndexKey& key = keys.emplace_back(IndexKey{.offset = k_layout_.offset(token.page, slot)});
      if (descriptor_.fp8()) key.scale = nan ? kNan : draw_scale(random);
      scales.values[token.page * page_stride + slot] = key.scale;
      if (descriptor_.fp8() || !nan) filled.push_back({key.offset});
    }
    keys_ = to_device(keys, stream);
    if (descriptor_.fp8()) k_scale_.assign(scales, stream);
    k_.fill(kPoisonByte, stream);
    fill_rows(fill_, k_, {.width = descriptor_.head_dim}, filled,
              {.seed = random(), .format = descriptor_.kv_format}, stream);
  }

  void install_weights(std::mt19937_64& random, CUstream stream) {
    const Index heads = descriptor_.q_heads;
    std::vector<float> compact(tokens_ * heads, 1);
    if (workload_.weights && !descriptor_.by_block()) {
      HostTensor<float> given{compact, {tokens_, heads}, {heads, 1}};
      if (workload_.strided) given.strides = {1, tokens_};
      for (Index i = 0; i < std::ssize(compact); ++i) {
        compact[i] = normal(random());
        given.values[i / heads * given.strides[0] + i % heads * given.strides[1]] = compact[i];
      }
      weights_.assign(given, stream);
    }
    compact_weights_ = to_device(compact, stream);
  }

  void verify_lens(CUstream stream, Verdict& verdict) const {
    const std::vector<int> lens = to_host<int>(lens_, stream);
    Faults faults;
    for (Index token = 0; token <= tokens_; ++token) {
      const int expected = token < tokens_ ? queries_[token].columns : -1;  // poison
      if (lens[token] == expected) continue;
      faults.add(
          [&] { return fmt::format("token {}: {}, expected {}", token, lens[token], expected); });
    }
    faults.report("lens are wrong", verdict);
  }

  void verify_scores(CUstream stream, Verdict& verdict) const {
    const Index rows = tokens_ * score_layout_.groups;
    if (rows == 0) return;
    const Index lanes = round_up<Index>(ceil_div(kJudgingThreads, rows), 32);
    const DeviceBuffer queries = to_device(queries_, stream);
    const DeviceBuffer reports = allocate<ScoreReport>(rows * lanes);
    Strided with_gaps = score_layout_;
    with_gaps.width = with_gaps.group_stride;
    // A period longer than a lane's columns would pass whole rows over.
    const Index period = std::min(static_cast<Index>(products() / kMostCheckedProducts),
                                  std::max<Index>(score_layout_.width / lanes - 1, 0));
    launch(judge_,
           JudgeScoresParams{.threads = rows * lanes,
                             .lanes = lanes,
                             .period = period | 1,
                             .format = static_cast<int>(descriptor_.kv_format),
                             .q = q_.data(),
                             .q_layout = q_layout_,
                             .k = k_.data(),
                             .keys = data_of<IndexKey>(keys_),
                             .queries = data_of<IndexQuery>(queries),
                             .weights = data_of<float>(compact_weights_),
                             .block_keys = descriptor_.sparse_block,
                             .scores = data_of<float>(scores_),
                             .layout = with_gaps,
                             .reports = data_of<ScoreReport>(reports)},
           stream);

    const auto spelled = [](float value) {
      return std::bit_cast<int>(value) == -1 ? "poison" : fmt::format("{:.7g}", value);
    };
    Faults faults;
    const std::vector<ScoreReport> found = to_host<ScoreReport>(reports, stream);
    for (Index row = 0; row < rows; ++row) {
      const ScoreReport worst =
          std::ranges::max(std::span(found).subspan(row * lanes, lanes), {}, &ScoreReport::error);
      verdict.worst_row_error = std::max<double>(verdict.worst_row_error, worst.error);
      if (worst.error <= (descriptor_.fp8() ? kFp8Tolerance : kTolerance)) continue;
      faults.add([&] {
        const Index token = row / score_layout_.groups;
        return fmt::format("token {} ({} keys) head {}: column {} is {}, expected {}", token,
                           queries_[token].keys, row % score_layout_.groups, worst.column,
                           spelled(worst.got), spelled(worst.expected));
      });
    }
    faults.report(fmt::format("of {} rows of scores are wrong", rows), verdict);
  }

  Descriptor descriptor_;
  IndexerWorkload workload_;
  Index tokens_;
  Kernel fill_, judge_;
  PagedRequests paged_;
  Strided q_layout_, k_layout_, score_layout_;
  DeviceBuffer q_, k_, scores_, lens_;
  TensorView q_view_, k_view_, scores_view_, lens_view_;
  UploadedTensor k_scale_, weights_;
  kiln_indexer_args args_{};

  std::vector<IndexQuery> queries_;
  DeviceBuffer keys_, compact_weights_;
};

}  // namespace

IndexerWorkload parse_indexer_workload(const Json& workload) {
  constexpr Fields::Range kLengths{.min = 0, .max = 1 << 24};
  const Json options = workload.value("options", Json::object());
  const Fields fields(
      options, "indexer workload's options",
      {"int64_table", "padded_tokens", "spare_kv", "weights", "strided", "nan_keys", "columns"});
  return {
      .batch = {.requests =
                    parse_attention_workload({{"batch", workload.value("batch", Json())}}).requests,
                .int64_table = fields.boolean("int64_table", false),
                .padded_tokens = fields.integer("padded_tokens", kLengths, 0),
                .spare_kv = fields.integer("spare_kv", kLengths, 0)},
      .weights = fields.boolean("weights", true),
      .strided = fields.boolean("strided", false),
      .nan_keys = fields.boolean("nan_keys", false),
      .columns = fields.integer("columns", kLengths, 0)};
}

std::vector<Json> indexer_edge_workloads() {
  return Json::parse(R"([
    {"name": "1-key", "batch": [{"q": 1, "kv": 1}]},
    {"name": "no-requests", "batch": [], "options": {"padded_tokens": 3}},
    {"name": "no-keys", "batch": [{"q": 2, "kv": 0}]},
    {"name": "around-steps", "batch": [{"q": 1, "kv": 63}, {"q": 1, "kv": 64}, {"q": 2, "kv": 65},
      {"q": 1, "kv": 127}, {"q": 1, "kv": 128}, {"q": 3, "kv": 129}, {"q": 5, "kv": 514}]},
    {"name": "prompt", "batch": [{"q": 701, "kv": 701}], "options": {"weights": false}},
    {"name": "mixed", "batch": [{"q": 1, "kv": 9001}, {"q": 0, "kv": 77}, {"q": 150, "kv": 2500},
      {"q": 8, "kv": 3}, {"count": 5, "q": 3, "kv": 1300}],
     "options": {"strided": true, "int64_table": true, "padded_tokens": 9, "spare_kv": 500}},
    {"name": "few-mixed", "batch": [{"q": 1, "kv": 9001}, {"q": 0, "kv": 77}, {"q": 8, "kv": 3},
      {"count": 12, "q": 1, "kv": 1300}], "options": {"int64_table": true, "padded_tokens": 3}},
    {"name": "many-requests", "batch": [{"count": 700, "q": 1, "kv": 150}]},
    {"name": "long", "batch": [{"q": 9, "kv": 150001}]},
    {"name": "nan-keys", "batch": [{"q": 40, "kv": 3000}], "options": {"nan_keys": true}},
    {"name": "few-columns", "batch": [{"q": 70, "kv": 3000}, {"q": 60, "kv": 60}],
     "options": {"columns": 11}}
  ])");
}

std::vector<KernelSpec> indexer_kernels(const Descriptor& descriptor) {
  return {kernel_spec("fill", descriptor.dtype), kernel_spec("judge_scores", descriptor.dtype)};
}

std::unique_ptr<Problem> make_indexer_problem(const Descriptor& descriptor,
                                              const IndexerWorkload& workload,
                                              const KernelLoader& load) {
  return std::make_unique<IndexerProblem>(descriptor, workload, load);
}

}  // namespace kiln::reference
