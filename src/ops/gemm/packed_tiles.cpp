#include "ops/gemm/packed_tiles.h"

#include <algorithm>
#include <array>

#include "ops/gemm/common.h"
#include "ops/gemm/packed_shape.h"
#include "ops/gemm/wgmma_tiles.h"
#include "ops/resources.h"
#include "ops/tile_fields.h"

namespace kiln::gemm::packed {
namespace {

constexpr int kBandRows = PackedLayout::kBandRows;
constexpr int kBlockDepth = PackedLayout::kBlockDepth;
constexpr int kProductDepth = 16;

constexpr std::array<TileField<Tiles>, 8> kFields = {{
    {"token_step", &Tiles::token_step, 8, 256},
    {"stream_weights", &Tiles::stream_weights, 0, 1},
    {"weight_rows", &Tiles::weight_rows, 64, 512},
    {"warpgroups", &Tiles::warpgroups, 1, 4},
    {"depth", &Tiles::depth, 64, 512},
    {"batch_depth", &Tiles::batch_depth, 16, 64},
    {"overlap_stages", &Tiles::overlap_stages, 0, 1},
    {"stages", &Tiles::stages, 2, 32},
}};

int threads(const Tiles& tiles) { return (tiles.warpgroups + 1) * kWarpgroupThreads; }

// Of one warpgroup.
int bands(const Tiles& tiles) { return tiles.weight_rows / (kBandRows * tiles.warpgroups); }

int tile_outputs(const Shape& shape, const Tiles& tiles) {
  return shape.activation.gated() ? tiles.weight_rows / 2 : tiles.weight_rows;
}

struct Registers {
  int producer;
  int consumer;  // equal if none change hands
};

Registers share_registers(const Shape& shape, const Tiles& tiles) {
  const int at_launch = launch_registers(threads(tiles));
  if (tiles.warpgroups == 1) return {at_launch, at_launch};
  const int producer = shape.gathers ? 56 : 40;
  return {producer, (at_launch + (at_launch - producer) / tiles.warpgroups) / 8 * 8};
}

// A band has its sums, its sets of A registers, and its codes and scales. wgmma cannot use the
// first 24 registers, which hold the rest.
int needed_registers(const Shape& shape, const Tiles& tiles) {
  // ptxas widens deep batches early, into a third set.
  const int sets = tiles.batch_depth > kProductDepth ? 3 : 2;
  const int fragments = sets * 4 * tiles.batch_depth / kProductDepth;
  const int packed = shape.format == WeightFormat::kMxfp4 ? 4 : 8;
  // With less room than this, ptxas serialises products that outlast their stage.
  const int overlap_room = tiles.overlap_stages != 0 ? 32 : 0;
  return bands(tiles) * (tiles.token_tile / 2 + fragments + packed) + 24 + overlap_room;
}

// The template asserts that its layout fits.
int shared_bytes(const Shape& shape, const Tiles& tiles, int staging_rows) {
  constexpr int kBarrierBytes = 16;
  const int block_bytes = tiles.weight_rows / kBandRows * packed_layout_of(shape).block_bytes() +
                          tiles.token_tile * kBlockDepth * kElementBytes;
  const int staging_row_bytes = tile_outputs(shape, tiles) * kElementBytes + 16 * tiles.warpgroups;
  const int factor_bytes = tiles.weight_rows * static_cast<int>(sizeof(float));
  return tiles.stages * (tiles.depth / kBlockDepth * block_bytes + factor_bytes + kBarrierBytes) +
         2 * staging_rows * staging_row_bytes;
}

// The epilogue gets what the stages leave. 0: nothing fits.
int staging_rows(const Shape& shape, const Tiles& tiles, const Target& target) {
  for (const int rows : {32, 16, 8}) {
    if (rows <= tiles.token_tile &&
        shared_bytes(shape, tiles, rows) <= target.shared_bytes_per_block) {
      return rows;
    }
  }
  return 0;
}

}  // namespace

int weight_tiles(const Shape& shape, const Tiles& tiles) {
  return ceil_div(shape.outputs, tile_outputs(shape, tiles));
}

int least_width(const Tiles& tiles) {
  // Each width is another copy of the main loop to compile, and below 64 memory sets the pace.
  return round_up(std::min(tiles.token_tile / 2, 64), tiles.token_step);
}

std::string_view objection(const Shape& shape, const Tiles& tiles, const Target& target) {
  if (!shape.is_packed()) return "these kernels take only packed weights";
  if (tiles.token_tile < 8 || tiles.token_tile > 256) return "token_tile must be from 8 to 256";
  if (tiles.token_step % 8 != 0 || tiles.token_tile % tiles.token_step != 0) {
    return "token_step must be a multiple of 8 that divides token_tile";
  }
  if (tiles.weight_rows % (kBandRows * tiles.warpgroups) != 0 || bands(tiles) > 2) {
    return "weight_rows must be 64 or 128 for each warpgroup";
  }
  if (tiles.depth % kBlockDepth != 0 || tiles.depth > round_up(shape.depth, kBlockDepth)) {
    return "depth must be a multiple of 64 that the weights reach";
  }
  if (tiles.batch_depth % kProductDepth != 0 || kBlockDepth % tiles.batch_depth != 0) {
    return "batch_depth must be 16, 32 or 64";
  }
  if (tiles.overlap_stages != 0 && tiles.depth != 2 * tiles.batch_depth) {
    return "overlap_stages needs a depth of twice batch_depth";
  }
  if (staging_rows(shape, tiles, target) == 0) return "the stages do not fit in shared memory";
  if (needed_registers(shape, tiles) > share_registers(shape, tiles).consumer ||
      least_launch_registers(tiles.token_tile, /*a_in_registers=*/true) >
          launch_registers(threads(tiles))) {
    return "the accumulators do not fit in registers";
  }
  return {};
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

Tiles legal_tiles(const Shape& shape, int token_tile, const Config& config, const Target& target) {
  require_hopper(target);
  auto tiles = read_tiles<Tiles>(config, kFields, "");
  tiles.token_tile = token_tile;
  refuse_unknown_fields(config, to_config(tiles));
  const std::string_view reason = objection(shape, tiles, target);
  if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
  return tiles;
}

KernelSpec kernel_spec(const Shape& shape, const Tiles& tiles, const Target& target) {
  const int staged = staging_rows(shape, tiles, target);
  const Registers registers = share_registers(shape, tiles);
  KernelSpec spec{.entry = "gemm_packed",
                  .template_path = "gemm/packed_gemm.cu",
                  .element = shape.dtype,
                  .threads = threads(tiles),
                  .shared_bytes = shared_bytes(shape, tiles, staged),
                  .constants = shape_constants(shape),
                  .generated = generated_files(shape)};
  spec.constants.insert(spec.constants.end(), {{"kTokenTile", tiles.token_tile},
                                               {"kTokenStep", tiles.token_step},
                                               {"kLeastWidth", least_width(tiles)},
                                               {"kBoxRows", wgmma::box_rows(tiles.token_tile)},
                                               {"kStreamWeights", tiles.stream_weights != 0},
                                               {"kConsumers", tiles.warpgroups},
                                               {"kBands", bands(tiles)},
                                               {"kPanels", tiles.depth / kBlockDepth},
                                               {"kBatchSteps", tiles.batch_depth / kProductDepth},
                                               {"kOverlapStages", tiles.overlap_stages != 0},
                                               {"kStages", tiles.stages},
                                               {"kStagingRows", staged},
                                               {"kProducerRegisters", registers.producer},
                                               {"kConsumerRegisters", registers.consumer}});
  for (int width = least_width(tiles); width <= tiles.token_tile; width += tiles.token_step) {
    spec.wgmma_shapes.push_back({.n = width, .a_in_registers = true});
  }
  return spec;
}

}  // namespace kiln::gemm::packed
