// Attention residuals with any number of queries, with or without a running sum.
#pragma once

#include "reference/residual.cuh"

namespace kiln::reference {

struct AttnResParams {
  // With a thread for each:
  enum class Stage : Byte {
    kAdd,       // token and column
    kLogit,     // token, query and source
    kSoftmax,   // token and query
    kAverage,   // token, query and column
    kNormalize  // token
  };

  Index threads = 0;
  Stage stage = Stage::kAdd;
  Index hidden = 0;
  Index block_count = 0;
  Index source_count = 0;  // the blocks, then the running sum if there is one
  Index query_count = 0;
  double eps = 0;
  InputRows<Bits> prefix, y, blocks, norm_weight;
  InputRows<float> queries;
  InputRows<float> block_logit;  // optional, of the only block
  float* new_prefix = nullptr;
  double* shares = nullptr;  // first the logits
  float* lse = nullptr;      // optional
  float* out = nullptr;

  template <bool kBf16>
  [[nodiscard]] KILN_PORTABLE double source(Index token, Index index, Index column) const {
    if (index == block_count) return new_prefix[token * hidden + column];
    return blocks.at<kBf16>(token, index, column);
  }
};

template <bool kBf16>
KILN_PORTABLE void attn_res_add(const AttnResParams& p, Index token, Index column) {
  double sum = 0;
  if (p.prefix.data != nullptr) sum += p.prefix.at<kBf16>(token, 0, column);
  if (p.y.data != nullptr) sum += p.y.at<kBf16>(token, 0, column);
  p.new_prefix[token * p.hidden + column] = as_stored<kBf16>(sum);
}

template <bool kBf16>
KILN_PORTABLE double attn_res_logit(const AttnResParams& p, Index pair, Index source) {
  const Index token = pair / p.query_count;
  if (source == 0 && p.block_logit.data != nullptr) return p.block_logit.at<kBf16>(token, 0, 0);
  double dot = 0;
  double squares = 0;
  for (Index column = 0; column < p.hidden; ++column) {
    const double value = p.source<kBf16>(token, source, column);
    dot += value * p.queries.at<kBf16>(pair % p.query_count, 0, column);
    squares += value * value;
  }
  return dot / sqrt(squares / static_cast<double>(p.hidden) + p.eps);
}

KILN_PORTABLE void attn_res_softmax(const AttnResParams& p, Index pair) {
  double* logits = p.shares + pair * p.source_count;
  double largest = logits[0];
  for (Index s = 0; s < p.source_count; ++s) largest = fmax(largest, logits[s]);
  double total = 0;
  for (Index s = 0; s < p.source_count; ++s) total += exp(logits[s] - largest);
  for (Index s = 0; s < p.source_count; ++s) logits[s] = exp(logits[s] - largest) / total;
  if (p.lse != nullptr) p.lse[pair] = static_cast<float>(largest + log(total));
}

template <bool kBf16>
KILN_PORTABLE void attn_res_average(const AttnResParams& p, Index pair, Index column) {
  double sum = 0;
  for (Index s = 0; s < p.source_count; ++s) {
    sum += p.shares[pair * p.source_count + s] * p.source<kBf16>(pair / p.query_count, s, column);
  }
  p.out[pair * p.hidden + column] = static_cast<float>(sum);
}

template <bool kBf16>
KILN_PORTABLE void attn_res_stage(const AttnResParams& p, Index thread) {
  using Stage = AttnResParams::Stage;
  switch (p.stage) {
    case Stage::kAdd:
      return attn_res_add<kBf16>(p, thread / p.hidden, thread % p.hidden);
    case Stage::kLogit:
      p.shares[thread] = attn_res_logit<kBf16>(p, thread / p.source_count, thread % p.source_count);
      return;
    case Stage::kSoftmax:
      return attn_res_softmax(p, thread);
    case Stage::kAverage:
      return attn_res_average<kBf16>(p, thread / p.hidden, thread % p.hidden);
    case Stage::kNormalize:
      return normalize<kBf16>(p.out + thread * p.hidden, p.hidden, p.norm_weight, p.eps);
  }
}

}  // namespace kiln::reference
