#include "reference/append_problem.h"

#include <kiln/attention.h>

#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "descriptor/tensor_check.h"
#include "reference/row_judge.h"

namespace kiln::reference {
namespace {

using append::Descriptor;
using append::Scales;

constexpr Index kPositions = 512;
// Of a product and a sum in floats, relative to the terms.
constexpr double kFloatSlack = 0x1p-22;

// The keys, or the values.
struct Side {
  const char* name;
  const char* cache_name;
  const char* scale_name;
  Format format;
  Index dim;
  Index scale_width;  // elements that share a scale
  bool rotated;
  float cpu_scale;
  MirroredTensor source, cache, scale;
  TensorView cpu_scale_view;

  [[nodiscard]] const DLTensor* scale_argument() const {
    return scale.get() != nullptr ? scale.get() : cpu_scale_view.get();
  }
};

class AppendProblem final : public Problem {
 public:
  AppendProblem(const Descriptor& descriptor, const AppendWorkload& workload)
      : descriptor_(descriptor),
        workload_(workload),
        page_size_(std::max(descriptor.page_size, 1)),
        pages_((workload.tokens + workload.tokens / 4 + 3) / page_size_ + 1),
        keys_{"k",
              "k_cache",
              "k_scale",
              grouped() ? Format::kElement : descriptor.kv_format,
              descriptor.head_dim,
              descriptor.head_dim,
              descriptor.rope_dim > 0,
              0.02F},
        values_{"v",
                "v_cache",
                "v_scale",
                descriptor.kv_format,
                descriptor.value_dim,
                descriptor.value_width(),
                false,
                3} {
    allocate_side(keys_);
    allocate_side(values_);
    slots_ = index_tensor();
    if (descriptor.rope_dim > 0) allocate_rope();
    args_ = {.size = sizeof args_,
             .k = keys_.source.get(),
             .v = values_.source.get(),
             .k_cache = keys_.cache.get(),
             .v_cache = values_.cache.get(),
             .slots = slots_.get(),
             .positions = positions_.get(),
             .cos_sin = cos_sin_.get(),
             .q = q_.get(),
             .k_scale = keys_.scale_argument(),
             .v_scale = values_.scale_argument()};

    const OwnedStream stream;
    for (const auto& [name, tensor] : tensors()) tensor->upload(stream.handle());
    redraw(0, stream.handle());
  }

  [[nodiscard]] const void* args() const override { return &args_; }

  [[nodiscard]] Work work() const override {
    const auto side_bytes = [&](const Side& side) {
      const Index scales = computes_scales(side) ? side.dim / side.scale_width : 0;
      return descriptor_.kv_heads * (side.dim * (2 + bytes_of(side.format)) +
                                     (descriptor_.exponent_scales() ? 1 : 4) * scales);
    };
    const Index rope_bytes = 4 * descriptor_.rope_dim * q_heads();
    return {.bytes = static_cast<double>(workload_.tokens *
                                         (side_bytes(keys_) + side_bytes(values_) + rope_bytes))};
  }

  void poison_outputs(CUstream stream) override {
    for (const auto& [name, tensor] : tensors()) tensor->restore(stream);
  }

  Verdict verify(CUstream stream) override {
    for (const auto& [name, tensor] : tensors()) tensor->download(stream);
    RowJudge judge;
    for (Index token = 0; token < workload_.tokens; ++token) {
      for (Index head = 0; head < q_heads(); ++head) {
        judge.check_row(q_, q_.offset({token, head}), source_row(q_, token, head, true), "q", token,
                        head);
      }
      const auto slot = static_cast<Index>(slots_.input(slots_.offset({token})));
      if (slot < 0 || slot >= pages_ * page_size_) continue;
      for (Index head = 0; head < descriptor_.kv_heads; ++head) {
        check_cached_row(keys_, token, head, slot, judge);
        check_cached_row(values_, token, head, slot, judge);
      }
    }
    Verdict verdict = judge.verdict();
    for (const auto& [name, tensor] : tensors()) tensor->check_rest_unchanged(name, verdict);
    return verdict;
  }

  void redraw(std::uint64_t seed, CUstream stream) override {
    std::mt19937_64 random(seed);
    std::vector<Index> slots(pages_ * page_size_);
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::shuffle(slots, random);
    draw_indices(slots_, std::ssize(slots), 3, [&](Index token) { return slots[token]; }, stream);
    if (descriptor_.rope_dim == 0) return;
    draw_indices(positions_, kPositions, 4, [&](Index) { return random() % kPositions; }, stream);
  }

 private:
  [[nodiscard]] bool grouped() const { return descriptor_.scales == Scales::kGroup; }
  [[nodiscard]] bool paged() const { return descriptor_.page_size > 0; }
  [[nodiscard]] Index gap() const { return workload_.layout == "strided" ? kVectorLength : 0; }
  [[nodiscard]] Index q_heads() const {
    return descriptor_.rope_dim > 0 ? workload_.group * descriptor_.kv_heads : 0;
  }
  [[nodiscard]] bool computes_scales(const Side& side) const {
    return side.format != Format::kElement && descriptor_.scales != Scales::kTensor;
  }

  std::vector<std::pair<const char*, MirroredTensor*>> tensors() {
    std::vector<std::pair<const char*, MirroredTensor*>> all = {
        {"q", &q_}, {"slots", &slots_}, {"positions", &positions_}, {"cos_sin", &cos_sin_}};
    for (Side* side : {&keys_, &values_}) {
      all.insert(all.end(), {{side->name, &side->source},
                             {side->cache_name, &side->cache},
                             {side->scale_name, &side->scale}});
    }
    return all;
  }

  [[nodiscard]] MirroredTensor index_tensor() const {
    return MirroredTensor::spaced(workload_.int32_indices ? kInt32 : kInt64, workload_.tokens,
                                  gap() + 1);
  }

  // `inner` follows the axes of the slot.
  [[nodiscard]] MirroredTensor slot_tensor(DLDataType dtype, std::vector<Index> inner,
                                           bool heads_first) const {
    if (paged()) inner.insert(inner.begin(), page_size_);
    inner.insert(inner.begin(), pages_);
    std::vector<int> order(inner.size());
    std::iota(order.begin(), order.end(), 0);
    if (heads_first) std::swap(order[paged() ? 1 : 0], order[paged() ? 2 : 1]);
    return {dtype, inner, gap(), order};
  }

  [[nodiscard]] Index slot_offset(const MirroredTensor& tensor, Index slot, Index inner) const {
    return paged() ? tensor.offset({slot / page_size_, slot % page_size_, inner})
                   : tensor.offset({slot, inner});
  }

  MirroredTensor random_rows(Index heads, Index dim) {
    MirroredTensor rows(dtype_of(descriptor_.dtype), {workload_.tokens, heads, dim}, gap());
    const bool extreme = workload_.values == "extreme";
    // Rotated queries and 16-bit keys must stay finite.
    const int top_exponent = descriptor_.dtype == ElementType::kBf16 ? 17 : 12;
    for (Index row = 0; row < workload_.tokens * heads; ++row) {
      const int exponent = top_exponent - static_cast<int>(row % 41);
      const double size = !extreme ? 1 : row % 13 == 5 ? 0 : std::ldexp(1, exponent);
      const Index first = rows.offset({row / heads, row % heads});
      for (Index column = 0; column < dim; ++column) {
        rows.set(first + column, size * normal(hash(++draws_)));
      }
      if (extreme && row % 17 == 3) rows.set(first + row % dim, std::nan(""));
    }
    return rows;
  }

  void allocate_side(Side& side) {
    const Index heads = descriptor_.kv_heads;
    const bool heads_first = workload_.layout == "hnd";
    side.source = random_rows(heads, side.dim);
    side.cache =
        slot_tensor(dtype_of(side.format, descriptor_.dtype), {heads, side.dim}, heads_first);
    if (computes_scales(side) && descriptor_.exponent_scales()) {
      side.scale = slot_tensor({kDLFloat8_e8m0fnu, 8, 1}, {append::kExponentBytes}, false);
    } else if (computes_scales(side)) {
      side.scale =
          slot_tensor(kFloat32, {heads * side.dim / side.scale_width}, heads_first && !grouped());
    } else if (side.format != Format::kElement) {
      allocate_given_scale(side);
    }
  }

  void allocate_given_scale(Side& side) const {
    const std::string& kind = workload_.given_scales;
    if (kind == "cpu") {
      side.cpu_scale_view = TensorView(&side.cpu_scale, 0, kFloat32, {});
      side.cpu_scale_view->device.device_type = kDLCPU;
    } else if (kind == "head") {
      side.scale = MirroredTensor::spaced(kFloat32, descriptor_.kv_heads, gap() + 1);
      for (Index head = 0; head < descriptor_.kv_heads; ++head) {
        side.scale.set(side.scale.offset({head}), side.cpu_scale * (1 + 0.3 * (head % 7)));
      }
    } else if (kind != "none") {
      side.scale = MirroredTensor(kFloat32, std::vector<Index>(kind == "single" ? 1 : 0, 1));
      side.scale.set(0, side.cpu_scale);
    }
  }

  void allocate_rope() {
    const Index angles = descriptor_.rope_dim / 2;
    positions_ = index_tensor();
    cos_sin_ = MirroredTensor(workload_.narrow_table ? dtype_of(descriptor_.dtype) : kFloat32,
                              {kPositions, 2 * angles}, gap());
    for (Index position = 0; position < kPositions; ++position) {
      for (Index i = 0; i < angles; ++i) {
        // Unrelated angles show a wrong index, where a model's slow ones are all nearly 0.
        const double angle = 3 * normal(hash(++draws_));
        cos_sin_.set(cos_sin_.offset({position, i}), std::cos(angle));
        cos_sin_.set(cos_sin_.offset({position, angles + i}), std::sin(angle));
      }
    }
    if (q_heads() > 0) q_ = random_rows(q_heads(), descriptor_.head_dim);
  }

  // Under out_of_range, one index in every `period` lies outside 0 to `end` - 1.
  template <typename Draw>
  void draw_indices(MirroredTensor& tensor, Index end, Index period, Draw draw, CUstream stream) {
    // The low 32 bits of the last would be in range.
    const Index huge = workload_.int32_indices ? std::numeric_limits<int>::max() : Index{1} << 32;
    const std::array<Index, 4> outside = {-1, end, -1000, huge};
    for (Index token = 0; token < workload_.tokens; ++token) {
      const bool stray = workload_.out_of_range && token % period == 1;
      const Index index = stray ? outside[token / period % 4] : static_cast<Index>(draw(token));
      tensor.set(tensor.offset({token}), static_cast<double>(index));
    }
    tensor.upload(stream);
  }

  [[nodiscard]] std::vector<Expected> source_row(const MirroredTensor& source, Index token,
                                                 Index head, bool rotated) const {
    std::vector<Expected> row(source.get()->shape[2]);
    const Index first = source.offset({token, head});
    for (Index i = 0; i < std::ssize(row); ++i) row[i].value = source.input(first + i);
    if (!rotated) return row;

    const auto position = static_cast<Index>(positions_.input(positions_.offset({token})));
    const Index table_row = cos_sin_.offset({std::clamp<Index>(position, 0, kPositions - 1)});
    const Index angles = descriptor_.rope_dim / 2;
    for (Index i = 0; i < angles; ++i) {
      Expected& real = row[descriptor_.rope_interleaved ? 2 * i : i];
      Expected& imaginary = row[descriptor_.rope_interleaved ? 2 * i + 1 : angles + i];
      const double cos = cos_sin_.input(table_row + i);
      const double sin = cos_sin_.input(table_row + angles + i);
      const double x = real.value;
      const double y = imaginary.value;
      const double slack = kFloatSlack * (std::abs(x) + std::abs(y));
      real = {x * cos - y * sin, slack};
      imaginary = {y * cos + x * sin, slack};
    }
    return row;
  }

  [[nodiscard]] double given_scale(const Side& side, Index head) const {
    if (side.scale_argument() == nullptr) return 1;
    if (side.scale.get() == nullptr) return side.cpu_scale;
    return side.scale.input(workload_.given_scales == "head" ? side.scale.offset({head}) : 0);
  }

  [[nodiscard]] Expected computed_scale(const Side& side, std::span<const Expected> values) const {
    double largest = 0;
    for (const Expected& each : values) largest = std::max(largest, std::abs(each.value));
    const double scale = std::max(largest / largest_fp8(static_cast<int>(side.format)), 0x1p-126);
    if (descriptor_.exponent_scales())
      return {std::exp2(std::max(std::ceil(std::log2(scale)), -64.0))};
    return {scale, 4 * kFloatSlack * scale};
  }

  void check_cached_row(Side& side, Index token, Index head, Index slot, RowJudge& judge) const {
    std::vector<Expected> row = source_row(side.source, token, head, side.rotated);
    for (Index first = 0; side.format != Format::kElement && first < side.dim;
         first += side.scale_width) {
      const std::span<Expected> sharers = std::span(row).subspan(first, side.scale_width);
      // The stored values are judged by the scale that was stored with them.
      const double scale =
          computes_scales(side)
              ? side.scale.take(slot_offset(side.scale, slot, head + first / side.scale_width))
              : given_scale(side, head);
      if (computes_scales(side)) {
        judge.check_value(scale, computed_scale(side, sharers), side.scale_name, token, head);
      }
      for (Expected& each : sharers) {
        each = {static_cast<float>(each.value / scale), 2 * each.slack / scale};
      }
    }
    judge.check_row(side.cache, slot_offset(side.cache, slot, head), row, side.cache_name, token,
                    head);
  }

  Descriptor descriptor_;
  AppendWorkload workload_;
  Index page_size_;  // flat slots are pages of one
  Index pages_;
  std::uint64_t draws_ = 0;

  Side keys_, values_;
  MirroredTensor slots_, positions_, cos_sin_, q_;
  kiln_append_args args_{};
};

}  // namespace

std::unique_ptr<Problem> make_append_problem(const Descriptor& descriptor,
                                             const AppendWorkload& workload) {
  return std::make_unique<AppendProblem>(descriptor, workload);
}

}  // namespace kiln::reference
