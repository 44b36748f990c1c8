// Reading a StateBatch, and the rows and weights that go with it.
#pragma once

#include "common/numeric.cuh"
#include "common/state_batch.h"

using kiln::StateBatch;
using kiln::TokenRows;
using kiln::Weights;

struct StateRequest {
  int begin;
  int end;  // equals begin for a padding request
  int slot;
  bool has_state;

  KILN_DEVICE int length() const { return end - begin; }
};

// Rows are clamped to the tensors, so that a wrong start cannot reach other memory.
KILN_DEVICE StateRequest load_state_request(const StateBatch& batch, int index) {
  const int begin = batch.q_starts != nullptr ? batch.q_starts[index] : index;
  const int end = batch.q_starts != nullptr ? batch.q_starts[index + 1] : index + 1;
  StateRequest request;
  request.slot = batch.slots != nullptr ? batch.slots[index * batch.slots_stride] : index;
  const i64 flag = index * batch.has_state_stride;
  int has_state = 1;
  if (batch.has_state_bytes == 1) has_state = static_cast<const char*>(batch.has_state)[flag];
  if (batch.has_state_bytes == 4) has_state = static_cast<const int*>(batch.has_state)[flag];
  request.has_state = has_state != 0;
  request.begin = clamp(begin, 0, batch.tokens);
  const bool padding = u32(request.slot) >= u32(batch.pool_slots);
  request.end = padding ? request.begin : clamp(end, request.begin, batch.tokens);
  return request;
}

// The request that owns `token`, if any does.
KILN_DEVICE StateRequest request_near(const StateBatch& batch, int token) {
  if (batch.q_starts == nullptr) return load_state_request(batch, token);
  int low = 0;  // ends as the last request that starts at or before the token
  for (int high = batch.requests; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    const bool started = batch.q_starts[middle] <= token;
    low = started ? middle : low;
    high = started ? high : middle;
  }
  return load_state_request(batch, low);
}

KILN_DEVICE Element* row_of(const TokenRows& rows, int token) {
  return rows.data + token * rows.stride;
}

// Neighbouring values that move in as few accesses as their size allows.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Packet {
  T values[kCount];

  static KILN_DEVICE Packet load(const void* source) { return *static_cast<const Packet*>(source); }
  KILN_DEVICE void store(void* target) const { *static_cast<Packet*>(target) = *this; }
  KILN_DEVICE T& operator[](int i) { return values[i]; }
  KILN_DEVICE const T& operator[](int i) const { return values[i]; }
};

template <int kCount>
using Floats = Packet<float, kCount>;

// An even count of elements, in pairs.
template <int kCount>
using Pairs = Packet<u32, kCount / 2>;

template <int kPairs>
KILN_DEVICE Floats<2 * kPairs> widen(const Packet<u32, kPairs>& pairs) {
  Floats<2 * kPairs> floats;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float2 pair = unpack(pairs[i]);
    floats[2 * i] = pair.x;
    floats[2 * i + 1] = pair.y;
  }
  return floats;
}

template <int kCount>
KILN_DEVICE Pairs<kCount> narrow(const Floats<kCount>& floats) {
  Pairs<kCount> pairs;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) pairs[i] = pack(floats[2 * i], floats[2 * i + 1]);
  return pairs;
}

template <int kCount>
KILN_DEVICE Floats<kCount> load_weights(const Weights& weights, int first) {
  if (weights.is_float)
    return Floats<kCount>::load(static_cast<const float*>(weights.data) + first);
  return widen(Pairs<kCount>::load(static_cast<const Element*>(weights.data) + first));
}

KILN_DEVICE float silu(float x) { return x * fast_reciprocal(1.0f + fast_exp2(-kLog2E * x)); }
