#include "reference/delta_rule_inputs.h"

#include <algorithm>

namespace kiln::reference {

TensorView split_into_heads(const DLTensor& rows, Index heads, Index width) {
  return {address_of(rows),
          rows.device.device_id,
          rows.dtype,
          {rows.shape[0], heads, width},
          {stride_of(rows, 0), rows.shape[1] / heads, 1}};
}

HeadInput::HeadInput(ElementType dtype, const StateWorkload& workload, Index heads, Index width) {
  const Index gap = workload.strided ? kVectorLength : 0;
  if (width == 1) {
    rows_ = workload.strided ? TokenInput(dtype, workload.tokens(), heads, gap, 1, 3)
                             : TokenInput(dtype, workload.tokens(), heads, 0);
    return;
  }
  rows_ = TokenInput(dtype, workload.tokens(), heads * (width + gap), 5 * gap, gap);
  view_ = split_into_heads(*rows_.get(), heads, width);
}

DeltaArray<Bits> HeadInput::array() const {
  return array_like(get(), get() != nullptr ? address_of<Bits>(*get()) : nullptr);
}

SpacedWeights::SpacedWeights(DLDataType dtype, const std::vector<Index>& shape, Index gap,
                             const std::function<double()>& draw, CUstream stream) {
  std::vector<Index> spaced = shape;
  spaced.back() += gap;
  whole_ = WeightInput(dtype, spaced, draw, stream);
  const DLTensor& whole = *whole_.get();
  view_ = TensorView(address_of(whole), whole.device.device_id, dtype, {shape.begin(), shape.end()},
                     {whole.strides, whole.strides + whole.ndim});
}

void DraftBatch::draw(const delta_rule::Descriptor& descriptor, const DeltaRuleWorkload& workload,
                      const SequenceBatch& batch, std::uint64_t seed, CUstream stream) {
  const int most = std::min(workload.drafts, descriptor.draft_tokens);
  // Those of padding requests must be ignored.
  std::vector<int> draft_lens(workload.batch.lengths.size(), most);
  std::vector<int> accepted_lens = draft_lens;
  std::vector<int> request_of_token(batch.tokens(), -1);
  requests_.clear();
  for (std::size_t r = 0; r < draft_lens.size(); ++r) {
    if (workload.batch.padding && r % 3 == 1) continue;
    DeltaRequest request{batch.sequences().at(requests_.size())};
    const int length = request.end - request.begin;
    const std::uint64_t random = hash(hash(seed) + r);
    // Half of the prompts keep clear of drafts, and so go in chunks.
    if (length <= 1 + descriptor.draft_tokens || random >> 63 == 0) {
      request.drafts = std::clamp(r % 5 == 4 ? length : length - 1, 0, most);
      request.accepted = request.has_state ? static_cast<int>(random % (most + 1)) : 0;
    }
    draft_lens[r] = request.drafts;
    accepted_lens[r] = request.accepted;
    std::fill_n(request_of_token.begin() + request.begin, length,
                static_cast<int>(requests_.size()));
    requests_.push_back(request);
  }
  device_requests_ = to_device(requests_, stream);
  request_of_token_ = to_device(request_of_token, stream);
  if (descriptor.draft_tokens == 0) return;
  draft_lens_.assign(draft_lens, stream);
  accepted_lens_.assign(accepted_lens, stream);
}

void DraftBatch::describe(DeltaParams& params) const {
  params.requests = data_of<DeltaRequest>(device_requests_);
  params.request_of_token = data_of<int>(request_of_token_);
}

}  // namespace kiln::reference
