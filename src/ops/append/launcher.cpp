#include "ops/append/launcher.h"

#include <kiln/attention.h>

#include <algorithm>

#include "append/params.h"
#include "descriptor/tensor.h"
#include "ops/rope_table.h"
#include "ops/row_kernel.h"

namespace kiln::append {
namespace {

TokenRows token_rows(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of<unsigned short>(*tensor), stride_of(*tensor, 0), stride_of(*tensor, 1)};
}

class AppendLauncher final : public Launcher {
 public:
  AppendLauncher(const Descriptor& descriptor, const RowLanes& lanes, const Kernel& kernel)
      : descriptor_(descriptor), lanes_(lanes), kernel_(kernel) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_append_args*>(untyped);
    const std::int64_t tokens = args.k->shape[0];
    if (tokens == 0) return;
    const std::int64_t q_heads = args.q != nullptr ? args.q->shape[1] : 0;
    const unsigned key_blocks = blocks_for_rows(tokens * descriptor_.kv_heads, lanes_.key);
    const unsigned value_blocks = blocks_for_rows(tokens * descriptor_.value_rows(), lanes_.value);
    const unsigned query_blocks = blocks_for_rows(tokens * q_heads, lanes_.query);

    Params params{.keys = transfer(*args.k, *args.k_cache, args.k_scale),
                  .values = transfer(*args.v, *args.v_cache, args.v_scale),
                  .queries = token_rows(args.q),
                  .slots = token_indices(args.slots),
                  .positions = token_indices(args.positions),
                  .cos_sin = rope_table(args.cos_sin),
                  .slot_count = args.k_cache->shape[0] * std::max(descriptor_.page_size, 1),
                  .tokens = static_cast<unsigned>(tokens),
                  .q_heads = static_cast<unsigned>(q_heads),
                  .first_value_block = key_blocks,
                  .first_query_block = key_blocks + value_blocks};
    // The kernel takes the groups of the only head for heads.
    if (descriptor_.scales == Scales::kGroup) {
      params.values.source.head_stride = descriptor_.value_width();
      params.values.cache.head_stride = descriptor_.value_width();
    }
    kernel_.launch(key_blocks + value_blocks + query_blocks, &params, stream);
  }

 private:
  [[nodiscard]] CacheArray cache_array(const DLTensor& tensor) const {
    const bool paged = descriptor_.page_size > 0;
    return {address_of(tensor), stride_of(tensor, 0), paged ? stride_of(tensor, 1) : 0,
            stride_of(tensor, paged ? 2 : 1)};
  }

  [[nodiscard]] Transfer transfer(const DLTensor& source, const DLTensor& cache,
                                  const DLTensor* scale) const {
    Transfer transfer{.source = token_rows(&source), .cache = cache_array(cache), .host_scale = 1};
    if (scale == nullptr) return transfer;
    if (descriptor_.scales != Scales::kTensor) {
      transfer.scales = cache_array(*scale);
    } else if (is_on_cpu(*scale)) {
      transfer.host_scale = *address_of<const float>(*scale);
    } else {
      const bool per_head = scale->ndim == 1 && scale->shape[0] > 1;
      transfer.scales = {.data = address_of(*scale),
                         .head_stride = per_head ? stride_of(*scale, 0) : 0};
    }
    return transfer;
  }

  Descriptor descriptor_;
  RowLanes lanes_;
  Kernel kernel_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const RowLanes& lanes,
                                        const Kernel& kernel) {
  return std::make_unique<AppendLauncher>(descriptor, lanes, kernel);
}

}  // namespace kiln::append
