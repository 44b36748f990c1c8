// The sparse prefill's arguments and workspace records, shared by host and device.
//
// A choice is one place in a token's list of blocks under one KV head. Among that head's, it has
// the number token * top_k + place.
#pragma once

#include "attention/params.h"

namespace kiln::sparse_prefill {

// The choices of one block of one request. Each KV head has a hash table of these, so that the
// workspace need not grow with the requests' lengths.
struct alignas(16) Bin {
  unsigned long long name;  // 0: unused
  int count;
  int first;  // in the head's sorted choices
};

constexpr int kBinsPerChoice = 2;

struct alignas(8) Seat {
  int bin;  // negative if the token sees no key of the block
  int rank;
};

// What a block of the attending kernel takes at a time: one block of keys, and some of its choices.
struct alignas(16) Item {
  int first;
  int count;
  int source;  // as in a Request
  int first_key;
  int keys;
  int token_to_keys;  // a token sees token + token_to_keys of the keys, or all
};

struct HeadCounts {
  int choices;
  int items;
};

// Of one choice and query head.
struct alignas(8) PartialSoftmax {
  float maximum;      // in base 2
  float denominator;  // 0: there is no partial row
};

// Of the sweeping kernel: the query heads of a block, and the tiles of K or V in its ring.
constexpr int kSweepRows = 16;
constexpr int kSweepTiles = 3;

enum class Pass : int { kClear, kCount, kAllot, kSort };

struct Params {
  attention::Batch batch;
  attention::HeadTensor q;
  attention::HeadTensor k;
  attention::HeadTensor v;
  attention::HeadTensor out;
  attention::HeadTensor lse;  // data may be null
  attention::HeadTensor selected_blocks;
  int selected_count;
  float scale_log2;

  // Only for two phases.
  Pass pass;    // of the inverting kernel
  int choices;  // of each KV head
  unsigned* tickets_claimed;
  HeadCounts* counts;         // [kv_heads]
  Bin* bins;                  // [kv_heads, choices * kBinsPerChoice]
  Seat* seats;                // [kv_heads, choices]
  int* sorted_choices;        // [kv_heads, choices]
  Item* items;                // [kv_heads, choices]
  PartialSoftmax* softmaxes;  // [choices, q_heads]
  unsigned short* partials;   // [choices, q_heads, head_dim], each normalised
};

}  // namespace kiln::sparse_prefill
