// Adds up the pieces of a tile that a cluster has shared. Each block finishes kShareOctets groups
// of 8 tokens, and the others write their sums of those into its shared memory.
//
// Every thread of the cluster passes its barrier twice: once all blocks have started, and once all
// have written.
#pragma once

#include "common/cluster.cuh"
#include "dense_gemm/layout.cuh"

KILN_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

KILN_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

KILN_DEVICE void store_in_block(u32 rank, u32 address, const float* four) {
  asm volatile(
      "{\n"
      ".reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %1, %0;\n"
      "st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5};\n"
      "}" ::"r"(rank),
      "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

// For the consumers. Leaves the totals of this block's tokens at the start of `sums`, and returns
// their tile.
KILN_DEVICE Tile exchange_pieces(Sums& sums, const Tile& tile) {
  const auto partial = [](int piece, int octet, int slab) {
    return Shared::at(Shared::kPartials + (piece * kShareOctets + octet) * Shared::kOctetBytes +
                      (slab * kConsumers * 128 + threadIdx.x - 128) * sizeof(float4));
  };
  cluster_wait();
#pragma unroll
  for (int octet = 0; octet < kTokenTile / 8; ++octet) {
    if (octet * 8 >= tile.rows) break;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      store_in_block(octet / kShareOctets, partial(block_rank(), octet % kShareOctets, slab),
                     sums[slab] + 4 * octet);
    }
  }
  cluster_sync();

#pragma unroll
  for (int i = 0; i < kShareOctets * kSlabs; ++i) {
    float4 total{};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 bits = load_shared(partial(piece, i / kSlabs, i % kSlabs));
      total = {total.x + __uint_as_float(bits.x), total.y + __uint_as_float(bits.y),
               total.z + __uint_as_float(bits.z), total.w + __uint_as_float(bits.w)};
    }
    float* four = sums[i % kSlabs] + i / kSlabs * 4;
    four[0] = total.x, four[1] = total.y, four[2] = total.z, four[3] = total.w;
  }
  const int skipped = block_rank() * kShareOctets * 8;
  return {0, tile.first_output, tile.first_row + skipped,
          min(tile.rows - skipped, kShareOctets * 8)};
}
