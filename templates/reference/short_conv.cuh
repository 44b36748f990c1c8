// The convolution by its definition: a queue of the latest inputs.
#pragma once

#include "reference/state_pool.cuh"

namespace kiln::reference {

constexpr int kMostTaps = 8;

struct ShortConvParams {
  Index threads = 0;  // one per sequence and channel
  const Sequence* sequences = nullptr;
  Index channels = 0;
  int taps = 0;
  bool silu = false;
  InputRows x;
  const float* weight = nullptr;
  const float* bias = nullptr;  // may be null
  float* state = nullptr;
  Index slot_stride = 0;
  Index channel_stride = 0;
  Index tap_stride = 0;
  float* out = nullptr;  // [tokens, channels]
};

template <bool kBf16>
KILN_PORTABLE void convolve(const ShortConvParams& p, Index thread) {
  const Sequence sequence = p.sequences[thread / p.channels];
  const Index channel = thread % p.channels;
  if (sequence.begin == sequence.end) return;
  float* state = p.state + sequence.slot * p.slot_stride + channel * p.channel_stride;

  float queue[kMostTaps] = {};
  for (int tap = 0; sequence.has_state && tap < p.taps - 1; ++tap) {
    queue[tap] = state[tap * p.tap_stride];
  }
  for (Index token = sequence.begin; token < sequence.end; ++token) {
    queue[p.taps - 1] = p.x.at<kBf16>(token, channel);
    double sum = p.bias != nullptr ? p.bias[channel] : 0;
    for (int tap = 0; tap < p.taps; ++tap) {
      sum += double{p.weight[channel * p.taps + tap]} * queue[tap];
    }
    p.out[token * p.channels + channel] = static_cast<float>(p.silu ? sum / (1 + exp(-sum)) : sum);
    for (int tap = 0; tap < p.taps - 1; ++tap) queue[tap] = queue[tap + 1];
  }
  for (int tap = 0; tap < p.taps - 1; ++tap) state[tap * p.tap_stride] = queue[tap];
}

}  // namespace kiln::reference
