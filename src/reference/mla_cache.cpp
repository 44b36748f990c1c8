#include "reference/mla_cache.h"

#include <algorithm>

#include "descriptor/tensor_check.h"
#include "reference/compare.cuh"

namespace kiln::reference {
namespace {

// The order of MlaCacheTensors::kernels().
enum KernelIndex : std::uint8_t { kFill, kDrawScales };

// FP8 values use their range, and their scales bring them back to a deviation of about 1.
constexpr float kFp8Deviation = 50;

// A key's first rope element. Its product with the query's shifts the score.
float key_lead(bool negative, int position) {
  return negative ? -1280 : std::min(static_cast<float>(position) / 8, 2048.0F);
}

}  // namespace

MlaCacheTensors::MlaCacheTensors(const mla::Descriptor& descriptor, const MlaWorkload& workload,
                                 const MlaPages& pages, const KernelLoader& load)
    : descriptor_(descriptor),
      exact_(workload.exact()),
      negative_(workload.logits == "negative"),
      stretched_(descriptor.kv_format != Format::kElement && !exact_ &&
                 (descriptor.group_scales || workload.scales != "none")) {
  for (const KernelSpec& spec : kernels(descriptor)) kernels_.push_back(load(spec));
  const MlaCacheLayout layout = mla_cache_layout(descriptor, workload, pages);
  buffer_ = allocate<Byte>(layout.bytes);
  cache_ = {.data = data_of<Byte>(buffer_),
            .latent = layout.latent,
            .rope = layout.rope,
            .scales = layout.scales,
            .scale = stretched_ && !descriptor.group_scales ? 1 / kFp8Deviation : 1,
            .latent_dim = descriptor.latent_dim};

  const auto view = [&](const CachePart& part, DLDataType dtype, Index width) -> TensorView {
    const Index bytes = dtype.bits / 8;
    std::vector<std::int64_t> shape = {pages.slots, width};
    std::vector<std::int64_t> strides = {part.slot_stride / bytes, 1};
    if (!pages.flat) {
      shape.insert(shape.begin(), pages.count);
      strides.insert(strides.begin(), part.page_stride / bytes);
    }
    return {buffer_.data(), current_device(), dtype, shape, strides, part.first / bytes};
  };
  latent_ =
      view(layout.latent, dtype_of(descriptor.kv_format, descriptor.dtype), descriptor.latent_dim);
  rope_ = view(layout.rope, dtype_of(descriptor.rope_format(), descriptor.dtype), kMlaRopeDim);
  if (descriptor.exponent_scales()) {
    group_scales_ = view(layout.scales, kMlaExponentType, kMlaExponentBytes);
  } else if (descriptor.group_scales) {
    group_scales_ = view(layout.scales, kFloat32, kMlaScaleGroups);
  }
}

std::vector<KernelSpec> MlaCacheTensors::kernels(const mla::Descriptor& descriptor) {
  return {kernel_spec("fill", descriptor.dtype), kernel_spec("mla_scales", ElementType::kBf16)};
}

void MlaCacheTensors::fill(const std::vector<int>& slots, const std::vector<int>& positions,
                           std::mt19937_64& random, CUstream stream) const {
  const auto fill_part = [&](const CachePart& part, Format format, Index width, bool leads) {
    std::vector<FillRow> rows;
    rows.reserve(slots.size());
    for (std::size_t key = 0; key < slots.size(); ++key) {
      rows.push_back({part.offset(slots[key]) / bytes_of(format),
                      leads ? key_lead(negative_, positions[key]) : 0});
    }
    fill_rows(kernels_[kFill], buffer_, {.width = width}, rows,
              {.seed = random(),
               .deviation = stretched_ && format != Format::kElement ? kFp8Deviation : 1,
               .exact = exact_,
               .format = format},
              stream);
  };
  buffer_.fill(kPoisonByte, stream);
  fill_part(cache_.latent, descriptor_.kv_format, descriptor_.latent_dim, false);
  fill_part(cache_.rope, descriptor_.rope_format(), kMlaRopeDim, true);
  if (!descriptor_.group_scales) return;

  const DeviceBuffer listed = to_device(slots, stream);
  launch(kernels_[kDrawScales],
         MlaScaleParams{.threads = std::ssize(slots) * cache_.groups(),
                        .cache = cache_,
                        .slots = data_of<int>(listed),
                        .seed = random(),
                        .typical = 1 / kFp8Deviation,
                        .exact = exact_},
         stream);
  synchronize(stream);
}

}  // namespace kiln::reference
