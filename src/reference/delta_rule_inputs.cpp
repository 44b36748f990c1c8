#include "reference/delta_rule_inputs.h"

#include <algorithm>
#include <numeric>

namespace kiln::reference {

DeltaRuleBatch::DeltaRuleBatch(const delta_rule::Descriptor& descriptor,
                               const DeltaRuleWorkload& workload, std::uint64_t seed)
    : q_starts{0} {
  std::uint64_t draws = hash(seed);
  const auto below = [&](Index limit) { return static_cast<int>(hash(++draws) % limit); };
  const auto shuffle = [&](std::vector<int>& values) {
    for (Index i = 1; i < std::ssize(values); ++i) std::swap(values[i], values[below(i + 1)]);
  };
  std::vector<int> lengths = workload.lengths;
  if (seed != 0) shuffle(lengths);
  std::vector<int> slots(slots_for(workload));
  std::iota(slots.begin(), slots.end(), 0);
  if (!workload.implicit) shuffle(slots);

  const int most_drafts = std::min(workload.drafts, descriptor.draft_tokens);
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    const bool is_padding = workload.padding && i % 3 == 2;
    DeltaRequest request{
        .first_token = q_starts.back(),
        .length = lengths[i],
        .slot = slots[i],
        .has_state = workload.states == "all" || (workload.states == "some" && i % 3 != 1)};
    // Half of the prompts keep clear of drafts, and so go in chunks.
    if (request.length <= 1 + descriptor.draft_tokens || below(2) == 0) {
      request.drafts = std::min(most_drafts, std::max(request.length - (i % 5 == 4 ? 0 : 1), 0));
      request.accepted = request.has_state ? below(most_drafts + 1) : 0;
    }
    q_starts.push_back(request.first_token + request.length);
    const int outside = i % 2 == 0 ? -1 : static_cast<int>(slots.size());
    state_slots.push_back(is_padding ? outside : request.slot);
    has_state.push_back(request.has_state ? 1 : 0);
    draft_lens.push_back(request.drafts);
    accepted_lens.push_back(request.accepted);
    request_of_token.resize(q_starts.back(), is_padding ? -1 : static_cast<int>(served.size()));
    if (!is_padding) served.push_back(request);
  }
  request_of_token.resize(q_starts.back() + workload.padded_tokens, -1);
}

TokenTensor::TokenTensor(DLDataType dtype, Index tokens, Index heads, Index width, bool strided) {
  const Index group_stride = strided ? width + kVectorLength : width;
  layout_ = {.rows = tokens,
             .groups = heads,
             .width = width,
             .row_stride = (strided ? 3 : 1) * heads * group_stride,
             .group_stride = group_stride,
             .first = strided ? kVectorLength : 0};
  buffer_ = allocate<Bits>(end_of(layout_) + kVectorLength);
  std::vector<std::int64_t> shape = {tokens, heads, width};
  std::vector<std::int64_t> strides = {layout_.row_stride, group_stride, 1};
  if (width == 1) {
    shape.pop_back();
    strides.pop_back();
  }
  view_ = TensorView(buffer_.data(), current_device(), dtype, shape, strides, layout_.first);
}

void TokenTensor::draw(const Kernel& fill, const DeltaRuleBatch& batch, std::uint64_t seed,
                       float deviation, float lead, CUstream stream) {
  if (get() == nullptr) return;
  if (layout_.width == 1) return draw_on_host(batch, seed, 0, deviation, stream);
  std::vector<FillRow> rows;
  for (Index token = 0; token < layout_.rows; ++token) {
    if (batch.request_of_token[token] >= 0) rows.push_back({layout_.offset(token, 0), lead});
  }
  buffer_.fill(kPoisonByte, stream);
  fill_rows(fill, buffer_, layout_, rows,
            {.seed = seed, .deviation = deviation, .exact = lead != 0}, stream);
}

void TokenTensor::draw_on_host(const DeltaRuleBatch& batch, std::uint64_t seed, float mean,
                               float deviation, CUstream stream) {
  const bool is_bf16 = get()->dtype.code == kDLBfloat;
  std::uint64_t draws = hash(seed);
  std::vector<Bits> values(buffer_.bytes() / sizeof(Bits), kPoison);
  for (Index token = 0; token < layout_.rows; ++token) {
    if (batch.request_of_token[token] < 0) continue;
    for (Index head = 0; head < layout_.groups; ++head) {
      const float value = mean + deviation * normal(hash(++draws));
      values[layout_.offset(token, head)] = is_bf16 ? narrow<true>(value) : narrow<false>(value);
    }
  }
  upload(buffer_, values, stream);
}

SmallTensor::SmallTensor(DLDataType dtype, const std::vector<Index>& shape, Index gap,
                         std::vector<int> order)
    : mirror(dtype, shape, gap, std::move(order)),
      count_(std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies{})),
      floats_(allocate<float>(count_)) {}

void SmallTensor::draw(const std::function<double(Index)>& value, CUstream stream) {
  if (get() == nullptr) return;
  std::vector<float> compact(count_);
  for (Index i = 0; i < count_; ++i) {
    const Index place = offset(i);
    mirror.set(place, value(i));
    compact[i] = static_cast<float>(mirror.input(place));
  }
  mirror.upload(stream);
  upload(floats_, compact, stream);
}

Index SmallTensor::offset(Index compact_index) const {
  const DLTensor& tensor = *get();
  Index offset = 0;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    offset += compact_index % tensor.shape[axis] * tensor.strides[axis];
    compact_index /= tensor.shape[axis];
  }
  return offset;
}

}  // namespace kiln::reference
