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
  const double each_us =
      tile_us(busy_us, weight_bytes * (multicast ? 0.75 : 1), cut.width * row_bytes) *
      (multicast ? pairing : 1) * (tiles.stages < 4 ? 1.05 : 1);
  // DRAM prefers 256 bytes of a row to 128.
  const double dram_bytes =
      tiles_of_weights * (weight_bytes * (tiles.depth * operand_bytes(shape) == 128 ? 1.04 : 1) +
                          cut.tiles * output_bytes);
  return grid_us(tiles_of_weights * cut.tiles, each_us, dram_bytes) +
         (shape.is_fp8() ? quantize_us(shape, load) : 0);
}

// Each width is another copy of the main loop to compile.
int token_step(int token_tile) {
  if (token_tile <= 32 || token_tile % 16 != 0) return 8;
  return token_tile > 176 && token_tile % 32 == 0 ? 32 : 16;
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
    // No more than there can be tiles, so each block's first record lies within the workspace.
    const std::int64_t blocks = std::min(call.most_token_tiles * weight_tiles(shape_, tiles_),
                                         std::int64_t{sm_count_} * tiles_.blocks_per_sm);
    gemm_.launch(round_up<std::int64_t>(blocks, tiles_.cluster_blocks()), &params, stream);
  }

 private:
  void quantize(const Call& call, const Scratch& scratch, const Stream& stream) const {
    const DLTensor* fixed = call.weights->input_scales;
    const QuantizeParams params{
        .x = call.x,
        .x_stride = call.x_stride,
        .rows = call.x_rows,
        .bytes = scratch.bytes,
        .scales = scratch.scales,
        .fixed_scale = fixed == nullptr ? nullptr : address_of<const float>(*fixed)};
    quantize_.launch(ceil_div<std::int64_t>(call.x_rows, quantized_rows_per_block(shape_)), &params,
                     stream);
  }

  [[nodiscard]] WgmmaParams gemm_params(const Call& call, const Scratch& scratch) const {
    const bool fp8 = shape_.is_fp8();
    const void* x = fp8 ? static_cast<const void*>(scratch.bytes) : call.x;
    const std::int64_t x_stride = fp8 ? quantized_pitch(shape_) : call.x_stride;
    const DLTensor* scales = call.weights->scales;
    const DLTensor& values = *call.weights->values;
    return {
        .weights = weight_map(shape_, address_of(values), stride_of(values, 1),
                              stride_of(values, 0), tiles_.weight_rows / tiles_.cluster_blocks()),
        .contiguous_x = shape_.gathers ? TensorMap{}
                                       : encode_tensor_map(
                                             x, shape_.depth,
                                             {{call.x_rows, x_stride, box_rows(tiles_.token_tile)}},
                                             operand_bytes(shape_)),
        .grouping = call.grouping,
        .epilogue = epilogue_of(shape_, *call.weights),
        .weight_scales = fp8 ? address_of<const float>(*scales) : nullptr,
        .scale_expert_stride = fp8 ? stride_of(*scales, 0) : 0,
        .x_scales = scratch.scales,
        .gathered_x = x,
        .out = call.out,
        .out_stride = call.out_stride,
        .x_stride_bytes = static_cast<unsigned>(x_stride * operand_bytes(shape_)),
        // The quantising kernel has waited for the grouping.
        .grouping_is_old = call.grouping_is_old || fp8};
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
    if (target.arch != "sm_90a") return found;
    for (const int weight_rows : {64, 128, 256}) {
      for (const int row_bytes : {128, 256, 512}) {
        const Tiles plain{.token_tile = token_tile,
                          .token_step = token_step(token_tile),
                          .stream_weights = reads_weights_once(load, token_tile) ? 1 : 0,
                          .weight_rows = weight_rows,
                          .warpgroups = weight_rows == 64 ? 1 : 2,
                          .depth = row_bytes / operand_bytes(shape),
                          .stages = 8,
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
