#include "reference/attention_masks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace kiln::reference {
namespace {

constexpr Index kWordBits = 32;

bool one_in(unsigned odds, std::mt19937_64& random) { return random() % odds == 0; }

Index draw_below(Index limit, std::mt19937_64& random) {
  return static_cast<Index>(random() % static_cast<std::uint64_t>(limit));
}

bool has_bit(const int* words, Index bit) {
  return (static_cast<unsigned>(words[bit / kWordBits]) >> bit % kWordBits & 1U) != 0;
}

void set_bit(int* words, Index bit, bool value) {
  if (has_bit(words, bit) != value)
    words[bit / kWordBits] ^= static_cast<int>(1U << bit % kWordBits);
}

// Distinct blocks below `blocks` in no order, and then -1: steps that are coprime to `blocks` visit
// each once.
void draw_distinct(std::span<int> row, Index blocks, std::mt19937_64& random) {
  std::ranges::fill(row, -1);
  if (blocks == 0) return;
  Index step = 1 + draw_below(blocks, random);
  while (std::gcd(step, blocks) != 1) ++step;
  const Index first = draw_below(blocks, random);
  for (Index i = 0; i < std::min<Index>(blocks, std::ssize(row)); ++i) {
    row[i] = static_cast<int>((first + i * step) % blocks);
  }
}

void make_awkward(std::span<int> row, std::mt19937_64& random) {
  if (row.empty()) return;
  const bool empty = one_in(12, random);
  for (int& block : row) {
    if (empty || one_in(8, random))
      block = one_in(4, random) ? std::numeric_limits<int>::min() : -1;
  }
  // Its first key overflows an int.
  if (one_in(6, random)) row[draw_below(std::ssize(row), random)] = std::numeric_limits<int>::max();
  std::ranges::rotate(row, row.begin() + draw_below(std::ssize(row), random));
}

}  // namespace

std::vector<Query> list_queries(const PlacedBatch& batch, int tree_words) {
  std::vector<Query> queries;
  queries.reserve(batch.visible.size());
  for (int r = 0; r < std::ssize(batch.requests); ++r) {
    const Request request = batch.requests[r];
    const Index first_new_key = batch.position_zeros[r] + request.kv - request.q;
    for (int query = 0; query < request.q; ++query) {
      queries.push_back({.visible = batch.visible[batch.q_starts[r] + query],
                         .position_zero = batch.position_zeros[r],
                         .own_key = first_new_key + query,
                         .first_new_key = first_new_key,
                         .request = r,
                         .q_len = request.q,
                         .kv_len = request.kv,
                         .in_tree = request.q <= kWordBits * tree_words});
    }
  }
  return queries;
}

HostTensor<int> draw_trees(const AttentionWorkload& workload, const PlacedBatch& batch,
                           std::mt19937_64& random) {
  const Index tokens = workload.limits().max_tokens;
  const Index words = workload.tree_words;
  const Index stride = words + (workload.awkward_masks ? 1 : 0);
  HostTensor<int> mask{std::vector<int>(tokens * stride), {tokens, words}, {stride, 1}};
  for (int& word : mask.values) word = static_cast<int>(random());

  for (Index r = 0; r < std::ssize(batch.requests); ++r) {
    if (batch.requests[r].q > kWordBits * words) continue;
    int* rows = mask.values.data() + batch.q_starts[r] * stride;
    for (Index node = 0; node < batch.requests[r].q; ++node) {
      const Index parent = draw_below(node + 1, random) - 1;  // -1: a root
      for (Index bit = 0; bit < node; ++bit) {
        set_bit(rows + node * stride, bit, bit <= parent && has_bit(rows + parent * stride, bit));
      }
      set_bit(rows + node * stride, node, !(workload.awkward_masks && one_in(8, random)));
    }
  }
  return mask;
}

HostTensor<int> draw_selection(const attention::Descriptor& descriptor,
                               const AttentionWorkload& workload, const PlacedBatch& batch,
                               std::mt19937_64& random) {
  const Index tokens = workload.limits().max_tokens;
  const Index count = workload.selected_blocks;
  const Index lists = workload.shared_selection ? 1 : descriptor.kv_heads;
  const Index list_stride = count + (workload.awkward_masks ? 3 : 0);
  HostTensor<int> selection{std::vector<int>(tokens * lists * list_stride),
                            {tokens, descriptor.kv_heads, count},
                            {lists * list_stride, workload.shared_selection ? 0 : list_stride, 1}};

  const auto blocks_of = [&](Index keys) {
    return (keys + descriptor.sparse_block - 1) / descriptor.sparse_block;
  };
  int* next_list = selection.values.data();
  for (const Request& request : batch.requests) {
    for (int query = 0; query < request.q; ++query) {
      const Index blocks = workload.awkward_masks
                               ? blocks_of(request.kv) + 1
                               : blocks_of(visible_keys(descriptor, request, query).end);
      for (Index list = 0; list < lists; ++list, next_list += list_stride) {
        const std::span<int> row(next_list, count);
        draw_distinct(row, blocks, random);
        if (workload.awkward_masks) {
          make_awkward(row, random);
        } else {
          std::sort(row.begin(), std::ranges::find(row, -1));  // as top_k lists them
        }
      }
    }
  }
  return selection;
}

std::vector<float> draw_sinks(int heads, const AttentionWorkload& workload,
                              std::mt19937_64& random) {
  // From negligible beside one key to the weight of a few thousand.
  std::uniform_real_distribution<float> logit(-3, 8);
  std::vector<float> sinks(heads);
  for (int head = 0; head < heads; ++head) {
    // An ordinary sink would hide very negative logits from the output.
    sinks[head] = workload.logits == "negative" && head % 2 == 0 ? -1e6F : logit(random);
  }
  return sinks;
}

std::vector<float> alibi_slopes(int heads) {
  std::vector<float> slopes(heads);
  for (int head = 0; head < heads; ++head) {
    slopes[head] = static_cast<float>(std::exp2(-8.0 * (head + 1) / heads));
  }
  return slopes;
}

}  // namespace kiln::reference
