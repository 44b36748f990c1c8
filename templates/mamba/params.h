// The arguments of all Mamba kernels, shared by host and device. Strides are in elements.
#pragma once

#include "common/state_batch.h"

namespace kiln::mamba {

// The scans cut the rows into spans of equal length. Either a request stays whole, in the span
// where it starts, or it is cut too. Then for the request that goes on past a span's end, a first
// pass leaves the arrays below, of which the second makes the state in which each span starts.
struct Spans {
  int tokens;  // of each
  bool cut_requests;
  float* initial;  // [spans - 1, channels, state_dim]: its state before the run, if it starts here
  float* reached;  // the same shape: its state at the span's end, had it entered as zeros
  float* elapsed;  // [spans - 1, heads]: the sum of its steps in the span
};

struct Params {
  StateBatch batch;
  TokenRows x;
  TokenRows out;
  TokenRows dt;
  TokenRows b;
  TokenRows c;
  TokenRows z;
  long long dt_head_stride;
  const float* a;
  const float* dt_bias;  // may be null
  const float* skip;     // may be null
  void* state;
  long long slot_stride;
  float dt_min;
  float dt_max;
  int longest_stepped;  // longer requests are scanned
  Spans spans;
  Weights norm_weight;
  float norm_eps;
};

}  // namespace kiln::mamba
