// The epilogue of a transposed product, whose accumulator rows are weight rows and whose columns
// are tokens. Under a gated activation, gate and up rows alternate in eights, which puts an
// output's two values in the same lane.
#pragma once

#include "common/memory.cuh"
#include "common/threads.cuh"
#include "gemm/activation.cuh"
#include "gemm/tile_walk.cuh"

constexpr int kSlabOutputs = kGated ? 32 : 64;  // a slab is one wgmma's 64 weight rows

// A lane has two rows of a slab, 8 apart. `pair` is 8 * warp + lane / 4, and `half` picks the row.
KILN_DEVICE int output_in_slab(int pair, int half) {
  return kGated ? pair : pair / 8 * 16 + half * 8 + pair % 8;
}

KILN_DEVICE int own_row_pair() { return threadIdx.x % 128 / 4; }

struct NoAddend {
  KILN_DEVICE uint4 fetch(bool /*exists*/, int /*row*/, int /*output*/) const { return {}; }
  static KILN_DEVICE uint4 add(uint4 chunk, uint4 /*fetched*/) { return chunk; }
};

// For one warpgroup with kSlabs slabs. It transposes kStagingRows tokens at a time through two
// buffers, so one barrier a round suffices.
template <int kSlabs, bool kUpLeads = false>
struct TileStore {
  static constexpr int kWidth = kSlabs * kSlabOutputs;
  // An odd count of 16-byte chunks keeps the transposing stores free of bank conflicts.
  static constexpr int kRowBytes = kWidth * sizeof(Element) + 16;
  static constexpr int kBufferBytes = kStagingRows * kRowBytes;
  static constexpr int kBytes = 2 * kBufferBytes;

  u32 buffers;
  int warpgroup;  // among those that share the tile; it takes named barrier 1 + warpgroup
  int buffer = 0;
  float biases[kSlabs][2];

  // Called ahead of the tile's products, which hide its latency.
  KILN_DEVICE void fetch_biases(const Epilogue& epilogue, const Tile& tile) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int output =
            first_output(tile) + slab * kSlabOutputs + output_in_slab(own_row_pair(), half);
        biases[slab][half] =
            bias_of(epilogue, tile.expert,
                    weight_row(min(output, kOutputs - 1), kOutputs, half != kUpLeads));
      }
    }
  }

  // `factors(t)` gives what multiplies the sums of this lane's two tokens among the 8 from t on.
  // `addend` fetches a chunk for each finished one, a round ahead, and adds it.
  template <typename Factors, typename Addend = NoAddend>
  KILN_DEVICE void store(const float (&sums)[kSlabs][kTokenTile / 2], Factors factors,
                         const Epilogue& epilogue, const Tile& tile, Element* out, i64 out_stride,
                         int end_output = kOutputs, Addend addend = {}) {
    constexpr int kChunksPerRow = kWidth / 8;
    constexpr int kRowsPerPass = 128 / kChunksPerRow;
    constexpr int kPasses = ceil_div(kStagingRows, kRowsPerPass);
    const int own_row = threadIdx.x % 128 / kChunksPerRow;
    const int own_chunk = threadIdx.x % kChunksPerRow;
    const int output = first_output(tile) + own_chunk * 8;
    Element* target = out + (tile.first_row + own_row) * out_stride + output;
    const int rows_left = output < end_output ? tile.rows - own_row : 0;
    const auto exists = [&](int first, int pass) {
      return first + pass * kRowsPerPass < rows_left &&
             own_row + pass * kRowsPerPass < kStagingRows;
    };
    uint4 addends[2][kPasses];
    const auto fetch_addends = [&](int first) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        addends[first / kStagingRows % 2][pass] = addend.fetch(
            exists(first, pass), tile.first_row + first + own_row + pass * kRowsPerPass, output);
      }
    };
    fetch_addends(0);

#pragma unroll
    for (int first = 0; first < kTokenTile; first += kStagingRows) {
      if (first >= tile.rows) break;
      const u32 staging = buffers + buffer * kBufferBytes;
      buffer ^= 1;
      if (first + kStagingRows < kTokenTile) fetch_addends(first + kStagingRows);
      stage<kRowBytes>(sums, factors, epilogue, first, staging + own_staged_chunk() * 16);
      named_barrier_sync(1 + warpgroup, 128);
      uint4 chunks[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = min(own_row + pass * kRowsPerPass, kStagingRows - 1);
        chunks[pass] = load_shared(staging + row * kRowBytes + own_chunk * 16);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        store_chunk_if(exists(first, pass), target,
                       Addend::add(chunks[pass], addends[first / kStagingRows % 2][pass]));
        target += min(kRowsPerPass, kStagingRows) * out_stride;
      }
    }
  }

  // In a staged row, the 16-byte chunk of the first slab whose address this lane gives to stmatrix.
  static KILN_DEVICE int own_staged_chunk() {
    const int warp = threadIdx.x / 32 % 4;
    return kGated ? warp : warp * 2 + lane_index() / 8 % 2;
  }

  // Writes kStagingRows finished tokens, from `first` on, as rows of shared memory. `chunk` is
  // where this lane's chunk would lie in the first of them.
  template <int kPitch, typename Factors>
  KILN_DEVICE void stage(const float (&sums)[kSlabs][kTokenTile / 2], Factors factors,
                         const Epilogue& epilogue, int first, u32 chunk) const {
    // Read together: the compiler moves no load across the stores below.
    float2 all_factors[kStagingRows / 8];
#pragma unroll
    for (int row = 0; row < kStagingRows && first + row < kTokenTile; row += 8) {
      all_factors[row / 8] = factors(first + row);
    }
#pragma unroll
    for (int row = 0; row < kStagingRows && first + row < kTokenTile; row += 8) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        stage_eight_tokens(
            sums[slab] + (first + row) / 2, all_factors[row / 8], epilogue, slab,
            chunk + (row + lane_index() % 8) * kPitch + slab * kSlabOutputs * sizeof(Element));
      }
    }
  }

  KILN_DEVICE int first_output(const Tile& tile) const {
    return tile.first_output + warpgroup * kWidth;
  }

 private:
  KILN_DEVICE void stage_eight_tokens(const float* sums, float2 factors, const Epilogue& epilogue,
                                      int slab, u32 address) const {
    float v[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 == 0 ? factors.x : factors.y;
      v[i] = kBias ? fmaf(sums[i], factor, biases[slab][i / 2]) : sums[i] * factor;
    }
    const auto activated = [&](int gate, int up) {
      return pack(activate(epilogue, v[gate], v[up]), activate(epilogue, v[gate + 1], v[up + 1]));
    };
    if constexpr (kGated) {
      store_matrices_transposed(address, kUpLeads ? activated(2, 0) : activated(0, 2));
    } else {
      store_matrices_transposed(address, activated(0, 0), activated(2, 2));
    }
  }
};
