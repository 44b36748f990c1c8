#include "reference/mla_batch.h"

#include <algorithm>
#include <array>
#include <limits>

#include "reference/device.h"
#include "reference/mla_uncast.cuh"

namespace kiln::reference {
namespace {

struct RowBytes {
  Index latent;
  Index scales;
  Index rope;

  [[nodiscard]] Index total() const { return latent + scales + rope; }
};

RowBytes row_bytes(const mla::Descriptor& descriptor) {
  const Index scales =
      descriptor.exponent_scales() ? kMlaExponentBytes : kMlaScaleGroups * Index{sizeof(float)};
  return {descriptor.latent_dim * bytes_of(descriptor.kv_format),
          descriptor.group_scales ? scales : 0, kMlaRopeDim * bytes_of(descriptor.rope_format())};
}

Index whole_vectors(Index bytes) { return (bytes + 15) / 16 * 16; }

// Distinct slots in random order, one from each of `count` equal runs of the range.
std::vector<int> draw_slots(const std::vector<int>& key_slots, KeyRange range, Index count,
                            std::mt19937_64& random) {
  const Index keys = range.end - range.begin;
  std::vector<int> slots(count);
  for (Index i = 0; i < count; ++i) {
    std::uniform_int_distribution<Index> run(i * keys / count, (i + 1) * keys / count - 1);
    slots[i] = key_slots[range.begin + run(random)];
  }
  std::ranges::shuffle(slots, random);
  return slots;
}

// Pads a token's slots to a list of `length` with entries that the kernels must skip.
void append_list(SlotLists& lists, std::vector<int> row, Index length, const MlaPages& pages,
                 bool awkward, std::mt19937_64& random) {
  const std::array<int, 4> skipped = {-1, static_cast<int>(pages.count * pages.slots),
                                      std::numeric_limits<int>::max(),
                                      std::numeric_limits<int>::min()};
  while (std::ssize(row) < length) row.push_back(awkward ? skipped.at(random() % 4) : -1);
  if (awkward) std::ranges::shuffle(row, random);
  row.resize(lists.stride, 0);  // slot 0 holds NaN
  lists.entries.insert(lists.entries.end(), row.begin(), row.end());
}

// The extra cache's slots for the last keys of a range. It takes keys as they are first listed.
class ExtraWindow {
 public:
  explicit ExtraWindow(MlaBatch& batch) : batch_(batch), slot_of_key_(batch.key_slots.size(), 0) {}

  std::vector<int> slots(KeyRange range, Index count) {
    std::vector<int> listed;
    for (Index key = std::max(range.begin, range.end - count); key < range.end; ++key) {
      if (slot_of_key_[key] == 0) {
        slot_of_key_[key] = static_cast<int>(batch_.extra_slots.size()) + 1;
        batch_.extra_slots.push_back(slot_of_key_[key]);
        batch_.extra_positions.push_back(batch_.placed.keys[key].position);
      }
      listed.push_back(slot_of_key_[key]);
    }
    return listed;
  }

 private:
  MlaBatch& batch_;
  std::vector<int> slot_of_key_;
};

// Out of range where clamping gives the same.
int awkward_length(Index length, Index top_k) {
  return static_cast<int>(length == 0 ? -3 : length == top_k ? top_k + 70 : length);
}

void select_keys(const mla::Descriptor& descriptor, const MlaWorkload& workload, const KvPool& pool,
                 MlaBatch& batch, std::mt19937_64& random) {
  const bool awkward = workload.awkward_indices;
  const Index tokens = workload.limits().max_tokens;
  const Index top_k = descriptor.top_k;
  const MlaPages extra_pages = mla_extra_pages(descriptor, workload, pool);
  batch.indices.stride = top_k + (awkward ? 3 : 0);
  batch.extra_indices.stride = descriptor.extra_top_k + (awkward ? 5 : 0);
  ExtraWindow window(batch);
  for (Index token = 0; token < tokens; ++token) {
    const bool left_empty = awkward && token % 5 == 2;
    const bool lists = token < std::ssize(batch.placed.visible) && !left_empty;
    const KeyRange range = lists ? batch.placed.visible[token] : KeyRange{};
    const Index room = awkward ? top_k - top_k * (token % 4) / 4 : top_k;
    const std::vector<int> row =
        draw_slots(batch.key_slots, range, std::min(room, range.end - range.begin), random);
    const std::vector<int> extra_row = window.slots(range, descriptor.extra_top_k);

    const Index begin = std::ssize(batch.seen_slots);
    batch.seen_slots.insert(batch.seen_slots.end(), row.begin(), row.end());
    for (const int slot : extra_row) batch.seen_slots.push_back(~slot);
    batch.visible.push_back({begin, std::ssize(batch.seen_slots)});

    Index length = top_k;
    if (descriptor.top_k_lens) {
      length = awkward && lists ? room : std::ssize(row);
      batch.top_k_lens.push_back(awkward ? awkward_length(length, top_k)
                                         : static_cast<int>(length));
    }
    append_list(batch.indices, row, length, mla_pages(descriptor, pool), awkward, random);
    append_list(batch.extra_indices, extra_row, descriptor.extra_top_k, extra_pages, awkward,
                random);
  }
}

}  // namespace

KvPool mla_pool(const mla::Descriptor& descriptor, const MlaWorkload& workload) {
  return {{.q_heads = descriptor.q_heads,
           .kv_heads = 1,
           .head_dim = descriptor.latent_dim,
           .value_dim = descriptor.latent_dim,
           .page_size = descriptor.page_size,
           .causal = descriptor.causal || descriptor.sparse()},
          {.requests = workload.requests,
           .int64_table = workload.int64_table,
           .kv_gaps = true,
           .far = workload.far,
           .padded_tokens = workload.padded_tokens,
           .spare_kv = workload.spare_kv}};
}

MlaPages mla_pages(const mla::Descriptor& descriptor, const KvPool& pool) {
  return {pool.pages(), pool.slots_per_page(), descriptor.page_size == 0};
}

MlaPages mla_extra_pages(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                         const KvPool& pool) {
  const Limits limits = workload.limits();
  const Index slots =
      1 + std::min(pool.pages() * pool.slots_per_page(),
                   Index{limits.max_tokens + limits.max_requests * descriptor.extra_top_k});
  const Index page_size = descriptor.extra_page_size;
  if (page_size == 0) return {1, slots, true};
  return {(slots + page_size - 1) / page_size, page_size, false};
}

MlaBatch place_mla_batch(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                         const KvPool& pool, const std::vector<Request>& requests,
                         std::mt19937_64& random) {
  MlaBatch batch{.placed = pool.place(requests, random)};
  for (const PlacedKey& key : batch.placed.keys) {
    batch.key_slots.push_back(key.page * descriptor.page_size + key.slot);
  }
  if (descriptor.sparse()) {
    select_keys(descriptor, workload, pool, batch, random);
  } else {
    batch.seen_slots = batch.key_slots;
    for (const KeyRange& range : batch.placed.visible) {
      batch.visible.push_back({range.begin, range.end});
    }
  }
  return batch;
}

MlaCacheLayout mla_cache_layout(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                                const MlaPages& pages) {
  const RowBytes row = row_bytes(descriptor);
  const Index slots = pages.slots;
  MlaCacheLayout layout;
  if (workload.kv_layout == "fused" && descriptor.exponent_scales()) {
    // A page's exponents follow its rows, which they would put out of alignment.
    const Index page = whole_vectors(slots * row.total());
    const Index values = row.latent + row.rope;
    return {.latent = {0, page, values, slots},
            .rope = {row.latent, page, values, slots},
            .scales = {slots * values, page, row.scales, slots},
            .bytes = pages.count * page};
  }
  if (workload.kv_layout == "fused") {
    const auto part = [&](Index first) {
      return CachePart{first, slots * row.total(), row.total(), slots};
    };
    return {.latent = part(0),
            .rope = part(row.latent + row.scales),
            .scales = part(row.latent),
            .bytes = pages.count * slots * row.total()};
  }
  const auto append = [&](Index bytes) {
    constexpr Index kPageGap = 48;
    const CachePart part{layout.bytes, whole_vectors(slots * bytes) + kPageGap, bytes, slots};
    layout.bytes += pages.count * part.page_stride;
    return part;
  };
  layout.rope = append(row.rope);
  layout.scales = append(row.scales);
  layout.latent = append(row.latent);
  return layout;
}

Work mla_work(const mla::Descriptor& descriptor, const MlaBatch& batch) {
  Index pairs = 0;
  for (const SlotRange& range : batch.visible) pairs += range.end - range.begin;
  Index keys = std::ssize(batch.extra_slots);
  for (const Request& request : batch.placed.requests) keys += request.q > 0 ? request.kv : 0;

  const Index tokens = std::ssize(batch.visible);
  const Index row_dims =
      descriptor.latent_dim + kMlaRopeDim + kMlaValueDim;  // a query and its output
  const Index saved_by_cast = descriptor.fp8_out() ? kMlaValueDim - kMlaOutGroups : 0;
  const Index entries =
      descriptor.top_k_lens ? pairs : tokens * (descriptor.top_k + descriptor.extra_top_k);
  const Index bytes =
      std::min(keys, pairs) * row_bytes(descriptor).total() +
      tokens * descriptor.q_heads * (row_dims * Index{sizeof(Bits)} - saved_by_cast) +
      entries * Index{sizeof(int)};
  return {.bytes = static_cast<double>(bytes),
          .flops = 2.0 * static_cast<double>(pairs * descriptor.q_heads * row_dims)};
}

}  // namespace kiln::reference
