// The hash of a token and those before it.
#pragma once

#include "common/integer_matrix.cuh"
#include "common/state_batch.cuh"
#include "row_gather/params.h"

// -1 where there is none.
template <int kLongest>
KILN_DEVICE i64 ngram_index(const kiln::row_gather::Ngrams& ngrams, int token, int head) {
  if (ngrams.batch.requests == 0) return -1;
  const i64 size = ngrams.head_sizes[head];
  const i64 offset = ngrams.head_offsets[head];
  const StateRequest request = request_near(ngrams.batch, token);

  // All loads come before any use, so that they share one round trip.
  i64 ids[kLongest];
  u64 multipliers[kLongest];
#pragma unroll
  for (int back = 0; back < kLongest; ++back) {
    const int position = token - back - request.begin;
    ids[back] = -1;
    if (position >= 0) {
      ids[back] = load_integer(ngrams.token_ids, token - back);
    } else if (token >= request.begin && ngrams.history.data != nullptr) {
      ids[back] = load_integer(ngrams.history, request.slot, kLongest - 1 + position);
    }
    multipliers[back] = ngrams.multipliers[back];
  }

  const int length = 2 + head / (kHeads / (kLongest - 1));
  u64 mixed = 0;
  bool ended = false;
#pragma unroll
  for (int back = 0; back < kLongest; ++back) {
    ended |= ids[back] < 0 || (back > 0 && ngrams.stop_at_pad && ids[back] == ngrams.pad_token);
    if (back < length) mixed ^= u64(ended ? ngrams.pad_token : ids[back]) * multipliers[back];
  }
  if (token < request.begin || token >= request.end || size <= 0) return -1;
  return offset + mixed % size;
}
