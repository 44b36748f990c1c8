// The delta rule's kernel arguments and shared-memory sizes, shared by host and device. Strides are
// in elements.
#pragma once

#include "common/state_batch.h"

namespace kiln::delta_rule {

constexpr int kChunkTokens = 16;

// The longest request that goes token by token where the chunk kernel runs too.
constexpr int kLongestStep = 16;

// That a step block cuts its state into. Each has a barrier.
constexpr int kMostStepPieces = 16;

enum OutNorm : unsigned char { kNoNorm, kSigmoidGated, kSiluGated };

// A tensor whose last axis, if it has one more than these, is contiguous.
template <typename T, int kAxes>
struct Array {
  T* data;
  long long strides[kAxes];  // NOLINT(*-avoid-c-arrays): device code has no std::array
};

using TokenArray = Array<unsigned short, 2>;  // [tokens, heads, ...]

struct Batch : StateBatch {
  const int* draft_lens;
  const int* accepted_lens;
  bool has_chunk_kernel;
};

// The requests that the chunk kernel serves, the longest first.
struct Queue {
  int requests;
  int claimed;     // items, beyond each block's first
  bool goes_wide;  // to the kernel that gives a value head several blocks
};

enum Input : unsigned char { kQ, kK, kV };

struct Params {
  Batch batch;
  TokenArray qkv[3];  // NOLINT(*-avoid-c-arrays)
  TokenArray gate, beta, out, out_gate;
  const float* a_log;
  Array<float, 1> gate_bias;
  const unsigned short* norm_weight;
  Array<void, 2> state;
  Array<float, 3> drafts;
  Array<unsigned short, 2> conv_weight;
  Array<unsigned short, 3> conv_state;
  float scale;
  float gate_bound;
  float norm_eps;
  float wide_limit;  // prompts go wide if their tokens are at most this many times the longest
  Queue* queue;
  int* queued_requests;
  unsigned long long* meetings;  // [requests, heads]
};

// One chunk on its way through a block that serves `columns` of a value head: offsets in bytes.
// chunk.cu says what the parts are. Rows are padded against bank conflicts.
struct StageLayout {
  static constexpr int kSolverPitch = 48;

  int head_dim;
  int columns;

  [[nodiscard]] constexpr int key_pitch() const { return 2 * head_dim + 16; }
  [[nodiscard]] constexpr int value_pitch() const { return 2 * columns + 16; }

  [[nodiscard]] constexpr int queries() const { return 0 * tile_bytes(); }
  [[nodiscard]] constexpr int keys() const { return 1 * tile_bytes(); }
  [[nodiscard]] constexpr int carried_keys() const { return 2 * tile_bytes(); }
  [[nodiscard]] constexpr int values() const { return 3 * tile_bytes(); }
  [[nodiscard]] constexpr int decays() const { return values() + kChunkTokens * value_pitch(); }
  [[nodiscard]] constexpr int solver() const { return decays() + 4 * head_dim; }
  [[nodiscard]] constexpr int query_scores() const {
    return solver() + kChunkTokens * kSolverPitch;
  }
  [[nodiscard]] constexpr int key_scores() const {
    return query_scores() + 2 * kChunkTokens * kChunkTokens;
  }
  [[nodiscard]] constexpr int bytes() const {
    return key_scores() + 4 * kChunkTokens * kChunkTokens;
  }

  // Ahead of the stages: barriers, the item, the gate's biases, the convolution's weights.
  static constexpr int kBarrierBytes = 256;
  static constexpr int kControlBytes = kBarrierBytes + 128;
  [[nodiscard]] constexpr int conv_weights() const { return kControlBytes + 4 * head_dim; }
  [[nodiscard]] constexpr int first_stage(int conv_taps) const {
    return conv_weights() + 4 * conv_taps * (2 * head_dim + columns);
  }

 private:
  [[nodiscard]] constexpr int tile_bytes() const { return kChunkTokens * key_pitch(); }
};

}  // namespace kiln::delta_rule
