#include "ops/gemm/wgmma_tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>

#include "driver/tensor_map.h"
#include "ops/gemm/common.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::gemm::wgmma {
namespace {

constexpr int kQuantizeThreads = 256;

constexpr std::array<TileField<Tiles>, 10> kFields = {{
    {"token_step", &Tiles::token_step, 8, 256},
    {"stream_weights", &Tiles::stream_weights, 0, 1},
    {"weight_rows", &Tiles::weight_rows, 64, 256},
    {"warpgroups", &Tiles::warpgroups, 1, 2},
    {"depth", &Tiles::depth, 64, 512},
    {"stages", &Tiles::stages, 2, 24},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 4},
    {"multicast", &Tiles::multicast, 0, 1},
    {"writer_warps", &Tiles::writer_warps, 0, 1},
    {"stripe_mb", &Tiles::stripe_mb, 0, 32},
}};

int steps(const Shape& shape, const Tiles& tiles) { return ceil_div(shape.depth, tiles.depth); }

// How much of K the FP8 products sum before they are added in FP32.
int span_depth(const Shape& shape) {
  return shape.format == WeightFormat::kFp8Block ? shape.depth_block : 128;
}

std::optional<Registers> registers_of(const Shape& shape, const Tiles& tiles) {
  // wgmma cannot use the first 24 registers, but FP8's running totals can.
  return share_registers(tiles, tiles.token_tile,
                         tiles.slabs() * tiles.token_tile / 2 + part_registers(shape, tiles),
                         (shape.is_fp8() ? 16 : 32) + (shape.bias ? 8 : 0));
}

// One for each tile that the stages can hold parts of, and one for the tile being stored.
int scale_slots(const Shape& shape, const Tiles& tiles) {
  return std::min(ceil_div(tiles.stages, steps(shape, tiles)) + 1, 6);
}

int scale_slot_bytes(const Shape& shape, const Tiles& tiles) {
  int floats = shape.weighs_rows ? tiles.token_tile : 0;
  if (shape.is_fp8()) {
    int pairs = shape.format == WeightFormat::kFp8Channel ? kSlabRows / 2 : 1;
    if (shape.format == WeightFormat::kFp8Block) {
      pairs = round_up(shape.depth, tiles.depth) / shape.depth_block;
    }
    floats += tiles.token_tile + tiles.weight_rows / kSlabRows * 2 * pairs;
  }
  return floats * static_cast<int>(sizeof(float));
}

// The template asserts that its layout fits.
int shared_bytes(const Shape& shape, const Tiles& tiles, int staging_rows) {
  constexpr int kBarrierBytes = 16;
  const int stage_bytes =
      (tiles.weight_rows + tiles.token_tile) * tiles.depth * operand_bytes(shape);
  const int row_bytes = tile_outputs(shape, tiles) * kElementBytes;
  const int staging_bytes = tiles.writer_warps != 0
                                ? tiles.token_tile * row_bytes
                                : 2 * staging_rows * (row_bytes + 16 * tiles.warpgroups);
  return tiles.stages * (stage_bytes + kBarrierBytes) + staging_bytes +
         tiles.warpgroups * kBarrierBytes +
         scale_slots(shape, tiles) * (scale_slot_bytes(shape, tiles) + kBarrierBytes);
}

// The epilogue gets what the stages leave. 0: nothing fits.
int staging_rows(const Shape& shape, const Tiles& tiles, const Target& target) {
  // The driver keeps 1 KiB for each of the kernel behind's two blocks.
  const int room =
      shared_bytes_for_each(tiles.blocks_per_sm, target) - (tiles.striped() ? 2048 : 0);
  for (const int rows : {32, 16, 8}) {
    if (rows <= tiles.token_tile && shared_bytes(shape, tiles, rows) <= room) return rows;
  }
  return 0;
}

KernelSpec gemm_spec(const Shape& shape, const Tiles& tiles, const Target& target) {
  const int staged = staging_rows(shape, tiles, target);
  const bool multicast = tiles.multicast != 0;
  KernelSpec spec = products_spec(shape, tiles, registers_of(shape, tiles).value_or(Registers{}));
  spec.entry = multicast ? "gemm_wgmma_multicast" : "gemm_wgmma";
  spec.template_path = multicast ? "gemm/wgmma_multicast.cu" : "gemm/wgmma.cu";
  // Blocks start wherever the kernel ahead leaves room, and small ones would crowd on a few SMs.
  spec.shared_bytes = std::max(shared_bytes(shape, tiles, staged),
                               shared_bytes_for_each(tiles.blocks_per_sm + 1, target) + 1024);
  spec.constants.insert(spec.constants.end(), {{"kBoxRows", box_rows(tiles.token_tile)},
                                               {"kStagingRows", staged},
                                               {"kScaleSlots", scale_slots(shape, tiles)},
                                               {"kStriped", tiles.striped()},
                                               {"kWriterWarps", tiles.writer_warps != 0}});
  return spec;
}

KernelSpec quantize_spec(const Shape& shape) {
  return {.entry = "gemm_quantize",
          .template_path = "gemm/quantize.cu",
          .element = shape.dtype,
          .threads = kQuantizeThreads,
          .constants = {{"kDepth", shape.depth},
                        {"kPitch", quantized_pitch(shape)},
                        {"kRowThreads", kQuantizeThreads / quantized_rows_per_block(shape)}}};
}

}  // namespace

int weight_tiles(const Shape& shape, const Tiles& tiles) {
  return ceil_div(shape.outputs, tile_outputs(shape, tiles));
}

int box_rows(int token_tile) {
  // Each box costs an instruction, and the last one's unused rows cost L2 traffic.
  for (const int rows : {48, 32, 16}) {
    if (token_tile % rows == 0 && token_tile / rows >= 4) return rows;
  }
  return 8;
}

int quantized_pitch(const Shape& shape) { return round_up(shape.depth, kPanelRowBytes); }

int quantized_rows_per_block(const Shape& shape) {
  // Up to four 16-byte loads in flight for each thread, and whole sectors in each store.
  const auto row_threads = std::bit_ceil(static_cast<unsigned>(ceil_div(shape.depth, 32)));
  return kQuantizeThreads / std::clamp(static_cast<int>(row_threads), 4, kQuantizeThreads);
}

// A gated box takes 8 outputs' rows of one half, then their rows of the other, and so on.
TensorMap weight_map(const Shape& shape, const void* values, std::int64_t row_stride,
                     std::int64_t expert_stride, int box) {
  const OuterAxis experts{shape.experts, expert_stride, 1};
  if (!shape.activation.gated()) {
    return encode_tensor_map(values, shape.depth, {{shape.outputs, row_stride, box}, experts},
                             operand_bytes(shape));
  }
  const bool interleaved = shape.layout == GateUpLayout::kInterleaved;
  const std::int64_t output = interleaved ? 2 * row_stride : row_stride;
  return encode_tensor_map(values, shape.depth,
                           {{8, output, 8},
                            {2, interleaved ? row_stride : shape.outputs * row_stride, 2},
                            {shape.outputs / 8, 8 * output, box / 16},
                            experts},
                           operand_bytes(shape));
}

int part_registers(const Shape& shape, const Tiles& tiles) {
  if (!shape.is_fp8()) return 0;
  const int one = tiles.token_tile / 2;
  return std::max(one, std::min(one * tiles.slabs() * tiles.depth / span_depth(shape), 32));
}

std::optional<Registers> share_registers(const Tiles& tiles, int product_width, int sums,
                                         int others) {
  const int threads = tiles.threads() + (tiles.striped() ? kWarpgroupThreads : 0);
  const int at_launch = launch_registers(tiles.blocks_per_sm * threads);
  if (least_launch_registers(product_width, /*a_in_registers=*/false) > at_launch)
    return std::nullopt;
  if (sums + 40 <= at_launch) return Registers{at_launch, at_launch};
  for (const int producer : {56, 40}) {
    const int consumer = (at_launch + (at_launch - producer) / tiles.warpgroups) / 8 * 8;
    if (producer < at_launch && sums + others <= consumer && consumer <= 248) {
      return Registers{producer, consumer};
    }
  }
  return std::nullopt;
}

KernelSpec products_spec(const Shape& shape, const Tiles& tiles, const Registers& registers) {
  KernelSpec spec{.element = shape.dtype,
                  .threads = tiles.threads(),
                  .constants = shape_constants(shape),
                  .generated = generated_files(shape)};
  spec.constants.insert(spec.constants.end(),
                        {{"kTokenTile", tiles.token_tile},
                         {"kTokenStep", tiles.token_step},
                         {"kStreamWeights", tiles.stream_weights != 0},
                         {"kWeightRows", tiles.weight_rows},
                         {"kConsumers", tiles.warpgroups},
                         {"kPanels", tiles.depth * operand_bytes(shape) / kPanelRowBytes},
                         {"kStages", tiles.stages},
                         {"kSpanDepth", span_depth(shape)},
                         {"kPartRegisters", part_registers(shape, tiles)},
                         {"kProducerRegisters", registers.producer},
                         {"kConsumerRegisters", registers.consumer},
                         {"kMulticast", tiles.multicast != 0},
                         {"kBlocksPerSm", tiles.blocks_per_sm}});
  for (int width = tiles.token_step; width <= tiles.token_tile; width += tiles.token_step) {
    spec.wgmma_shapes.push_back({.n = width, .e4m3 = shape.is_fp8()});
  }
  return spec;
}

std::string_view objection(const Shape& shape, const Tiles& tiles, const Target& target) {
  if (shape.is_packed()) return "these kernels take no packed weights";
  if (tiles.token_tile < 8 || tiles.token_tile > 256) return "token_tile must be from 8 to 256";
  if (tiles.token_step % 8 != 0 || tiles.token_tile % tiles.token_step != 0) {
    return "token_step must be a multiple of 8 that divides token_tile";
  }
  if (tiles.weight_rows % (kSlabRows * tiles.warpgroups) != 0 || tiles.slabs() > 2) {
    return "weight_rows must be 64 or 128 for each warpgroup";
  }
  if (tiles.depth * operand_bytes(shape) % kPanelRowBytes != 0) {
    return "depth must be a multiple of 64, or of 128 for FP8";
  }
  if (tiles.multicast != 0 && weight_tiles(shape, tiles) % 2 != 0) {
    return "multicast needs weight_rows to cut an expert into an even number of tiles";
  }
  if (tiles.writer_warps != 0 && (shape.gathers || shape.activation.gated())) {
    return "writer_warps needs contiguous input and no gate";
  }
  if (tiles.striped() && (!shape.feeds_combine || tiles.multicast != 0 ||
                          tiles.blocks_per_sm != 1 || shape.outputs % tiles.weight_rows != 0)) {
    return "stripe_mb needs a layer's down projection in whole tiles, and one unpaired block an SM";
  }
  if (staging_rows(shape, tiles, target) == 0) return "the stages do not fit in shared memory";
  if (!registers_of(shape, tiles)) return "the accumulators do not fit in registers";
  return {};
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

Tiles legal_tiles(const Shape& shape, int token_tile, const Config& config, const Target& target) {
  require_hopper(target);
  Tiles tiles = read_tiles<Tiles>(config, kFields, "");
  tiles.token_tile = token_tile;
  refuse_unknown_fields(config, to_config(tiles));
  const std::string_view reason = objection(shape, tiles, target);
  if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
  return tiles;
}

std::vector<KernelSpec> kernel_specs(const Shape& shape, const Tiles& tiles, const Target& target) {
  std::vector<KernelSpec> specs = {gemm_spec(shape, tiles, target)};
  if (shape.is_fp8()) specs.push_back(quantize_spec(shape));
  return specs;
}

}  // namespace kiln::gemm::wgmma
