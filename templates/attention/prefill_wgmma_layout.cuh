// Where the wgmma prefill kernel's tiles and barriers lie in shared memory.
#pragma once

#include "attention/prefill_stash.cuh"
#include "attention/prefill_steps.cuh"
#include "common/pipeline.cuh"
#include "common/wgmma.cuh"

// The products cannot always read K and V as they land. Under 16-bit queries, an FP8 cache passes
// through a warpgroup that widens it. FP8 wgmma cannot transpose, so V passes through a warp that
// does.
constexpr bool kWidens = kKvFormat != kQFormat;
constexpr bool kConvertsV = kWidens || kFp8Products;
static_assert(kSlices == 1 && !kTokenScales);
static_assert(!kConvertsV || (kKeyTile <= 128 && kKeyTile % 32 == 0));

constexpr int kConsumers = kTileRows / 64;  // warpgroups
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kConverterWarps = kWidens ? 4 : kFp8Products ? 1 : 0;
constexpr int kProducerWarps = kWidens ? 8 : 4;
static_assert(kThreads == 32 * (kProducerWarps + kConsumerWarps));

// TMA fills the rest of the last panel with zeros.
constexpr int kQueryPanels = ceil_div(kHeadDim * kQBytes, kPanelRowBytes);
constexpr int kKeyPanels = ceil_div(kHeadDim * kKvBytes, kPanelRowBytes);
constexpr int kValuePanels = ceil_div(kValueDim * kKvBytes, kPanelRowBytes);

constexpr int kTileSlots = 4;
constexpr int kConvertedStages = 2;
// The K loader tells the consumers of each step that it has judged, and is never this far ahead.
constexpr int kStepNotes = 16;
static_assert(kKvStages + kConvertedStages + 2 <= kStepNotes);

using QTile = PanelTile<kTileRows>;
using KvTile = PanelTile<kKeyTile>;
using TransposedTile = PanelTile<kValueDim>;
using TileRing = Ring<kTileSlots>;
using QRing = Ring<kQStages>;
using KvRing = Ring<kKvStages>;
using ConvertedRing = Ring<kConvertedStages>;

struct Shared {
  static constexpr int kQTileBytes = kQueryPanels * QTile::kPanelBytes;
  static constexpr int kKBytes = kKeyPanels * KvTile::kPanelBytes;
  static constexpr int kVBytes = kValuePanels * KvTile::kPanelBytes;
  static constexpr int kConvertedKBytes = kWidens ? kQueryPanels * KvTile::kPanelBytes : 0;
  static constexpr int kConvertedVBytes =
      kWidens ? ceil_div(kValueDim, kPanelElements) * KvTile::kPanelBytes
              : kFp8Products * TransposedTile::kPanelBytes;

  static constexpr int kK = kQStages * kQTileBytes;
  static constexpr int kV = kK + kKvStages * kKBytes;
  static constexpr int kConvertedK = kV + kKvStages * kVBytes;
  static constexpr int kConvertedV = kConvertedK + kConvertedStages * kConvertedKBytes;
  static constexpr int kStashes = kConvertedV + kConvertedStages * kConvertedVBytes;
  static constexpr int kTiles = kStashes + kStashInShared * kConsumerWarps * sizeof(WarpStash);
  static constexpr int kTileRing = kTiles + kTileSlots * sizeof(Tile);
  static constexpr int kQRing = kTileRing + TileRing::kBarrierBytes;
  static constexpr int kKRing = kQRing + QRing::kBarrierBytes;
  static constexpr int kVRing = kKRing + KvRing::kBarrierBytes;
  static constexpr int kConvertedKRing = kVRing + KvRing::kBarrierBytes;
  static constexpr int kConvertedVRing = kConvertedKRing + ConvertedRing::kBarrierBytes;
  static constexpr int kSingles = kConvertedVRing + ConvertedRing::kBarrierBytes;
  static constexpr int kNotes = kSingles + 16;
  static_assert(kNotes + (kJudgesSteps ? 4 * kStepNotes : 0) <= kSharedBytes);

  static KILN_DEVICE u32 at(int offset) { return kSharedBase + offset; }

  static KILN_DEVICE QTile q(int stage) { return {at(stage * kQTileBytes)}; }
  static KILN_DEVICE KvTile k(int stage) { return {at(kK + stage * kKBytes)}; }
  static KILN_DEVICE KvTile v(int stage) { return {at(kV + stage * kVBytes)}; }
  static KILN_DEVICE KvTile converted_k(int stage) {
    return {at(kConvertedK + stage * kConvertedKBytes)};
  }
  static KILN_DEVICE KvTile converted_v(int stage) {
    return {at(kConvertedV + stage * kConvertedVBytes)};
  }
  static KILN_DEVICE WarpStash& stash(int warp) {
    return reinterpret_cast<WarpStash*>(dynamic_shared + kStashes)[warp];
  }
  static KILN_DEVICE Tile& tile(int slot) {
    return reinterpret_cast<Tile*>(dynamic_shared + kTiles)[slot];
  }

  // Steps are numbered on across tiles.
  static KILN_DEVICE int& step_note(u32 number) {
    return reinterpret_cast<int*>(dynamic_shared + kNotes)[number % kStepNotes];
  }

  static KILN_DEVICE TileRing tile_ring() { return {at(kTileRing)}; }
  static KILN_DEVICE QRing q_ring() { return {at(kQRing)}; }
  static KILN_DEVICE KvRing k_ring() { return {at(kKRing)}; }
  static KILN_DEVICE KvRing v_ring() { return {at(kVRing)}; }
  static KILN_DEVICE ConvertedRing converted_k_ring() { return {at(kConvertedKRing)}; }
  static KILN_DEVICE ConvertedRing converted_v_ring() { return {at(kConvertedVRing)}; }
  // The K loader arrives once a tile, when it is time to claim the next.
  static KILN_DEVICE Barrier tile_nearly_loaded() { return {at(kSingles)}; }
  // Takes the bytes of a V tile whose unused rows must be zeroed before anyone sees it.
  static KILN_DEVICE Barrier ragged_v_landed() { return {at(kSingles + 8)}; }

  static KILN_DEVICE void init_barriers() {
    constexpr int kLoaderWarps = 2;
    tile_ring().init(1, kLoaderWarps + kConverterWarps + kConsumerWarps);
    q_ring().init(1, kConsumerWarps);
    k_ring().init(1, kWidens ? kConverterWarps : kConsumerWarps);
    v_ring().init(1, kConvertsV ? kConverterWarps : kConsumerWarps);
    if constexpr (kWidens) converted_k_ring().init(kConverterWarps, kConsumerWarps);
    if constexpr (kConvertsV) converted_v_ring().init(kConverterWarps, kConsumerWarps);
    tile_nearly_loaded().init(1);
    ragged_v_landed().init(1);
  }
};

// For a whole warp.
KILN_DEVICE Tile next_tile(TileRing& ring) {
  ring.wait_until_full();
  const Tile tile = Shared::tile(ring.stage);
  __syncwarp();
  ring.release();
  return tile;
}
