// The wgmma backend: its best guesses, and its launches.
#include <algorithm>

#include "descriptor/tensor.h"
#include "driver/tensor_map.h"
#include "gemm/wgmma_params.h"
#include "ops/gemm/backend.h"
#include "ops/gemm/common.h"
#include "ops/gemm/cost.h"
#include "ops/gemm/wgmma_tiles.h"
#include "ops/resources.h"

namespace kiln::gemm {
namespace wgmma {
namespace {

constexpr int kStripeMb = 8;
// The widest tile of 256 weight rows that FP8's two sets of sums allow. It is short of registers,
// and pays only by sparing many tiles. 16-bit weights take a wider one, which skewed routing needs.
constexpr int kWidestFp8Tile = 144;
// Finding a tile and storing it take this long, however few its bytes.
constexpr double kLeastTileUs = 0.72;

double quantize_us(const Shape& shape, const Load& load) {
  // How many rows share a gathered token is not known here; 8 is usual.
  const double rows = load.experts * load.rows / (shape.gathers ? 8 : 1);
  return 2 + rows * shape.depth * 3 / kDramBytesPerUs;
}

double cost_us(const Shape& shape, const Load& load, const Tiles& tiles) {
  const TokenCut cut = token_cut(load, tiles.token_tile, tiles.token_step);
  const double row_bytes = round_up(shape.depth, tiles.depth) * operand_bytes(shape);
  const double weight_bytes = tiles.weight_rows * row_bytes;
  const double tiles_of_weights = load.experts * weight_tiles(shape, tiles);

  // A byte of weights takes the tensor cores as long in FP8 as in 16 bits. A lone warpgroup leaves
  // gaps, above all while it adds up FP8 spans.
  const double lone_warpgroup = shape.is_fp8() ? 1.6 : 1.3;
  const double product_us =
      weight_bytes * cut.width / kSmFlopsPerUs * (tiles.warpgroups == 1 ? lone_warpgroup : 1);
  // Without writer warps, only the warpgroups' drift lets stores overlap products.
  const double output_bytes = cut.width * tile_outputs(shape, tiles) * kElementBytes;
  const double store_us = output_bytes / kSmL2BytesPerUs;
  const double busy_us = tiles.writer_warps != 0 ? std::max(product_us, store_us) + 0.2 * store_us
                                                 : product_us + 0.7 * store_us;
  // Multicast spares L2 but not an SM's own port, and each block waits for the other. Over many
  // token tiles power sets the clock, and the traffic that it saves outweighs the waits.
  const bool multicast = tiles.multicast != 0;
  const double pairing = cut.tiles >= 8 ? 0.98 : 1.03;
  const double each_us = tile_us(std::max(busy_us, kLeastTileUs),
                                 weight_bytes * (multicast ? 0.75 : 1), cut.width * row_bytes) *
                         (multicast ? pairing : 1) * (tiles.stages < 4 ? 1.05 : 1) *
                         (tiles.token_tile == kWidestFp8Tile ? 1.08 : 1);
  // DRAM prefers 256 bytes of a row to 128.
  const double dram_bytes =
      tiles_of_weights * (weight_bytes * (tiles.depth * operand_bytes(shape) == 128 ? 1.04 : 1) +
                          (tiles.striped() ? 0 : cut.tiles * output_bytes));
  const double hidden_combine_us =
      tiles.striped() ? tiles_of_weights * cut.tiles * output_bytes / kDramBytesPerUs / 2 : 0;
  return grid_us(tiles_of_weights * cut.tiles, each_us, dram_bytes) - hidden_combine_us +
         (shape.is_fp8() ? quantize_us(shape, load) : 0);
}

// Each width is another copy of the main loop to compile.
int token_step(int token_tile) {
  if (token_tile <= 32 || token_tile % 16 != 0) return 8;
  return token_tile > 176 && token_tile % 32 == 0 ? 32 : 16;
}

// When L2 cannot hold the whole output, but can hold a stripe and the input that each one rereads.
bool stripes_pay(const Tiles& tiles, const Shape& shape, const Load& load) {
  const double rows_mb = load.experts * load.rows / (1 << 20);
  return rows_mb * shape.outputs * kElementBytes > 40 &&
         rows_mb *
                 std::max(shape.depth * operand_bytes(shape), tiles.weight_rows * kElementBytes) <=
             kStripeMb;
}

// The plain tiles, and those of their variants that could pay.
std::vector<Tiles> variants_of(const Tiles& plain, const Shape& shape, const Load& load) {
  const int most_multicast = load.rows > plain.token_tile ? 1 : 0;
  const int most_writers = load.rows >= 24 && shape.depth * operand_bytes(shape) <= 2048 ? 1 : 0;
  std::vector<Tiles> variants;
  Tiles tiles = plain;
  for (tiles.multicast = 0; tiles.multicast <= most_multicast; ++tiles.multicast) {
    for (tiles.writer_warps = 0; tiles.writer_warps <= most_writers; ++tiles.writer_warps) {
      variants.push_back(tiles);
    }
  }
  if (stripes_pay(plain, shape, load)) {
    Tiles& striped = variants.emplace_back(plain);
    striped.stripe_mb = kStripeMb;
    striped.writer_warps = shape.depth <= plain.depth ? most_writers : 0;
  }
  return variants;
}

struct Scratch {
  unsigned char* bytes;
  float* scales;
  std::size_t size;
};

Scratch carve(CUdeviceptr base, const Shape& shape, std::int64_t rows) {
  WorkspaceCarver carver(base);
  return {carver.take<unsigned char>(rows * quantized_pitch(shape)), carver.take<float>(rows),
          carver.bytes()};
}

class WgmmaLauncher final : public GemmLauncher {
 public:
  WgmmaLauncher(const Shape& shape, const Tiles& tiles, std::span<const Kernel> kernels,
                int sm_count)
      : shape_(shape),
        tiles_(tiles),
        gemm_(kernels.front()),
        quantize_(kernels.back()),
        sm_count_(sm_count) {}

  void launch(const Call& call, const Stream& stream) const override {
    const Scratch scratch = carve(call.scratch, shape_, call.x_rows);
    const WgmmaParams params = gemm_params(call, scratch);
    if (shape_.is_fp8()) quantize(call, scratch, stream);
    gemm_.launch(blocks(call), &params, stream);
  }

  [[nodiscard]] Stripes stripes(const Call& call) const override {
    if (!tiles_.striped()) return {};
    const int tiles = weight_tiles(shape_, tiles_);
    const std::int64_t bytes = call.x_rows * shape_.outputs * kElementBytes;
    int count = 1;
    for (int more = 2; more <= std::min(tiles, kMostStripes); ++more) {
      if (tiles % more == 0 && bytes / count > std::int64_t{tiles_.stripe_mb} << 20) count = more;
    }
    const int columns = shape_.outputs / count;
    const int storing_warps = tiles_.warpgroups * (tiles_.writer_warps != 0 ? 1 : 4);
    return {call.stripe_reports, call.x_rows * columns, columns, blocks(call) * storing_warps};
  }

 private:
  // No more than there can be tiles, so each block's first record lies within the workspace.
  [[nodiscard]] int blocks(const Call& call) const {
    const std::int64_t most = std::min(call.most_token_tiles * weight_tiles(shape_, tiles_),
                                       std::int64_t{sm_count_} * tiles_.blocks_per_sm);
    return round_up(static_cast<int>(most), tiles_.cluster_blocks());
  }

  void quantize(const Call& call, const Scratch& scratch, const Stream& stream) const {
    const DLTensor* fixed = call.weights->input_scales;
    const QuantizeParams params{
        .x = call.x,
        .x_stride = call.x_stride,
        .rows = call.x_rows,
        .bytes = scratch.bytes,
        .scales = scratch.scales,
        .fixed_scale = fixed == nullptr ? nullptr : address_of<const float>(*fixed),
        .x_is_old = !call.grouping_is_old};
    quantize_.launch(ceil_div<std::int64_t>(call.x_rows, quantized_rows_per_block(shape_)), &params,
                     stream);
  }

  [[nodiscard]] WgmmaParams gemm_params(const Call& call, const Scratch& scratch) const {
    const bool fp8 = shape_.is_fp8();
    const void* x = fp8 ? static_cast<const void*>(scratch.bytes) : call.x;
    const std::int64_t x_stride = fp8 ? quantized_pitch(shape_) : call.x_stride;
    const DLTensor* scales = call.weights->scales;
    const DLTensor& values = *call.weights->values;
    const Stripes layout = stripes(call);
    return {
        .weights = weight_map(shape_, address_of(values), stride_of(values, 1),
                              stride_of(values, 0), tiles_.weight_rows / tiles_.cluster_blocks()),
        .contiguous_x = shape_.gathers ? TensorMap{}
                                       : encode_tensor_map(
                                             x, shape_.depth,
                                             {{call.x_rows, x_stride, box_rows(tiles_.token_tile)}},
                                             operand_bytes(shape_)),
        .grouping = call.grouping,
        .stripes = layout,
        .epilogue = epilogue_of(shape_, *call.weights),
        .weight_scales = fp8 ? address_of<const float>(*scales) : nullptr,
        .scale_expert_stride = fp8 ? stride_of(*scales, 0) : 0,
        .x_scales = scratch.scales,
        .gathered_x = x,
        .out = call.out,
        .out_stride = layout.columns > 0 ? layout.columns : call.out_stride,
        .x_stride_bytes = static_cast<unsigned>(x_stride * operand_bytes(shape_)),
        .grouping_is_old = call.grouping_is_old};
  }

  Shape shape_;
  Tiles tiles_;
  Kernel gemm_;
  Kernel quantize_;
  int sm_count_;
};

class WgmmaBackend final : public Backend {
 public:
  // Each with all the stages that fit.
  [[nodiscard]] std::vector<Option> options(const Shape& shape, const Load& load, int token_tile,
                                            const Target& target) const override {
    std::vector<Option> found;
    if (target.arch != "sm_90a" || (token_tile == kWidestFp8Tile && !shape.is_fp8())) return found;
    for (const int weight_rows : {64, 128, 256}) {
      for (const int row_bytes : {128, 256, 512}) {
        const Tiles plain{.token_tile = token_tile,
                          .token_step = token_step(token_tile),
                          .stream_weights = reads_weights_once(load, token_tile) ? 1 : 0,
                          .weight_rows = weight_rows,
                          .warpgroups = weight_rows == 64 ? 1 : 2,
                          .depth = row_bytes / operand_bytes(shape),
                          .stages = weight_rows == 64 ? 8 : 12,
                          .blocks_per_sm = 1};
        for (Tiles tiles : variants_of(plain, shape, load)) {
          while (tiles.stages >= 3 && !objection(shape, tiles, target).empty()) --tiles.stages;
          if (tiles.stages < 3) continue;
          found.push_back({[tiles] { return to_config(tiles); }, cost_us(shape, load, tiles)});
        }
      }
    }
    std::ranges::stable_sort(found, {}, &Option::cost_us);
    return found;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Shape& shape, int token_tile,
                                                const Config& config,
                                                const Target& target) const override {
    return kernel_specs(shape, legal_tiles(shape, token_tile, config, target), target);
  }

  [[nodiscard]] std::unique_ptr<GemmLauncher> launcher(const Shape& shape, int token_tile,
                                                       const Config& config,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return std::make_unique<WgmmaLauncher>(shape, legal_tiles(shape, token_tile, config, target),
                                           loaded, target.sm_count);
  }

  [[nodiscard]] std::size_t scratch_bytes(const Shape& shape, std::int64_t x_rows) const override {
    return shape.is_fp8() ? carve(0, shape, x_rows).size : 0;
  }
};

}  // namespace
}  // namespace wgmma

const Backend& wgmma_backend() {
  static const wgmma::WgmmaBackend backend;
  return backend;
}

}  // namespace kiln::gemm
