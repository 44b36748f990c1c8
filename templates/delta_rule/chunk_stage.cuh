// The chunk kernel's shared memory.
#pragma once

#include "common/mma.cuh"
#include "common/pipeline.cuh"
#include "delta_rule/channels.cuh"

constexpr int kColumns = kValueDim / kValueSplits;
constexpr int kStateWarps = kColumns / 16;
constexpr int kChannels = 2 * kHeadDim + kColumns;
constexpr StageLayout kLayout{kHeadDim, kColumns};
constexpr int kKeyPitch = kLayout.key_pitch();
constexpr int kValuePitch = kLayout.value_pitch();
constexpr int kStageBytes = kLayout.bytes();
static_assert(kThreads == 32 * (kStateWarps + kStages));
static_assert(kSharedBytes == kLayout.first_stage(kConvTaps) + kAllStages * kStageBytes);
static_assert(kStages <= kAllStages && 16 * kAllStages <= StageLayout::kBarrierBytes);

template <typename T>
KILN_DEVICE T& shared_at(int offset) {
  return *reinterpret_cast<T*>(dynamic_shared + offset);
}

KILN_DEVICE u32 address_at(int offset) { return shared_address(dynamic_shared) + offset; }

// Offsets of what a block keeps for one item.
constexpr int kItem = StageLayout::kBarrierBytes;
constexpr int kNextItem = kItem + 4;
constexpr int kShare = kItem + 16;
constexpr int kGateBiases = StageLayout::kControlBytes;  // floats, times the gate's slope
constexpr int kConvWeights = kLayout.conv_weights();     // floats [taps, channels]

// Even tokens fill a tile's first eight rows and odd ones the rest, so that a lane of an MMA
// fragment holds two neighbouring tokens.
KILN_DEVICE constexpr int row_of_token(int token) { return token / 2 + token % 2 * 8; }
KILN_DEVICE constexpr int token_of_row(int row) { return row % 8 * 2 + row / 8; }

// The lane's place in a fragment: it has tokens 2 * pair and the next.
KILN_DEVICE int lane_pair() { return lane_index() / 4; }
KILN_DEVICE int lane_quarter() { return lane_index() % 4; }

// The offset of a 16-byte chunk in a tile over the key channels.
KILN_DEVICE int key_chunk(int row, int chunk) { return row * kKeyPitch + 16 * chunk; }

// Offsets in shared memory. Each part first holds inputs, and is rewritten in place.
struct Stage {
  static constexpr int kFirst = kLayout.first_stage(kConvTaps);
  static constexpr int kQueries = kLayout.queries();           // q, then Q+
  static constexpr int kKeys = kLayout.keys();                 // k, then K+
  static constexpr int kCarriedKeys = kLayout.carried_keys();  // the gate, then Kc
  static constexpr int kValues = kLayout.values();             // v, then O
  static constexpr int kDecays = kLayout.decays();             // exp(G_C), as floats
  static constexpr int kSolver = kLayout.solver();             // T, transposed
  static constexpr int kQueryScores = kLayout.query_scores();  // M, as each lane's fragment
  static constexpr int kKeyScores = kLayout.key_scores();      // L, as floats in token order
  // The convolution's earlier inputs, [kHistory, kChannels], are dead before these are written.
  static constexpr int kEarlierInputs = kDecays;
  static_assert(kEarlierInputs + 2 * kHistory * kChannels <= kStageBytes);

  int index;

  KILN_DEVICE int operator[](int part) const { return kFirst + index * kStageBytes + part; }

  // One lane of the stage's own warp arrives on the first, and one of each state warp on the
  // second.
  KILN_DEVICE Barrier prepared() const { return {address_at(16 * index)}; }
  KILN_DEVICE Barrier finished() const { return {address_at(16 * index + 8)}; }

  // A state warp reads the decays of channels 2q, 2q + 1, 2q + 8 and 2q + 9 of each 16 at once.
  KILN_DEVICE float2& decay_pair(int channel) const {
    const int place = channel / 16 * 16 + channel % 8 * 2 + channel / 8 % 2 * 2;
    return shared_at<float2>((*this)[kDecays] + 4 * place);
  }
};

// Sixteen tokens by sixteen channels, as an MMA's A: even tokens in registers 0 and 2.
struct Operand {
  u32 bits[4];
};

// Dot products of a chunk's tokens: the lane's two, with tokens 4q to 4q + 3.
struct Scores {
  float halves[2][4] = {};  // with even tokens, and with odd ones

  KILN_DEVICE float& at(int own, int other) { return halves[other % 2][2 * own + other / 2]; }

  template <bool kBf16 = true>
  KILN_DEVICE void add(const Operand& own, const Operand& other) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 columns[2] = {other.bits[half], other.bits[half + 2]};
      mma<kBf16>(halves[half], own.bits, columns);
    }
  }

  // The product of token lane % 16 with itself.
  KILN_DEVICE float diagonal() {
    const bool second = lane_pair() % 2 != 0;
    const int token = lane_index() % kChunkTokens;
    const int source = token / 2 * 4 + token / 4;
    const float even = __shfl_sync(kAllLanes, second ? at(0, 2) : at(0, 0), source);
    const float odd = __shfl_sync(kAllLanes, second ? at(1, 3) : at(1, 1), source);
    return token % 2 == 0 ? even : odd;
  }
};
