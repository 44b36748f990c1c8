// MLA in two passes over some tokens: every score, then every output. The host has already resolved
// pages, masks and indices into a list of slots and each token's range in that list.
#pragma once

#include "reference/fill.cuh"

namespace kiln::reference {

constexpr Index kMlaValueDim = 512;  // the first of a row's latent and rope values
constexpr Index kMlaRopeDim = 64;
constexpr Index kMlaScaleGroups = 4;
// A shorter latent part has a power of two for each kMlaExponentDim values instead.
constexpr Index kMlaExponentDim = 64;
constexpr Index kMlaExponentBytes = 8;

struct SlotRange {
  Index begin = 0;
  Index end = 0;
};

// One part of every cache row. Offsets are in bytes.
struct CachePart {
  Index first = 0;
  Index page_stride = 0;
  Index slot_stride = 0;
  Index page_slots = 1;

  [[nodiscard]] KILN_PORTABLE Index offset(int slot) const {
    const auto slots = static_cast<int>(page_slots);
    return first + slot / slots * page_stride + slot % slots * slot_stride;
  }
};

struct MlaCache {
  Byte* data = nullptr;
  CachePart latent;
  CachePart rope;
  CachePart scales;  // only with a scale for each group
  float scale = 1;   // otherwise, of both parts
  Index latent_dim = kMlaValueDim;

  [[nodiscard]] KILN_PORTABLE bool has_exponents() const { return latent_dim < kMlaValueDim; }
  [[nodiscard]] KILN_PORTABLE Index groups() const {
    return has_exponents() ? latent_dim / kMlaExponentDim : kMlaScaleGroups;
  }
};

struct MlaParams {
  Index threads = 0;
  const Bits* q = nullptr;
  Strided q_latent;
  Strided q_rope;
  MlaCache cache;
  MlaCache extra;
  const int* slots = nullptr;          // the extra cache's slot s is listed as ~s
  const SlotRange* visible = nullptr;  // [tokens]
  Index first_token = 0;
  Index most_keys = 0;      // of any token
  float* scores = nullptr;  // unscaled: [tokens from first_token on, most_keys, heads]
  float scale = 0;
  float* out = nullptr;  // [tokens, heads, kMlaValueDim]
  float* lse = nullptr;  // [tokens, heads]
  // Each of these may be null.
  const float* sinks = nullptr;
  const float* q_factors = nullptr;   // [tokens, heads]: of the norm
  const float* q_angles = nullptr;    // [tokens, rope_dim]: cosines, then sines
  const float* out_angles = nullptr;  // likewise
};

// To the nearest element, ties to even.
template <bool kBf16>
KILN_PORTABLE float round_to_element(float value) {
  int exponent = 0;
  frexpf(value, &exponent);
  const int last_place = kBf16 ? exponent - 8 : exponent < -13 ? -24 : exponent - 11;
  return ldexpf(rintf(ldexpf(value, -last_place)), last_place);
}

// `vector` begins at `dim` of the rope part. `direction` is 1 or -1.
KILN_PORTABLE void rotate_pairs(Vector<float>& vector, const float* angles, Index dim,
                                double direction) {
  KILN_UNROLL
  for (int i = 0; i < kVectorLength; i += 2) {
    const double cosine = angles[(dim + i) / 2];
    const double sine = direction * angles[(kMlaRopeDim + dim + i) / 2];
    const double x = vector.values[i];
    const double y = vector.values[i + 1];
    vector.values[i] = static_cast<float>(x * cosine - y * sine);
    vector.values[i + 1] = static_cast<float>(x * sine + y * cosine);
  }
}

// A key's place in either cache.
template <bool kBf16, int kFormat, bool kGroups>
struct MlaKey {
  const Byte* latent = nullptr;
  const Byte* rope = nullptr;
  const Byte* scales = nullptr;
  const MlaCache* cache = nullptr;

  static KILN_PORTABLE MlaKey in(const MlaCache& cache, int slot) {
    return {cache.data + cache.latent.offset(slot), cache.data + cache.rope.offset(slot),
            cache.data + cache.scales.offset(slot), &cache};
  }

  static KILN_PORTABLE MlaKey listed(const MlaParams& p, Index key) {
    const int slot = p.slots[key];
    return slot < 0 ? in(p.extra, ~slot) : in(p.cache, slot);
  }

  // `dim` counts through the latent part, then the rope part.
  [[nodiscard]] KILN_PORTABLE Vector<float> stored(Index dim) const {
    if (dim < cache->latent_dim) return load<kBf16>(kFormat, latent, dim);
    return load<kBf16>(kGroups ? kElementFormat : kFormat, rope, dim - cache->latent_dim);
  }

  [[nodiscard]] KILN_PORTABLE float scale(Index dim) const {
    if (!kGroups || dim >= cache->latent_dim) return cache->scale;
    if (cache->has_exponents()) return ldexpf(1, scales[dim / kMlaExponentDim] - 127);
    return reinterpret_cast<const float*>(scales)[dim / (kMlaValueDim / kMlaScaleGroups)];
  }
};

struct MlaNormParams {
  Index threads = 0;  // one per token and head
  const Bits* q = nullptr;
  Strided q_latent;
  Strided q_rope;
  float eps = 0;
  float* factors = nullptr;
};

template <bool kBf16>
KILN_PORTABLE void find_norm_factor(const MlaNormParams& p, Index thread) {
  const Index heads = p.q_latent.groups;
  double squares = 0;
  for (int index = 0; index < 2; ++index) {
    const Strided part = index == 0 ? p.q_latent : p.q_rope;
    for (Index dim = 0; dim < part.width; dim += kVectorLength) {
      const Vector<float> values =
          load<kBf16>(p.q + part.offset(thread / heads, thread % heads) + dim);
      squares += dot(values, values);
    }
  }
  const auto width = static_cast<double>(p.q_latent.width + p.q_rope.width);
  p.factors[thread] = static_cast<float>(1 / sqrt(squares / width + p.eps));
}

// A thread for each element of `scores`.
template <bool kBf16, int kFormat, bool kGroups>
KILN_PORTABLE void score_mla(const MlaParams& p, Index thread) {
  const Index heads = p.q_latent.groups;
  const Index head = thread % heads;
  const Index token = p.first_token + thread / heads / p.most_keys;
  const Index listed = p.visible[token].begin + thread / heads % p.most_keys;
  if (listed >= p.visible[token].end) return;
  const auto key = MlaKey<kBf16, kFormat, kGroups>::listed(p, listed);

  float score = 0;
  const Index latent_dim = p.cache.latent_dim;
  for (Index dim = 0; dim < latent_dim; dim += kVectorLength) {
    score += key.scale(dim) *
             dot(load<kBf16>(p.q + p.q_latent.offset(token, head) + dim), key.stored(dim));
  }
  for (Index dim = 0; dim < kMlaRopeDim; dim += kVectorLength) {
    Vector<float> q = load<kBf16>(p.q + p.q_rope.offset(token, head) + dim);
    if (p.q_angles != nullptr) {
      // As a rotation in place would leave it.
      rotate_pairs(q, p.q_angles + token * kMlaRopeDim, dim, 1);
      KILN_UNROLL
      for (float& value : q.values) value = round_to_element<kBf16>(value);
    }
    score += key.scale(latent_dim + dim) * dot(q, key.stored(latent_dim + dim));
  }
  p.scores[thread] = score;
}

// A thread for each vector of those tokens' outputs.
template <bool kBf16, int kFormat, bool kGroups>
KILN_PORTABLE void attend_mla(const MlaParams& p, Index thread) {
  const Index heads = p.q_latent.groups;
  const Index dim = thread * kVectorLength % kMlaValueDim;
  const Index row = thread * kVectorLength / kMlaValueDim;
  const Index out_row = p.first_token * heads + row;
  const SlotRange range = p.visible[out_row / heads];
  const Index keys = range.end - range.begin;
  const float* scores = p.scores + row / heads * p.most_keys * heads + row % heads;
  const float scale = p.q_factors != nullptr ? p.scale * p.q_factors[out_row] : p.scale;

  float largest = -infinity();
  for (Index key = 0; key < keys; ++key) largest = fmaxf(largest, scores[key * heads]);

  double denominator = 0;
  double sums[kVectorLength] = {};
  for (Index each = 0; each < keys; ++each) {
    const auto key = MlaKey<kBf16, kFormat, kGroups>::listed(p, range.begin + each);
    const float weight = expf((scores[each * heads] - largest) * scale);
    denominator += weight;
    const double factor = weight * key.scale(dim);
    const Vector<float> values = key.stored(dim);
    KILN_UNROLL
    for (int i = 0; i < kVectorLength; ++i) sums[i] += factor * values.values[i];
  }

  double lse = keys == 0 ? -infinity() : double{largest} * scale + log(denominator);
  if (p.sinks != nullptr && p.sinks[row % heads] > -infinity()) {
    const double sink = p.sinks[row % heads];
    denominator *= 1 + exp(sink - lse);
    lse = fmax(lse, sink) + log1p(exp(-fabs(lse - sink)));
  }
  if (dim == 0) p.lse[out_row] = static_cast<float>(lse);

  Vector<float> out;
  KILN_UNROLL
  for (int i = 0; i < kVectorLength; ++i) {
    out.values[i] = keys == 0 ? 0 : static_cast<float>(sums[i] / denominator);
  }
  if (p.out_angles != nullptr && dim >= p.cache.latent_dim) {
    rotate_pairs(out, p.out_angles + out_row / heads * kMlaRopeDim, dim - p.cache.latent_dim, -1);
  }
  KILN_UNROLL
  for (int i = 0; i < kVectorLength; ++i) p.out[out_row * kMlaValueDim + dim + i] = out.values[i];
}

struct MlaScaleParams {
  Index threads = 0;  // one per listed slot and group
  MlaCache cache;
  const int* slots = nullptr;
  unsigned long long seed = 0;
  float typical = 1;
  bool exact = false;  // 1 or 2, which keep whole numbers whole
};

KILN_PORTABLE void draw_mla_scale(const MlaScaleParams& p, Index thread) {
  const unsigned long long random = hash(hash(p.seed) + thread);
  Byte* scales = p.cache.data + p.cache.scales.offset(p.slots[thread / p.cache.groups()]);
  const Index group = thread % p.cache.groups();
  if (p.cache.has_exponents()) {
    const int least = p.exact ? 0 : ilogbf(p.typical);
    scales[group] = static_cast<Byte>(127 + least + static_cast<int>(random % 2));
    return;
  }
  reinterpret_cast<float*>(scales)[group] =
      p.exact ? static_cast<float>(1 + random % 2)
              : p.typical * (0.5F + static_cast<float>(random >> 40) * 0x1p-24F);
}

}  // namespace kiln::reference
