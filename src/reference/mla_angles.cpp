#include "reference/mla_angles.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/mla.cuh"

namespace kiln::reference {
namespace {

constexpr Index kPositions = 4096;
constexpr Index kAngles = kMlaRopeDim / 2;

// With `exact`, quarter turns keep whole numbers whole, and the first pair keeps its lead.
std::vector<float> draw_table(Index stride, bool exact, std::mt19937_64& random) {
  std::vector<float> table(kPositions * stride, std::nanf(""));
  std::uniform_real_distribution<float> quarters(0, 4);
  for (Index i = 0; i < kPositions * kAngles; ++i) {
    const float drawn = quarters(random);
    const float turned = !exact ? drawn : i % kAngles == 0 ? 0 : std::floor(drawn);
    const float angle = turned * std::numbers::pi_v<float> / 2;
    float* entry = &table[i / kAngles * stride + i % kAngles];
    entry[0] = exact ? std::round(std::cos(angle)) : std::cos(angle);
    entry[kAngles] = exact ? std::round(std::sin(angle)) : std::sin(angle);
  }
  return table;
}

// Rounds the table in place, and returns its bits.
template <bool kBf16>
std::vector<Bits> narrow_table(std::vector<float>& table) {
  std::vector<Bits> bits;
  bits.reserve(table.size());
  for (float& entry : table) entry = widen<kBf16>(bits.emplace_back(narrow<kBf16>(entry)));
  return bits;
}

}  // namespace

template <typename T>
void MlaAngles::upload_table(const std::vector<T>& entries, DLDataType dtype, CUstream stream) {
  if (cos_sin() == nullptr) {
    table_ = allocate<T>(std::ssize(entries));
    cos_sin_ = TensorView(table_.data(), current_device(), dtype, {kPositions, kMlaRopeDim},
                          {std::ssize(entries) / kPositions, 1});
  }
  upload(table_, entries, stream);
}

std::vector<float> MlaAngles::draw(ElementType dtype, const MlaWorkload& workload,
                                   std::mt19937_64& random, CUstream stream) {
  const bool narrow = workload.narrow_rope;
  const Index stride = kMlaRopeDim + (narrow ? kVectorLength : 0);
  std::vector<float> table = draw_table(stride, workload.exact(), random);
  if (narrow) {
    upload_table(
        dtype == ElementType::kBf16 ? narrow_table<true>(table) : narrow_table<false>(table),
        dtype_of(dtype), stream);
  } else {
    upload_table(table, kFloat32, stream);
  }

  // Some lie beyond either end of the table.
  std::uniform_int_distribution<int> any_position(-kPositions / 16, kPositions + kPositions / 16);
  const Index tokens = workload.limits().max_tokens;
  std::vector<std::int64_t> positions;
  std::vector<int> spaced;
  std::vector<float> rows;
  for (Index token = 0; token < tokens; ++token) {
    const int position = any_position(random);
    positions.push_back(position);
    spaced.insert(spaced.end(), {position, -1, -1});
    const auto row = table.begin() + std::clamp<Index>(position, 0, kPositions - 1) * stride;
    rows.insert(rows.end(), row, row + kMlaRopeDim);
  }
  if (narrow) {
    positions_.assign(HostTensor<int>{spaced, {tokens}, {3}}, stream);
  } else {
    positions_.assign(positions, stream);
  }
  return rows;
}

}  // namespace kiln::reference
