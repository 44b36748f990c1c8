// One request of the batch, and where its rows lie.
#pragma once

#include "common/numeric.cuh"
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

// Whatever the batch's arrays hold, its rows and its slot lie inside the tensors.
struct Request {
  int index;
  int first_token;
  int length;
  int slot;
  bool is_padding;
  bool has_state;
  int drafts = 0;    // its last tokens, which do not join the state
  int accepted = 0;  // the slot's waiting drafts that do, ahead of its tokens

  KILN_DEVICE Request(const Batch& batch, int request) : index(request) {
    first_token = clamp(batch.q_starts[request], 0, batch.tokens);
    length = clamp(batch.q_starts[request + 1], first_token, batch.tokens) - first_token;
    slot = batch.state_slots[request];
    is_padding = slot < 0 || slot >= batch.slots;
    has_state = batch.has_state == nullptr || batch.has_state[request] != 0;
    if constexpr (kDraftTokens > 0) {
      drafts = clamp(batch.draft_lens[request], 0, min(length, kDraftTokens));
      accepted = clamp(batch.accepted_lens[request], 0, has_state ? kDraftTokens : 0);
    }
  }

  KILN_DEVICE int committed() const { return length - drafts; }

  KILN_DEVICE bool goes_in_chunks(const Batch& batch) const {
    return batch.has_chunk_kernel && !is_padding && length > kLongestStep && drafts == 0 &&
           accepted == 0;
  }
};
