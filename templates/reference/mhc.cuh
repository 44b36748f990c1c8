// Manifold-constrained hyper-connections, with four streams.
#pragma once

#include "reference/residual.cuh"

namespace kiln::reference {

struct MhcParams {
  static constexpr Index kStreams = 4;
  static constexpr Index kLogits = 24;

  // With a thread for each:
  enum class Stage : Byte {
    kUpdate,        // token, stream and column
    kLogit,         // token and row of the weight
    kCoefficients,  // token
    kMix,           // token and column
    kNormalize      // token
  };

  Index threads = 0;
  Stage stage = Stage::kUpdate;
  Index hidden = 0;
  Index weight_rows = 0;
  int sinkhorn_rounds = 0;
  double norm_eps = 0;
  double eps = 0;
  InputRows<Bits> streams, y, norm_weight;
  InputRows<float> pre;  // only for a single pass
  InputRows<float> post, comb, weight, scale, bias;
  double* logits = nullptr;  // [tokens, weight_rows]
  float* new_streams = nullptr;
  float* new_pre = nullptr;
  float* new_post = nullptr;
  float* new_comb = nullptr;
  float* out = nullptr;
};

template <bool kBf16>
KILN_PORTABLE float mhc_update(const MhcParams& p, Index token, Index stream, Index column) {
  if (p.y.data == nullptr) return as_stored<kBf16>(p.streams.at<kBf16>(token, stream, column));
  double sum = p.post.at<kBf16>(token, 0, stream) * p.y.at<kBf16>(token, 0, column);
  for (Index source = 0; source < MhcParams::kStreams; ++source) {
    sum += p.comb.at<kBf16>(token, source, stream) * p.streams.at<kBf16>(token, source, column);
  }
  return as_stored<kBf16>(sum);
}

template <bool kBf16>
KILN_PORTABLE double mhc_logit(const MhcParams& p, Index token, Index row) {
  const Index width = MhcParams::kStreams * p.hidden;
  const float* flat = p.new_streams + token * width;
  double dot = 0;
  for (Index i = 0; i < width; ++i) dot += flat[i] * p.weight.at<kBf16>(row, 0, i);
  const double scale = p.scale.at<kBf16>(0, 0, row < 8 ? row / 4 : 2);
  return scale * dot / rms_of(flat, width, p.norm_eps) + p.bias.at<kBf16>(0, 0, row);
}

// Of the four lines of a 4 x 4 matrix, whose entries lie `step` apart.
KILN_PORTABLE void divide_lines(double* matrix, Index step, double eps) {
  for (Index line = 0; line < 4; ++line) {
    double* entries = matrix + line * (4 / step);
    double sum = eps;
    for (Index i = 0; i < 4; ++i) sum += entries[i * step];
    for (Index i = 0; i < 4; ++i) entries[i * step] /= sum;
  }
}

KILN_PORTABLE void mhc_coefficients(const MhcParams& p, Index token) {
  double* logits = p.logits + token * p.weight_rows;
  for (Index i = 0; i < 4; ++i)
    p.new_pre[4 * token + i] = static_cast<float>(logistic(logits[i]) + p.eps);
  if (p.weight_rows < MhcParams::kLogits) return;
  for (Index i = 0; i < 4; ++i)
    p.new_post[4 * token + i] = static_cast<float>(2 * logistic(logits[4 + i]));

  double* comb = logits + 8;
  for (double* row = comb; row < comb + 16; row += 4) {
    const double largest = fmax(fmax(row[0], row[1]), fmax(row[2], row[3]));
    for (Index i = 0; i < 4; ++i) row[i] = exp(row[i] - largest);
  }
  divide_lines(comb, 1, 0);
  for (Index i = 0; i < 16; ++i) comb[i] += p.eps;
  for (int round = 0; round < p.sinkhorn_rounds; ++round) {
    if (round > 0) divide_lines(comb, 1, p.eps);
    divide_lines(comb, 4, p.eps);
  }
  for (Index i = 0; i < 16; ++i) p.new_comb[16 * token + i] = static_cast<float>(comb[i]);
}

template <bool kBf16>
KILN_PORTABLE float mhc_mix(const MhcParams& p, Index token, Index column) {
  double sum = 0;
  for (Index stream = 0; stream < MhcParams::kStreams; ++stream) {
    const Index row = MhcParams::kStreams * token + stream;
    const double pre = p.pre.data != nullptr ? p.pre.at<kBf16>(token, 0, stream) : p.new_pre[row];
    sum += pre * p.new_streams[row * p.hidden + column];
  }
  return static_cast<float>(sum);
}

template <bool kBf16>
KILN_PORTABLE void mhc_stage(const MhcParams& p, Index thread) {
  using Stage = MhcParams::Stage;
  const Index row = thread / p.hidden;
  const Index column = thread % p.hidden;
  switch (p.stage) {
    case Stage::kUpdate:
      p.new_streams[thread] =
          mhc_update<kBf16>(p, row / MhcParams::kStreams, row % MhcParams::kStreams, column);
      return;
    case Stage::kLogit:
      p.logits[thread] = mhc_logit<kBf16>(p, thread / p.weight_rows, thread % p.weight_rows);
      return;
    case Stage::kCoefficients:
      return mhc_coefficients(p, thread);
    case Stage::kMix:
      p.out[thread] = mhc_mix<kBf16>(p, row, column);
      return;
    case Stage::kNormalize:
      return normalize<kBf16>(p.out + thread * p.hidden, p.hidden, p.norm_weight, p.norm_eps);
  }
}

}  // namespace kiln::reference
