#include "reference/state_batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "descriptor/tensor.h"
#include "ops/resources.h"
#include "reference/compare.cuh"

namespace kiln::reference {
namespace {

constexpr int kSpareSlots = 2;

// With other values in the gaps.
template <typename T>
std::vector<T> spaced_out(const std::vector<int>& values, Index stride) {
  std::vector<T> spaced(values.size() * stride, 1);
  for (Index i = 0; i < std::ssize(values); ++i) spaced[i * stride] = static_cast<T>(values[i]);
  return spaced;
}

}  // namespace

SequenceBatch::SequenceBatch(const StateWorkload& workload) : workload_(workload) {}

Index SequenceBatch::pool_slots() const {
  return std::ssize(workload_.lengths) + (workload_.state_slots ? kSpareSlots : 0);
}

std::vector<int> SequenceBatch::draw_starts(std::uint64_t seed, std::mt19937_64& random) const {
  std::vector<int> lengths = workload_.lengths;
  if (seed != 0 && workload_.q_starts) {
    std::ranges::shuffle(lengths, random);
    for (int& length : lengths) length -= static_cast<int>(random() % (length / 2 + 1));
  }
  std::vector<int> starts = {workload_.padded_tokens / 3};
  for (const int length : lengths) starts.push_back(starts.back() + length);
  return starts;
}

void SequenceBatch::draw(std::uint64_t seed, CUstream stream) {
  std::mt19937_64 random(seed);
  const std::vector<int> starts = draw_starts(seed, random);
  const Index requests = std::ssize(workload_.lengths);
  std::vector<int> slots(pool_slots());
  std::iota(slots.begin(), slots.end(), 0);
  if (workload_.state_slots) std::ranges::shuffle(slots, random);
  slots.resize(requests);

  std::vector<int> flags(requests, 1);
  sequences_.clear();
  for (Index r = 0; r < requests; ++r) {
    if (workload_.has_state != "all") flags[r] = static_cast<int>((r + seed) % 2);
    if (workload_.padding && r % 3 == 1) {
      slots[r] = r % 2 == 1 ? -1 : static_cast<int>(pool_slots());
    } else {
      sequences_.push_back({starts[r], starts[r + 1], slots[r], flags[r] != 0});
    }
  }

  const Index stride = workload_.strided ? 3 : 1;
  if (workload_.q_starts) q_starts_.assign(starts, stream);
  if (workload_.state_slots) {
    state_slots_.assign(HostTensor<int>{spaced_out<int>(slots, stride), {requests}, {stride}},
                        stream);
  }
  if (workload_.has_state != "all") upload_has_state(flags, stream);
}

void SequenceBatch::upload_has_state(const std::vector<int>& flags, CUstream stream) {
  const bool bytes = workload_.has_state == "bool";
  const Index stride = workload_.strided ? 2 : 1;
  if (has_state() == nullptr) {
    has_state_ = allocate<int>(std::ssize(flags) * stride);
    has_state_view_ =
        TensorView(has_state_.data(), current_device(), bytes ? DLDataType{kDLBool, 8, 1} : kInt32,
                   {std::ssize(flags)}, {stride});
  }
  if (bytes) return upload(has_state_, spaced_out<Byte>(flags, stride), stream);
  upload(has_state_, spaced_out<int>(flags, stride), stream);
}

Index SequenceBatch::live_tokens() const {
  Index tokens = 0;
  for (const Sequence& sequence : sequences_) tokens += sequence.end - sequence.begin;
  return tokens;
}

std::string SequenceBatch::name_token(Index token) const {
  for (const Sequence& sequence : sequences_) {
    if (token < sequence.begin || token >= sequence.end) continue;
    return fmt::format("row {} (token {} of {}, {} a state)", token, token - sequence.begin,
                       sequence.end - sequence.begin, sequence.has_state ? "with" : "without");
  }
  return fmt::format("row {} (of no request)", token);
}

TokenInput::TokenInput(ElementType dtype, Index tokens, Index width, Index gap, Index first,
                       Index spacing) {
  const Index filled = round_up<Index>(first + width * spacing, kVectorLength);
  layout_ = {.rows = tokens, .width = filled, .row_stride = filled + gap};
  buffer_ = allocate<Bits>(tokens * layout_.row_stride);
  view_ = TensorView(buffer_.data(), current_device(), dtype_of(dtype), {tokens, width},
                     {layout_.row_stride, spacing}, first);
}

void TokenInput::draw(const Kernel& fill, const SequenceBatch& batch,
                      const Distribution& distribution, CUstream stream) const {
  if (get() == nullptr) return;
  std::vector<FillRow> live;
  for (const Sequence& sequence : batch.sequences()) {
    for (Index token = sequence.begin; token < sequence.end; ++token) {
      live.push_back({layout_.offset(token, 0)});
    }
  }
  buffer_.fill(kPoisonByte, stream);
  fill_rows(fill, buffer_, layout_, live, distribution, stream);
}

InputRows TokenInput::rows() const {
  if (get() == nullptr) return {};
  return {address_of<const Bits>(*get()), layout_.row_stride};
}

TokenOutput::TokenOutput(ElementType dtype, Index tokens, Index channels, Index width, Index gap,
                         const KernelLoader& load)
    : output_({.rows = tokens,
               .groups = channels / width,
               .width = width,
               .row_stride = channels + gap,
               .group_stride = width},
              dtype, load),
      view_(output_.buffer().data(), current_device(), dtype_of(dtype), {tokens, channels},
            {channels + gap, 1}, output_.layout().first) {}

void TokenOutput::poison(CUstream stream) const { output_.buffer().fill(kPoisonByte, stream); }

float* TokenOutput::blank_expected(CUstream stream) {
  output_.expected().fill(kPoisonByte, stream);
  return data_of<float>(output_.expected());
}

Verdict TokenOutput::verify(const SequenceBatch& batch, double tolerance, CUstream stream,
                            float least_rms, const float* term_sizes) {
  const auto name_row = [&](Index token, Index run) {
    return fmt::format("{}, from channel {}", batch.name_token(token),
                       run * output_.layout().width);
  };
  return output_.verify({.compared_rows = batch.tokens(),
                         .writable_rows = batch.tokens(),
                         .tolerance = tolerance,
                         .name_row = name_row,
                         .least_rms = least_rms,
                         .term_sizes = term_sizes},
                        stream);
}

WeightInput::WeightInput(DLDataType dtype, const std::vector<Index>& shape,
                         const std::function<double()>& draw, CUstream stream)
    : tensor_(dtype, shape) {
  std::vector<float> values(std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies()));
  for (Index i = 0; i < std::ssize(values); ++i) {
    tensor_.set(i, draw());
    values[i] = static_cast<float>(tensor_.input(i));
  }
  tensor_.upload(stream);
  floats_ = to_device(values, stream);
}

}  // namespace kiln::reference
