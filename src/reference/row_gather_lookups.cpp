#include "reference/row_gather_lookups.h"

#include <numeric>

namespace kiln::reference {
namespace {

constexpr int kVocabulary = 248320;
constexpr int kPadToken = 248044;

}  // namespace

Lookups::Lookups(const row_gather::Descriptor& descriptor, RowGatherWorkload workload,
                 Index indices)
    : descriptor_(descriptor),
      workload_(std::move(workload)),
      indices_(indices),
      hash_{.pad_token = kPadToken, .stop_at_pad = workload_.tokens % 2 == 0} {}

Lookups::Ids Lookups::redraw(std::mt19937_64& random, CUstream stream) {
  return descriptor_.ngram == 0 ? draw_indices(random, stream) : draw_ngrams(random, stream);
}

void Lookups::describe(kiln_row_gather_args& args) const {
  args.indices = given_indices_.get();
  args.token_ids = token_ids_.get();
  args.history = history_.get();
  args.q_starts = q_starts_.get();
  args.multipliers = multipliers_.get();
  args.head_sizes = head_sizes_.get();
  args.head_offsets = head_offsets_.get();
  args.pad_token = hash_.pad_token;
  args.stop_at_pad = hash_.stop_at_pad ? 1 : 0;
}

Lookups::Ids Lookups::draw_indices(std::mt19937_64& random, CUstream stream) {
  const std::int64_t aliased = workload_.strided ? (std::int64_t{1} << 32) + indices_ / 2 : -7;
  // A ragged workload's shard is the middle third.
  const std::int64_t edges[] = {
      -1, aliased, indices_ / 3 - 1, indices_ / 3, indices_ / 3 * 2 - 1, indices_ / 3 * 2};
  Ids indices(Index{workload_.tokens} * descriptor_.heads);
  for (std::int64_t& index : indices) {
    index = static_cast<std::int64_t>(random() % std::max<Index>(indices_, 1));
    if (workload_.ragged && random() % 4 == 0) index = edges[random() % std::size(edges)];
  }
  install(given_indices_, indices, {workload_.tokens, descriptor_.heads}, stream);
  return indices;
}

Lookups::Ids Lookups::draw_ngrams(std::mt19937_64& random, CUstream stream) {
  draw_hash(random, stream);
  const std::vector<int> starts = draw_starts(random, stream);
  const Index requests = std::ssize(starts) - 1;
  const Index remembered = workload_.history ? descriptor_.ngram - 1 : 0;
  const Ids tokens = draw_tokens(workload_.tokens, random);
  const Ids history = draw_tokens(requests * remembered, random);
  install(token_ids_, tokens, {workload_.tokens}, stream);
  if (workload_.history) install(history_, history, {requests, remembered}, stream);

  Ids indices(Index{workload_.tokens} * descriptor_.heads, -1);
  for (Index request = 0; request < requests; ++request) {
    Ids had(history.begin() + request * remembered, history.begin() + (request + 1) * remembered);
    for (Index token = starts[request]; token < starts[request + 1]; ++token) {
      had.push_back(tokens[token]);
      std::ranges::copy(hash_.indices(had), &indices[token * descriptor_.heads]);
    }
  }
  return indices;
}

void Lookups::draw_hash(std::mt19937_64& random, CUstream stream) {
  // A checkpoint's products stay under 2^63. A ragged workload's wrap.
  const std::uint64_t bound = workload_.ragged ? ~0ULL : (1ULL << 63) / kVocabulary;
  hash_.multipliers.resize(descriptor_.ngram);
  for (std::int64_t& each : hash_.multipliers)
    each = static_cast<std::int64_t>(random() % bound | 1);
  hash_.head_sizes.clear();
  hash_.head_offsets.clear();
  const Index share = indices_ / descriptor_.heads;
  for (int head = 0; head < descriptor_.heads; ++head) {
    const bool empty = workload_.ragged && head % 3 == 1 && random() % 4 == 0;
    hash_.head_sizes.push_back(empty ? -(head % 2) : share - head % 7);
    hash_.head_offsets.push_back(head * share);
  }
  multipliers_.assign(hash_.multipliers, stream);
  head_sizes_.assign(hash_.head_sizes, stream);
  head_offsets_.assign(hash_.head_offsets, stream);
}

std::vector<int> Lookups::draw_starts(std::mt19937_64& random, CUstream stream) {
  std::vector<int> starts((workload_.requests < 0 ? workload_.tokens : workload_.requests) + 1);
  if (workload_.requests < 0) {
    std::iota(starts.begin(), starts.end(), 0);
    return starts;
  }
  for (int& start : starts) start = static_cast<int>(random() % (workload_.tokens + 1));
  std::ranges::sort(starts);
  if (!workload_.ragged) {
    starts.back() = workload_.tokens;
    starts.front() = 0;
  }
  q_starts_.assign(starts, stream);
  return starts;
}

Lookups::Ids Lookups::draw_tokens(Index count, std::mt19937_64& random) const {
  Ids tokens(count);
  for (std::int64_t& token : tokens) {
    token = static_cast<std::int64_t>(random() % kVocabulary);
    if (workload_.ragged && random() % 4 == 0) token = random() % 2 == 0 ? -1 : kPadToken;
  }
  return tokens;
}

void Lookups::install(UploadedTensor& tensor, const Ids& values, const Ids& shape,
                      CUstream stream) const {
  if (!workload_.strided) {
    tensor.assign(HostTensor<int>{{values.begin(), values.end()}, shape}, stream);
    return;
  }
  Ids spaced(2 * values.size(), 5);
  for (std::size_t i = 0; i < values.size(); ++i) spaced[2 * i] = values[i];
  const Ids strides = shape.size() == 1 ? Ids{2} : Ids{2 * shape[1], 2};
  tensor.assign(HostTensor<std::int64_t>{spaced, shape, strides}, stream);
}

}  // namespace kiln::reference
