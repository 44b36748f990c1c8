// Reads rows straight from host memory. The link, not the SMs, sets the pace: a few blocks loop
// over the batch, with enough loads in flight to cover the round trip.
//
// A piece is what a team of lanes reads with one instruction: a row, or 512 bytes of a wide one. So
// each 128-byte line of a piece crosses the link as one request.
#include "common/fp8.cuh"
#include "common/threads.cuh"
#include "row_gather/ngram.cuh"

using namespace kiln::row_gather;

constexpr int kChunkValues = kIsFp8 ? 16 : 8;
constexpr int kRowChunks = kHeadDim / kChunkValues;
constexpr int kRowPieces = ceil_div(kRowChunks, kTeamLanes);
constexpr int kTeams = 32 / kTeamLanes;
constexpr int kWarpPieces = kTeams * kLoads;
static_assert(kWarpPieces <= 32, "one lane finds each piece's row");

struct Lookup {
  u32 token;
  u32 head;
};

// Each head of an n-gram table has a range of its own. Taking one head after another leaves fewer
// of the host's pages to translate at a time.
KILN_DEVICE Lookup lookup_of(const Params& params, u32 piece) {
  const u32 number = piece / kRowPieces;
  if constexpr (kByHead) return {number % params.tokens, number / params.tokens};
  return {number / kHeads, number % kHeads};
}

// Of the table; -1 if it has none for this index.
KILN_DEVICE int table_row(const Params& params, Lookup lookup) {
  const int token = lookup.token;
  const int head = lookup.head;
  i64 index;
  if constexpr (kNgram > 0) {
    index = ngram_index<kNgram>(params.ngrams, token, head);
  } else {
    index = load_integer(params.indices, token, head);
  }
  const u64 row = u64(index) - params.first_row;
  return row < params.rows ? int(row) : -1;
}

// Left as it is stored, so that the next load need not wait for it.
KILN_DEVICE u32 load_scale(const Scales& scales, int row, u32 chunk) {
  const i64 offset = row * scales.row_stride + chunk / scales.block_chunks * scales.block_stride;
  u32 bits = __float_as_uint(scales.value);
  if (scales.type == ScaleType::kE8m0)
    bits = static_cast<const unsigned char*>(scales.data)[offset];
  if (scales.type == ScaleType::kElement) bits = static_cast<const Element*>(scales.data)[offset];
  if (scales.type == ScaleType::kFloat) bits = static_cast<const u32*>(scales.data)[offset];
  return bits;
}

KILN_DEVICE float widen_scale(ScaleType type, u32 bits) {
  constexpr u32 kLeastE8m0 = 0x00400000;  // 2^-127 is subnormal
  if (type == ScaleType::kE8m0) return __uint_as_float(max(bits << 23, kLeastE8m0));
  return type == ScaleType::kElement ? unpack(bits).x : __uint_as_float(bits);
}

KILN_DEVICE uint4 scaled(u32 low, u32 high, float scale) {
  const auto multiply = [&](u32 pair) {
    const float2 values = unpack(pair);
    return pack(values.x * scale, values.y * scale);
  };
  const uint4 pairs = widen_eight<kE4m3>(low, high);
  return {multiply(pairs.x), multiply(pairs.y), multiply(pairs.z), multiply(pairs.w)};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    row_gather(const __grid_constant__ Params params) {
  const u32 pieces = params.tokens * (kHeads * kRowPieces);
  const u32 warps = gridDim.x * (kThreads / 32);
  const u32 warp = blockIdx.x * (kThreads / 32) + warp_index();
  const int team = lane_index() / kTeamLanes;
  const auto chunk_of = [](u32 piece) {
    return piece % kRowPieces * kTeamLanes + lane_index() % kTeamLanes;
  };
  join_kernel_chain();

#pragma unroll 1
  for (u32 first = warp * kWarpPieces; first < pieces; first += warps * kWarpPieces) {
    const bool finds = lane_index() < kWarpPieces && first + lane_index() < pieces;
    const int found = finds ? table_row(params, lookup_of(params, first + lane_index())) : -1;

    uint4 chunks[kLoads] = {};
    u32 scales[kLoads] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int row = __shfl_sync(kAllLanes, found, load * kTeams + team);
      const u32 chunk = chunk_of(first + load * kTeams + team);
      if (row < 0 || chunk >= kRowChunks) continue;
      chunks[load] = reinterpret_cast<const uint4*>(params.table + row * params.row_bytes)[chunk];
      if constexpr (kIsFp8) scales[load] = load_scale(params.scales, row, chunk);
    }

#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const u32 piece = first + load * kTeams + team;
      if (piece >= pieces || chunk_of(piece) >= kRowChunks) continue;
      const Lookup lookup = lookup_of(params, piece);
      auto* const out = reinterpret_cast<uint4*>(params.out + lookup.token * params.token_stride +
                                                 lookup.head * params.head_stride +
                                                 chunk_of(piece) * kChunkValues);
      if constexpr (kIsFp8) {
        const float scale = widen_scale(params.scales.type, scales[load]);
        out[0] = scaled(chunks[load].x, chunks[load].y, scale);
        out[1] = scaled(chunks[load].z, chunks[load].w, scale);
      } else {
        *out = chunks[load];
      }
    }
  }
}
