// Hyper-connections' Combine and Mix, with four streams.
#pragma once

#include "reference/residual.cuh"

namespace kiln::reference {

struct HyperConnectionParams {
  static constexpr Index kStreams = 4;

  // With a thread for each:
  enum class Stage : Byte {
    kCombine,    // token, stream and column
    kNormalize,  // token and stream
    kDown,       // token and rank
    kInject,     // token and stream
    kMix         // token and column
  };

  Index threads = 0;
  Stage stage = Stage::kCombine;
  Index hidden = 0;
  Index rank = 0;
  double norm_offset = 0;
  double norm_eps = 0;
  InputRows<Bits> streams, y, norm_weight, down_weight, up_weight, inject_weight;
  InputRows<float> inject;
  float* new_streams = nullptr;
  float* normalized = nullptr;
  float* activations = nullptr;
  float* new_inject = nullptr;
  float* out = nullptr;
};

template <bool kBf16>
KILN_PORTABLE float hyper_combine(const HyperConnectionParams& p, Index row, Index column) {
  const Index token = row / HyperConnectionParams::kStreams;
  const Index stream = row % HyperConnectionParams::kStreams;
  double sum = p.streams.at<kBf16>(token, stream, column);
  if (p.y.data != nullptr)
    sum += p.inject.at<kBf16>(token, 0, stream) * p.y.at<kBf16>(token, 0, column);
  return as_stored<kBf16>(sum);
}

template <bool kBf16>
KILN_PORTABLE void hyper_normalize(const HyperConnectionParams& p, Index row) {
  const float* values = p.new_streams + row * p.hidden;
  const double rms = rms_of(values, p.hidden, p.norm_eps);
  const Index first = row % HyperConnectionParams::kStreams * p.hidden;
  for (Index i = 0; i < p.hidden; ++i) {
    const double weight = p.norm_offset + p.norm_weight.at<kBf16>(0, 0, first + i);
    p.normalized[row * p.hidden + i] = static_cast<float>(values[i] / rms * weight);
  }
}

template <bool kBf16>
KILN_PORTABLE double project(const float* values, Index count, const InputRows<Bits>& weight,
                             Index output) {
  const Bits* row = weight.data + output * weight.token_stride;
  double sum = 0;
  for (Index i = 0; i < count; i += kVectorLength) {
    sum += dot(load<kBf16>(values + i), load<kBf16>(row + i));
  }
  return sum;
}

template <bool kBf16>
KILN_PORTABLE float hyper_mix(const HyperConnectionParams& p, Index token, Index column) {
  constexpr Index kStreams = HyperConnectionParams::kStreams;
  double sum = 0;
  for (Index i = column; i < kStreams * p.hidden; i += p.hidden) {
    const double logit = project<kBf16>(p.activations + token * p.rank, p.rank, p.up_weight, i);
    sum += logistic(logit) * p.normalized[token * kStreams * p.hidden + i];
  }
  return static_cast<float>(sum / kStreams);
}

template <bool kBf16>
KILN_PORTABLE void hyper_connection_stage(const HyperConnectionParams& p, Index thread) {
  using Stage = HyperConnectionParams::Stage;
  constexpr Index kStreams = HyperConnectionParams::kStreams;
  const auto mean_projection = [&](const InputRows<Bits>& weight, Index outputs) {
    const Index flat = kStreams * p.hidden;
    return project<kBf16>(p.normalized + thread / outputs * flat, flat, weight, thread % outputs) /
           kStreams;
  };
  switch (p.stage) {
    case Stage::kCombine:
      p.new_streams[thread] = hyper_combine<kBf16>(p, thread / p.hidden, thread % p.hidden);
      return;
    case Stage::kNormalize:
      return hyper_normalize<kBf16>(p, thread);
    case Stage::kDown: {
      const double x = mean_projection(p.down_weight, p.rank);
      p.activations[thread] = static_cast<float>(x * logistic(x));
      return;
    }
    case Stage::kInject:
      p.new_inject[thread] =
          static_cast<float>(2 * logistic(mean_projection(p.inject_weight, kStreams)));
      return;
    case Stage::kMix:
      p.out[thread] = hyper_mix<kBf16>(p, thread / p.hidden, thread % p.hidden);
      return;
  }
}

}  // namespace kiln::reference
