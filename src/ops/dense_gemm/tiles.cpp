#include "ops/dense_gemm/tiles.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <string>

#include "ops/dense_gemm/operands.h"
#include "ops/tile_fields.h"

namespace kiln::dense_gemm {
namespace {

using gemm::wgmma::kPanelRowBytes;
using gemm::wgmma::kSlabRows;
using gemm::wgmma::operand_bytes;

constexpr int kMostStages = 16;

constexpr std::array<TileField<Tiles>, 14> kFields = {{
    {"token_tile", &Tiles::token_tile, 8, 256},
    {"token_step", &Tiles::token_step, 8, 256},
    {"weight_rows", &Tiles::weight_rows, 16, 256},
    {"warpgroups", &Tiles::warpgroups, 1, 3},
    {"depth", &Tiles::depth, 64, 512},
    {"stages", &Tiles::stages, 0, kMostStages},
    {"blocks_per_sm", &Tiles::blocks_per_sm, 1, 2},
    {"multicast", &Tiles::multicast, kNoMulticast, kSharedWeights},
    {"spread_pieces", &Tiles::spread_pieces, 0, 1},
    {"stream_weights", &Tiles::stream_weights, 0, 1},
    {"band_rows", &Tiles::band_rows, 8, 1 << 16},
    {"scale_steps", &Tiles::scale_steps, 1, 8},
    {"upright", &Tiles::upright, 0, 1},
    {"take_turns", &Tiles::take_turns, 0, 1},
}};

// For FP8's sums of one span, and in an upright tile their factors beyond the first two.
int span_registers(const gemm::Shape& shape, const Tiles& tiles) {
  const gemm::wgmma::Tiles products = tiles.of_products();
  if (tiles.upright == 0 || !shape.is_fp8()) return part_registers(shape, products);
  const int runs = tiles.weight_rows / std::gcd(tile_outputs(shape, products), kScaleBlock);
  return tiles.weight_rows / 2 + 2 * (runs - 1);
}

std::optional<gemm::wgmma::Registers> registers_of(const Descriptor& descriptor,
                                                   const Tiles& tiles) {
  const gemm::Shape& shape = descriptor.shape;
  const gemm::wgmma::Tiles products = tiles.of_products();
  const int sets = descriptor.pieces() > 1 && tiles.spread_pieces == 0 ? 2 : 1;
  // The epilogue fetches two rounds of the residual, once the parts' registers are free.
  const int residual = descriptor.residual ? 16 * tiles.slabs() : 0;
  const int sums = sets * tiles.slabs() * tiles.slab_width() / 2 +
                   std::max(span_registers(shape, tiles), residual);
  return share_registers(products, tiles.slab_width(), sums,
                         (shape.is_fp8() ? 24 : 32) + (shape.bias ? 8 : 0));
}

// The template asserts that its layout fits.
int shared_bytes(const Descriptor& descriptor, const Tiles& tiles, int staging_rows) {
  constexpr int kBarrierBytes = 16;
  constexpr int kFloatBytes = 4;
  const gemm::Shape& shape = descriptor.shape;
  const int slab_rows = tiles.of_products().slabs() * tiles.warpgroups * kSlabRows;
  const int row_bytes = tiles.depth * operand_bytes(shape);
  const int stages_bytes = tiles.stages * (tiles.weight_rows + tiles.token_tile) * row_bytes;

  const int staged_outputs = shape.activation.gated() ? slab_rows / 2 : slab_rows;
  int others = tiles.stages * kBarrierBytes;
  if (tiles.upright == 0) {
    others += 2 * staging_rows * (staged_outputs * kElementBytes + 16 * tiles.warpgroups);
  }
  if (tiles.spread_pieces != 0) {
    others += round_up(tiles.token_tile, 8 * descriptor.pieces()) * slab_rows * kFloatBytes;
  }
  if (shape.is_fp8()) {
    others += (tiles.stages + tiles.scale_steps - 1) * tiles.depth / kScaleBlock *
              (round_up(tiles.token_tile, 16) + slab_rows / 8 + 4) * kFloatBytes;
  }
  if (tiles.upright != 0) return stages_bytes + others;
  // The unused rows of the last slab are read too.
  return stages_bytes + std::max(others, (slab_rows - tiles.weight_rows) * kPanelRowBytes);
}

// The epilogue gets what the stages leave. 0: nothing fits.
int staging_rows(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  for (const int rows : {32, 16, 8}) {
    if (rows <= tiles.token_tile && shared_bytes(descriptor, tiles, rows) <=
                                        shared_bytes_for_each(tiles.blocks_per_sm, target)) {
      return rows;
    }
  }
  return 0;
}

std::string_view slab_objection(const Tiles& tiles) {
  if (tiles.weight_rows % 16 != 0) return "weight_rows must be a multiple of 16";
  if (tiles.take_turns != 0 && (tiles.upright == 0 || tiles.warpgroups == 1)) {
    return "take_turns needs an upright tile of several warpgroups";
  }
  const int slabs = tiles.slabs();
  if (tiles.upright != 0) {
    if (slabs > 2 || tiles.token_tile != slabs * tiles.warpgroups * kSlabRows) {
      return "an upright token_tile must give each warpgroup 64 or 128";
    }
    if (tiles.spread_pieces != 0) return "an upright tile cannot spread its pieces";
  } else if (slabs > 2 || slabs * tiles.warpgroups > 4 ||
             tiles.weight_rows <= (tiles.warpgroups - 1) * slabs * kSlabRows) {
    return "weight_rows must give each warpgroup from 16 to 128";
  }
  return {};
}

std::string_view cluster_objection(const Descriptor& descriptor, const Tiles& tiles) {
  if (tiles.spread_pieces != 0 && (descriptor.pieces() == 1 || tiles.multicast != kNoMulticast)) {
    return "spread_pieces needs a split_k that cuts K, and no multicast";
  }
  if (tiles.multicast == kSharedTokens && tiles.token_step % 16 != 0) {
    return "multicast of tokens needs a token_step that is a multiple of 16";
  }
  if (tiles.multicast == kSharedWeights && descriptor.shape.activation.gated() &&
      tiles.weight_rows % 32 != 0) {
    return "multicast of gated weights needs weight_rows that are a multiple of 32";
  }
  return {};
}

}  // namespace

int Tiles::slabs() const {
  return ceil_div(upright != 0 ? token_tile : weight_rows, kSlabRows * warpgroups);
}

gemm::wgmma::Tiles Tiles::of_products() const {
  return {.token_tile = token_tile,
          .token_step = token_step,
          .stream_weights = stream_weights,
          .weight_rows = weight_rows,
          .warpgroups = warpgroups,
          .depth = depth,
          .stages = stages,
          .blocks_per_sm = blocks_per_sm,
          .multicast = multicast};
}

int cluster_blocks(const Descriptor& descriptor, const Tiles& tiles) {
  return tiles.spread_pieces != 0 ? descriptor.pieces() : tiles.of_products().cluster_blocks();
}

std::string_view objection(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  if (tiles.token_step % 8 != 0 || tiles.token_tile % tiles.token_step != 0) {
    return "token_step must be a multiple of 8 that divides token_tile";
  }
  if (const std::string_view reason = slab_objection(tiles); !reason.empty()) return reason;
  if (tiles.depth * operand_bytes(descriptor.shape) % kPanelRowBytes != 0) {
    return "depth must be a multiple of 64, or of 128 for FP8";
  }
  if (descriptor.pieces() > 1 && descriptor.piece_depth() % tiles.depth != 0) {
    return "depth must divide the pieces of K";
  }
  if (8 % tiles.scale_steps != 0) return "scale_steps must divide 8";
  if (const std::string_view reason = cluster_objection(descriptor, tiles); !reason.empty()) {
    return reason;
  }
  if (tiles.stages < 2 || staging_rows(descriptor, tiles, target) == 0) {
    return "the stages do not fit in shared memory";
  }
  if (!registers_of(descriptor, tiles)) return "the accumulators do not fit in registers";
  return {};
}

int most_stages(const Descriptor& descriptor, Tiles tiles, const Target& target) {
  for (tiles.stages = kMostStages; tiles.stages >= 2; --tiles.stages) {
    if (staging_rows(descriptor, tiles, target) > 0) return tiles.stages;
  }
  return 0;
}

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kFields); }

Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target) {
  require_hopper(target);
  auto tiles = tiles_of<Tiles>(config, kFields);
  if (tiles.stages == 0) tiles.stages = most_stages(descriptor, tiles, target);
  const std::string_view reason = objection(descriptor, tiles, target);
  if (!reason.empty()) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", reason);
  return tiles;
}

KernelSpec gemm_spec(const Descriptor& descriptor, const Tiles& tiles, const Target& target) {
  const int staged = staging_rows(descriptor, tiles, target);
  const bool clustered = cluster_blocks(descriptor, tiles) > 1;
  KernelSpec spec =
      products_spec(descriptor.shape, tiles.of_products(),
                    registers_of(descriptor, tiles).value_or(gemm::wgmma::Registers{}));
  const std::string name =
      std::string(tiles.upright != 0 ? "upright" : "wgmma") + (clustered ? "_cluster" : "");
  spec.entry = "dense_gemm_" + name;
  spec.template_path = "dense_gemm/" + name + ".cu";
  if (tiles.upright != 0) {
    spec.wgmma_shapes = {{.n = tiles.weight_rows, .e4m3 = descriptor.shape.is_fp8()}};
  }
  spec.shared_bytes = shared_bytes(descriptor, tiles, staged);
  std::ranges::move(result_constants(descriptor), std::back_inserter(spec.constants));
  spec.constants.insert(spec.constants.end(),
                        {{"kStagingRows", staged},
                         {"kScaleSteps", tiles.scale_steps},
                         {"kUpright", tiles.upright != 0},
                         {"kTakesTurns", tiles.take_turns != 0 && descriptor.shape.is_fp8()},
                         {"kPieceDepth", descriptor.piece_depth()},
                         {"kSpreadsPieces", tiles.spread_pieces != 0},
                         {"kSharesWeights", tiles.multicast == kSharedWeights}});
  return spec;
}

}  // namespace kiln::dense_gemm
