#include "ops/mla/launcher.h"

#include <kiln/attention.h>

#include <algorithm>
#include <numbers>

#include "descriptor/tensor.h"
#include "descriptor/tensor_check.h"
#include "driver/tensor_map.h"
#include "mla/params.h"
#include "ops/resources.h"
#include "ops/rope_table.h"

namespace kiln::mla {
namespace {

struct Workspace {
  MergeRecord* records;
  char* partials;
  std::size_t bytes;
};

Workspace carve(CUdeviceptr base, const Descriptor& descriptor, std::int64_t sm_count) {
  const int block_rows = kHopperTile + pool_rows(descriptor, kHopperTile);
  const int row_bytes = descriptor.batch_invariant ? kSumsRowBytes : kMeansRowBytes;
  WorkspaceCarver carver(base);
  return {carver.take<MergeRecord>(2 * sm_count),
          carver.take<char>(sm_count * block_rows * row_bytes), carver.bytes()};
}

RowTensor row_tensor(const DLTensor* tensor, bool has_inner_axis = true) {
  if (tensor == nullptr) return {};
  const int element_bytes = tensor->dtype.bits / 8;
  return {address_of<char>(*tensor), stride_of(*tensor, 0) * element_bytes,
          has_inner_axis ? stride_of(*tensor, 1) * element_bytes : 0};
}

template <typename T>
const T* optional_address(const DLTensor* tensor) {
  return tensor == nullptr ? nullptr : address_of<const T>(*tensor);
}

unsigned slot_count(const DLTensor& cache, int page_size) {
  return static_cast<unsigned>(std::min(cache.shape[0] * std::max(page_size, 1), kMaxExtent + 1));
}

// Leaves room for the kernels to add a tile's length to any key.
int capped(std::int64_t count) {
  return static_cast<int>(std::min<std::int64_t>(count, 0x7ff00000));
}

class MlaLauncher final : public Launcher {
 public:
  MlaLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> kernels,
              const Target& target)
      : descriptor_(descriptor),
        tiles_(tiles),
        kernels_(kernels.begin(), kernels.end()),
        sm_count_(target.sm_count),
        box_keys_(box_keys(descriptor, tiles, target)) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_mla_args*>(untyped);
    const Batch batch = descriptor_.sparse() ? sparse_batch(args) : dense_batch(args);
    if (batch.requests == 0 || batch.tokens == 0) return;

    const Workspace workspace = carve(base, descriptor_, sm_count_);
    const int rows = likely_rows(batch);
    const Grid grid = grid_for(rows);
    const bool tma = box_keys_ > 0 && batch.kv_capacity > 0;
    const bool read_once = std::int64_t{batch.tokens} * descriptor_.q_heads <=
                           std::int64_t{batch.requests} * grid.team_blocks * tiles_.rows();
    Params params{.latent_map = tma ? cache_map(*args.kv_latent) : TensorMap{},
                  .rope_map = tma ? cache_map(*args.kv_rope) : TensorMap{},
                  .batch = batch,
                  .grid = grid,
                  .q_latent = row_tensor(args.q_latent),
                  .q_rope = row_tensor(args.q_rope),
                  .cache = cache(args.kv_latent, args.kv_rope, args.kv_scale),
                  .out = row_tensor(args.out),
                  .lse = row_tensor(args.lse),
                  .device_kv_scale = nullptr,
                  .host_kv_scale = 1,
                  .scale_log2 = static_cast<float>(args.scale * std::numbers::log2e),
                  .evict_first = tiles_.evict_first != 0 && read_once,
                  .records = workspace.records,
                  .partials = workspace.partials,
                  .extra = extra_keys(args),
                  .sinks = optional_address<float>(args.sinks),
                  .positions = token_indices(args.positions),
                  .cos_sin = rope_table(args.cos_sin),
                  .out_scales = row_tensor(args.out_scale),
                  .q_norm_eps = args.q_norm_eps};
    const DLTensor* scale = descriptor_.group_scales ? nullptr : args.kv_scale;
    if (scale != nullptr && is_on_cpu(*scale)) {
      params.host_kv_scale = *address_of<const float>(*scale);
    } else {
      params.device_kv_scale = optional_address<float>(scale);
    }

    const int blocks = grid.teams * grid.team_blocks;
    kernels_[kAttend].launch(blocks, &params, stream);
    kernels_[kMerge].launch(2 * blocks, &params, stream);
  }

 private:
  [[nodiscard]] Cache cache(const DLTensor* latent, const DLTensor* rope,
                            const DLTensor* scales) const {
    const bool paged = latent->ndim == 3;
    return {row_tensor(latent, paged), row_tensor(rope, paged),
            row_tensor(descriptor_.group_scales ? scales : nullptr, paged)};
  }

  [[nodiscard]] ExtraKeys extra_keys(const kiln_mla_args& args) const {
    if (descriptor_.extra_top_k == 0) return {};
    return {.cache = cache(args.extra_latent, args.extra_rope, args.extra_scale),
            .indices = address_of<const int>(*args.extra_indices),
            .row_words = stride_of(*args.extra_indices, 0),
            .slots = slot_count(*args.extra_latent, descriptor_.extra_page_size)};
  }

  [[nodiscard]] Batch dense_batch(const kiln_mla_args& args) const {
    const DLTensor& table = *args.block_table;
    const int entry_words = table.dtype.bits / 32;
    const std::int64_t pages = args.kv_latent->shape[0];
    return {.q_starts = address_of<const int>(*args.q_starts),
            .kv_lens = address_of<const int>(*args.kv_lens),
            .table = address_of<const int>(table),
            .table_row_words = stride_of(table, 0) * entry_words,
            .table_entry_words = entry_words,
            .entry_limit = static_cast<unsigned>(pages),
            .requests = static_cast<int>(table.shape[0]),
            .tokens = static_cast<int>(args.out->shape[0]),
            .kv_capacity = pages == 0 ? 0 : capped(table.shape[1] * descriptor_.page_size)};
  }

  [[nodiscard]] Batch sparse_batch(const kiln_mla_args& args) const {
    const auto tokens = static_cast<int>(args.out->shape[0]);
    return {.q_starts = nullptr,
            .kv_lens = optional_address<int>(args.top_k_lens),
            .table = address_of<const int>(*args.indices),
            .table_row_words = stride_of(*args.indices, 0),
            .table_entry_words = 1,
            .entry_limit = slot_count(*args.kv_latent, descriptor_.page_size),
            .requests = tokens,
            .tokens = tokens,
            .kv_capacity = descriptor_.top_k};
  }

  // Of each request. The lengths are on the device, and a wrong guess only costs time. Where they
  // seem to differ, a team must not be wider than a decode needs.
  [[nodiscard]] int likely_rows(const Batch& batch) const {
    constexpr int kLongestSpeculation = 8;
    const int mean_q = batch.tokens / batch.requests;
    const bool alike = batch.requests == 1 ||
                       (batch.tokens % batch.requests == 0 && mean_q <= kLongestSpeculation);
    return descriptor_.q_heads * (alike ? mean_q : 1);
  }

  // The widest team that leaves no block without rows, or one block under multicast.
  [[nodiscard]] Grid grid_for(int rows) const {
    const int cluster = tiles_.paired() ? 2 : 1;
    const int clusters = ceil_div(rows, cluster * tiles_.rows());
    int team_clusters = std::min(tiles_.team_blocks, sm_count_) / cluster;
    while (clusters % team_clusters != 0) --team_clusters;
    const int team_blocks = team_clusters * cluster;
    // A cut loads a block's queries again and merges its rows: for each 12 rows, about a step's
    // time.
    return {.teams = sm_count_ / team_blocks,
            .team_blocks = team_blocks,
            .team_reciprocal = ceil_div(1U << 31, static_cast<unsigned>(team_blocks)),
            .cut_steps = 1 + std::min(rows, tiles_.rows()) / 12};
  }

  [[nodiscard]] TensorMap cache_map(const DLTensor& tensor) const {
    return encode_tensor_map(address_of(tensor), tensor.shape[2],
                             {{tensor.shape[1], stride_of(tensor, 1), box_keys_},
                              {tensor.shape[0], stride_of(tensor, 0), 1}});
  }

  Descriptor descriptor_;
  Tiles tiles_;
  std::vector<Kernel> kernels_;
  int sm_count_;
  int box_keys_;
};

}  // namespace

std::size_t workspace_bytes(const Descriptor& descriptor, const Target& target) {
  return carve(0, descriptor, target.sm_count).bytes;
}

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target) {
  return std::make_unique<MlaLauncher>(descriptor, tiles, kernels, target);
}

}  // namespace kiln::mla
