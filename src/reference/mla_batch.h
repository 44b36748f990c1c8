// Plays the engine for MLA: which slots hold keys, and which each query sees. Needs no GPU.
#pragma once

#include <random>
#include <vector>

#include "reference/attention_batch.h"
#include "reference/mla.cuh"
#include "reference/mla_workload.h"

namespace kiln::reference {

// An MLA cache has the pages of attention with one KV head. Flat slots count as one page.
KvPool mla_pool(const mla::Descriptor& descriptor, const MlaWorkload& workload);

// Flat slots count as one page.
struct MlaPages {
  Index count = 0;
  Index slots = 0;  // in each
  bool flat = false;
};

MlaPages mla_pages(const mla::Descriptor& descriptor, const KvPool& pool);

// Of the extra cache, which holds only the keys that some query lists.
MlaPages mla_extra_pages(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                         const KvPool& pool);

struct SlotLists {
  std::vector<int> entries;  // [tokens, stride]
  Index stride = 0;
};

struct MlaBatch {
  PlacedBatch placed;
  std::vector<int> key_slots;      // of placed.keys
  std::vector<int> seen_slots;     // the list that `visible` indexes; see MlaParams::slots
  std::vector<SlotRange> visible;  // for each token that gets an output
  // Sparse only.
  SlotLists indices;
  std::vector<int> top_k_lens;
  SlotLists extra_indices;
  std::vector<int> extra_slots;      // that hold keys
  std::vector<int> extra_positions;  // of those keys
};

MlaBatch place_mla_batch(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                         const KvPool& pool, const std::vector<Request>& requests,
                         std::mt19937_64& random);

// The parts of a cache row lie in one buffer of `bytes`.
struct MlaCacheLayout {
  CachePart latent;
  CachePart rope;
  CachePart scales;
  Index bytes = 0;
};

MlaCacheLayout mla_cache_layout(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                                const MlaPages& pages);

Work mla_work(const mla::Descriptor& descriptor, const MlaBatch& batch);

}  // namespace kiln::reference
