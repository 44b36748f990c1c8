// MLA's tile parameters: which are legal, and the kernels that they describe.
#pragma once

#include <string_view>
#include <vector>

#include "ops/mla/descriptor.h"
#include "ops/operation.h"

namespace kiln::mla {

// Both query rows and keys. No kernel has more rows.
constexpr int kHopperTile = 64;

// A config holds the fields of both kernels, and those of the one that it does not run are ignored.
struct Tiles {
  int wgmma = 0;        // 1: the Hopper kernel; 0: the portable one
  int team_blocks = 8;  // the most blocks that attend different rows to the same keys at once

  int portable_rows = 16;
  int portable_keys = 32;
  int portable_stages = 2;

  int multicast = 0;  // pairs of a team's blocks share their TMA loads

  int evict_first = 1;  // from L2, of keys that TMA loads for just one team
  // P V may start once this many of the next step's last 31 Q K' products have been issued.
  int hand_over_step = 24;

  [[nodiscard]] int rows() const { return wgmma != 0 ? kHopperTile : portable_rows; }
  [[nodiscard]] bool paired() const { return wgmma != 0 && multicast != 0; }

  bool operator==(const Tiles&) const = default;
};

// The order of kernel_specs().
enum KernelIndex : std::uint8_t { kAttend, kMerge };

// Whether TMA can load the cache: it copies pages' rows as they are, eight or more at a time.
bool suits_tma(const Descriptor& descriptor);

// Keys in one TMA box, which cannot cross a page; 0 if the kernel only gathers.
int box_keys(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

// Partial rows that each block adds to the pool for pieces of units that other blocks lead.
int pool_rows(const Descriptor& descriptor, int block_rows);

// Why the tiles are illegal; empty if they are legal.
std::string_view objection(const Descriptor& descriptor, const Tiles& tiles, const Target& target);

Config to_config(const Tiles& tiles);
Tiles legal_tiles(const Descriptor& descriptor, const Config& config, const Target& target);

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles,
                                     const Target& target);

}  // namespace kiln::mla
