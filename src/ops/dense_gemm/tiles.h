// The wgmma backend's tile parameters: which are legal, and the kernel that they describe.
#pragma once

#include <string_view>

#include "ops/dense_gemm/descriptor.h"
#include "ops/gemm/wgmma_tiles.h"

namespace kiln::dense_gemm {

// What the two blocks of a pair fetch once for both.
enum Multicast : std::uint8_t { kNoMulticast = 0, kSharedTokens = 1, kSharedWeights = 2 };

struct Tiles {
  int token_tile = 0;   // the most rows of a tile; a run may choose fewer
  int token_step = 0;   // a tile pays for its rows rounded up to this
  int weight_rows = 0;  // need not fill the warpgroups' slabs
  int warpgroups = 0;
  int depth = 0;  // of a stage, along the sum
  int stages = 0;
  int blocks_per_sm = 0;
  int multicast = kNoMulticast;
  int spread_pieces = 0;  // a cluster has a block for each piece of K, else one block sums them all
  int stream_weights = 0;  // weights are read once, so L2 should drop them first
  int band_rows = 0;       // the tokens that stay in L2 while the weights pass
  int scale_steps = 0;     // the stages whose FP8 scales are fetched together
  int upright = 0;         // the warpgroups divide the tokens into slabs, and not the weights
  int take_turns = 0;      // upright warpgroups start their FP8 parts in rotation

  // Of one warpgroup, and the width of each.
  [[nodiscard]] int slabs() const;
  [[nodiscard]] int slab_width() const { return upright != 0 ? weight_rows : token_tile; }

  // As the transposed main loop sees them.
  [[nodiscard]] gemm::wgmma::Tiles of_products() const;
};

int cluster_blocks(const Descriptor& descriptor, const Tiles& tiles);

// Why the tiles are illegal; empty if they are legal.
std::string_view objection(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

// 0 if not even two fit.
int most_stages(const Descriptor& descriptor, Tiles tiles, const Target& target);

Config to_config(const Tiles& tiles);
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

KernelSpec gemm_spec(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

}  // namespace kiln::dense_gemm
