// The packed backend: its best guesses, and its launches.
#include <algorithm>
#include <optional>

#include "driver/tensor_map.h"
#include "gemm/packed_gemm_params.h"
#include "ops/gemm/backend.h"
#include "ops/gemm/common.h"
#include "ops/gemm/cost.h"
#include "ops/gemm/packed_shape.h"
#include "ops/gemm/packed_tiles.h"
#include "ops/gemm/wgmma_tiles.h"
#include "ops/resources.h"

namespace kiln::gemm {
namespace packed {
namespace {

// Up to this token tile, widening takes longer than the products.
constexpr int kNarrowTile = 64;

// Fitted to times on an H100.
constexpr double kWeightsWidenedPerUs = 90e3;
constexpr double kStageGapUs = 0.25;
constexpr double kUnhiddenWidening = 0.5;  // with one band for each warpgroup; two bands halve it

double cost_us(const Shape& shape, const Load& load, const Tiles& tiles) {
  const PackedLayout layout = packed_layout_of(shape);
  const TokenCut cut = token_cut(load, tiles.token_tile, tiles.token_step);
  const int steps = ceil_div(shape.depth, tiles.depth);
  const double depth = steps * tiles.depth;
  const double weights = tiles.weight_rows * depth;
  const double weight_bytes =
      weights * layout.block_bytes() / (PackedLayout::kBandRows * PackedLayout::kBlockDepth);

  const double widen_us = weights / kWeightsWidenedPerUs;
  const double product_us =
      2 * weights * std::max<double>(cut.width, least_width(tiles)) / kSmFlopsPerUs;
  const int bands = tiles.weight_rows / (tiles.warpgroups * PackedLayout::kBandRows);
  const double compute_us = (std::max(widen_us, product_us) +
                             std::min(widen_us, product_us) * kUnhiddenWidening / bands) *
                                (tiles.warpgroups * bands < 3 ? 1.5 : 1) +
                            steps * kStageGapUs;
  const double each_us = tile_us(compute_us, weight_bytes, cut.width * depth * kElementBytes) *
                         (tiles.stages < 4 ? 1.02 : 1);
  // A tile that overhangs the weights loads as much as any other. L2 hides a little of that.
  const double loaded_bytes = weight_tiles(shape, tiles) * weight_bytes;
  const auto expert_bytes = static_cast<double>(layout.expert_bytes());
  return grid_us(load.experts * weight_tiles(shape, tiles) * cut.tiles, each_us,
                 load.experts * (loaded_bytes > 1.05 * expert_bytes ? loaded_bytes : expert_bytes));
}

int token_step(int token_tile) {
  if (token_tile <= kNarrowTile || token_tile % 16 != 0) return 8;
  return token_tile > 176 && token_tile % 32 == 0 ? 32 : 16;
}

// With the deepest batches and then all the stages that fit.
std::optional<Tiles> filled(const Shape& shape, Tiles tiles, const Target& target) {
  // Four products make a batch long enough, and more only cost registers.
  const int band_rows = tiles.weight_rows / tiles.warpgroups;
  const int deepest = band_rows == PackedLayout::kBandRows ? 64 : 32;
  for (tiles.batch_depth = std::min(deepest, tiles.depth / 2); tiles.batch_depth >= 16;
       tiles.batch_depth /= 2) {
    const int most_overlap = tiles.depth == 2 * tiles.batch_depth ? 1 : 0;
    for (tiles.overlap_stages = most_overlap; tiles.overlap_stages >= 0; --tiles.overlap_stages) {
      for (tiles.stages = 16; tiles.stages >= 3; --tiles.stages) {
        if (objection(shape, tiles, target).empty()) return tiles;
      }
    }
  }
  return std::nullopt;
}

class PackedLauncher final : public GemmLauncher {
 public:
  PackedLauncher(const Shape& shape, const Tiles& tiles, const Kernel& kernel, int sm_count)
      : shape_(shape), tiles_(tiles), kernel_(kernel), sm_count_(sm_count) {}

  void launch(const Call& call, const Stream& stream) const override {
    const DLTensor& weights = *call.weights->values;
    const OuterAxis rows{call.x_rows, call.x_stride, wgmma::box_rows(tiles_.token_tile)};
    const PackedGemmParams params{
        .contiguous_x =
            shape_.gathers ? TensorMap{} : encode_tensor_map(call.x, shape_.depth, {rows}),
        .grouping = call.grouping,
        .epilogue = epilogue_of(shape_, *call.weights),
        .weights = address_of<const unsigned char>(weights),
        .expert_stride_bytes = stride_of(weights, 0),
        .gathered_x = call.x,
        .out = call.out,
        .out_stride = call.out_stride,
        .x_stride_bytes = static_cast<unsigned>(call.x_stride * kElementBytes),
        .grouping_is_old = call.grouping_is_old};
    // No more than there can be tiles, so each block's first record lies within the workspace.
    const std::int64_t blocks =
        std::min<std::int64_t>(call.most_token_tiles * weight_tiles(shape_, tiles_), sm_count_);
    kernel_.launch(static_cast<unsigned>(blocks), &params, stream);
  }

 private:
  Shape shape_;
  Tiles tiles_;
  Kernel kernel_;
  int sm_count_;
};

class PackedBackend final : public Backend {
 public:
  // One for each arrangement of warpgroups, at its best depth.
  [[nodiscard]] std::vector<Option> options(const Shape& shape, const Load& load, int token_tile,
                                            const Target& target) const override {
    std::vector<Option> found;
    if (target.arch != "sm_90a" || !shape.is_packed()) return found;
    const int deepest = token_tile <= kNarrowTile ? 256 : 128;
    for (const auto& [warpgroups, weight_rows] :
         {std::pair{3, 192}, {2, 256}, {4, 256}, {3, 384}, {2, 128}, {1, 64}}) {
      std::optional<Option> best;
      for (int depth = 64; depth <= deepest; depth += 64) {
        const auto tiles = filled(shape,
                                  {.token_tile = token_tile,
                                   .token_step = token_step(token_tile),
                                   .stream_weights = reads_weights_once(load, token_tile) ? 1 : 0,
                                   .weight_rows = weight_rows,
                                   .warpgroups = warpgroups,
                                   .depth = depth},
                                  target);
        if (!tiles) continue;
        const double cost = cost_us(shape, load, *tiles);
        if (!best || cost < best->cost_us) best = {[tiles] { return to_config(*tiles); }, cost};
      }
      if (best) found.push_back(*best);
    }
    std::ranges::stable_sort(found, {}, &Option::cost_us);
    return found;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Shape& shape, int token_tile,
                                                const Config& config,
                                                const Target& target) const override {
    return {kernel_spec(shape, legal_tiles(shape, token_tile, config, target), target)};
  }

  [[nodiscard]] std::unique_ptr<GemmLauncher> launcher(const Shape& shape, int token_tile,
                                                       const Config& config,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return std::make_unique<PackedLauncher>(shape, legal_tiles(shape, token_tile, config, target),
                                            loaded.front(), target.sm_count);
  }

  [[nodiscard]] std::size_t scratch_bytes(const Shape& /*shape*/,
                                          std::int64_t /*x_rows*/) const override {
    return 0;
  }
};

}  // namespace
}  // namespace packed

const Backend& packed_backend() {
  static const packed::PackedBackend backend;
  return backend;
}

}  // namespace kiln::gemm
