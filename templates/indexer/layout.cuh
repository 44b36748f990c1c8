// The scoring kernel's shared memory: each consumer's queries, a ring of keys, then its plan.
#pragma once

#include "common/fp8.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "indexer/tile.cuh"

constexpr int kGroupThreads = 128;
constexpr bool kFp8 = kKvFormat != kElementFormat;
constexpr int kRowBytes = kHeadDim * (kFp8 ? 1 : 2);
constexpr int kRowChunks = kRowBytes / 16;
constexpr int kPanels = ceil_div(kRowBytes, kPanelRowBytes);
constexpr int kRowLanes = 8;  // that copy a row together

using QueryTile = PanelTile<kQueryRows>;
using KeyTile = PanelTile<kStepKeys>;
using KeyRing = Ring<kStages>;

struct Shared {
  static constexpr int kKeys = kConsumers * kPanels * QueryTile::kPanelBytes;
  static constexpr int kScales = kKeys + kStages * kPanels * KeyTile::kPanelBytes;
  static constexpr int kBarriers = kScales + (kFp8 ? kStages * kStepKeys * 4 : 0);
  static constexpr int kStart = kBarriers + KeyRing::kBarrierBytes;
  static constexpr int kOwnTiles = kStart + sizeof(Start);
  static_assert(kOwnTiles + kPlannedTokens * sizeof(Tile) == kSharedBytes);

  static KILN_DEVICE u32 base() { return kWgmma ? kSharedBase : shared_address(dynamic_shared); }

  static KILN_DEVICE QueryTile queries(int consumer) {
    return {base() + consumer * kPanels * QueryTile::kPanelBytes};
  }
  static KILN_DEVICE KeyTile keys(int stage) {
    return {base() + kKeys + stage * kPanels * KeyTile::kPanelBytes};
  }
  static KILN_DEVICE float* scales(int stage) {
    return reinterpret_cast<float*>(dynamic_shared + kScales) + stage * kStepKeys;
  }
  static KILN_DEVICE KeyRing ring() { return {base() + kBarriers}; }
  static KILN_DEVICE Start& start() { return *reinterpret_cast<Start*>(dynamic_shared + kStart); }
  static KILN_DEVICE Tile* own_tiles() {
    return reinterpret_cast<Tile*>(dynamic_shared + kOwnTiles);
  }
};
