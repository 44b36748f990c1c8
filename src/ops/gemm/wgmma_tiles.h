// The wgmma GEMM's tile parameters: which are legal, and the kernels that they describe.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/tensor_map.h"
#include "ops/gemm/shape.h"
#include "ops/operation.h"
#include "ops/resources.h"

namespace kiln::gemm::wgmma {

constexpr int kPanelRowBytes = 128;
constexpr int kSlabRows = 64;

struct Tiles {
  int token_tile = 0;      // the caller's choice, and no part of the config
  int token_step = 0;      // a tile pays for its rows rounded up to this
  int stream_weights = 0;  // weights are read once, so L2 should drop them first
  int weight_rows = 0;
  int warpgroups = 0;
  int depth = 0;  // of a stage, along the sum
  int stages = 0;
  int blocks_per_sm = 0;
  int multicast = 0;     // pairs of blocks fetch their common weights once
  int writer_warps = 0;  // spare warps write a tile out during the next one's products
  int stripe_mb = 0;     // it writes stripes of about this size, which the combine takes from L2

  [[nodiscard]] bool striped() const { return stripe_mb > 0; }
  [[nodiscard]] int cluster_blocks() const { return multicast != 0 ? 2 : 1; }
  [[nodiscard]] int threads() const { return (warpgroups + 1) * kWarpgroupThreads; }
  // Of one warpgroup.
  [[nodiscard]] int slabs() const { return ceil_div(weight_rows, kSlabRows * warpgroups); }
};

inline int operand_bytes(const Shape& shape) { return shape.is_fp8() ? 1 : 2; }

inline int tile_outputs(const Shape& shape, const Tiles& tiles) {
  return shape.activation.gated() ? tiles.weight_rows / 2 : tiles.weight_rows;
}

// Tiles along one expert's weights.
int weight_tiles(const Shape& shape, const Tiles& tiles);

// Rows in one TMA box of contiguous input.
int box_rows(int token_tile);

// Bytes between rows of the quantised input, and the rows that one block writes.
int quantized_pitch(const Shape& shape);
int quantized_rows_per_block(const Shape& shape);

// For templates/gemm/wgmma_weights.cuh. Strides are in elements, and a box has `box` weight rows.
TensorMap weight_map(const Shape& shape, const void* values, std::int64_t row_stride,
                     std::int64_t expert_stride, int box);

// For the FP8 sums of one span, or of a whole stage's if they are few.
int part_registers(const Shape& shape, const Tiles& tiles);

struct Registers {
  int producer;
  int consumer;  // equal if none change hands
};

// Nothing if a consumer cannot have its `sums`, and `others` beside them.
std::optional<Registers> share_registers(const Tiles& tiles, int product_width, int sums,
                                         int others);

// With the constants of templates/gemm/wgmma_products.cuh, but no name or shared memory.
KernelSpec products_spec(const Shape& shape, const Tiles& tiles, const Registers& registers);

// Why the tiles are illegal; empty if they are legal.
std::string_view objection(const Shape& shape, const Tiles& tiles, const Target& target);

Config to_config(const Tiles& tiles);
Tiles legal_tiles(const Shape& shape, int token_tile, const Config& config, const Target& target);

// The GEMM, and then for FP8 the kernel that quantises its input.
std::vector<KernelSpec> kernel_specs(const Shape& shape, const Tiles& tiles, const Target& target);

}  // namespace kiln::gemm::wgmma
