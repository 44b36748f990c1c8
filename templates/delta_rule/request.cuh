// One request of the batch, and where its rows lie.
#pragma once

#include "common/state_batch.cuh"
#include "delta_rule/params.h"

using namespace kiln::delta_rule;

template <typename T, int kAxes, typename... Indices>
KILN_DEVICE i64 offset_in(const Array<T, kAxes>& array, Indices... indices) {
  i64 offset = 0;
  int axis = 0;
  ((offset += array.strides[axis++] * indices), ...);
  return offset;
}

template <typename T, int kAxes, typename... Indices>
KILN_DEVICE T* at(const Array<T, kAxes>& array, Indices... indices) {
  return array.data + offset_in(array, indices...);
}

KILN_DEVICE float to_float(Element bits) { return unpack(bits).x; }

// Whatever the batch's arrays hold, its rows and its slot lie inside the tensors. A padding request
// has no tokens and accepts no drafts.
struct Request {
  int index;
  int first_token;
  int length;
  int slot;
  bool has_state;
  int drafts = 0;    // its last tokens, which do not join the state
  int accepted = 0;  // the slot's waiting drafts that do, ahead of its tokens

  KILN_DEVICE Request(const Batch& batch, int request) : index(request) {
    const StateRequest loaded = load_state_request(batch, request);
    first_token = loaded.begin;
    length = loaded.length();
    slot = loaded.slot;
    has_state = loaded.has_state && slot >= 0 && slot < batch.pool_slots;
    if constexpr (kDraftTokens > 0) {
      drafts = clamp(batch.draft_lens[request], 0, min(length, kDraftTokens));
      accepted = clamp(batch.accepted_lens[request], 0, has_state ? kDraftTokens : 0);
    }
  }

  KILN_DEVICE int committed() const { return length - drafts; }

  KILN_DEVICE bool goes_in_chunks(const Batch& batch) const {
    return batch.has_chunk_kernel && length > kLongestStep && drafts == 0 && accepted == 0;
  }

  KILN_DEVICE bool goes_in_steps(const Batch& batch) const {
    return (length > 0 || accepted > 0) && !goes_in_chunks(batch);
  }
};
