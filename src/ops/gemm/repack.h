// From a checkpoint's layout to the packed one that templates/gemm/packed.cuh describes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "driver/kernel.h"
#include "kiln/moe.h"
#include "ops/gemm/shape.h"

namespace kiln::gemm {

// Shapes follow an axis of experts.
enum class Checkpoint : std::uint8_t {
  // MXFP4: uint8 [N, K/2] or [N, K/32, 16]; scales uint8 [N, K/32].
  // NVFP4: uint8 [N, K/2]; scales E4M3 [N, K/16]; global_scales float32 [2] (gate, up) or [1].
  // int4, as compressed-tensors has it: int32 [N, K/8]; scales [N, K/group]; zero point 8.
  kRows = 0,
  // int32 [K/8, N]; scales [K/group, N]; zero_points int32 [K/group, N/8], stored minus one.
  kGptq = 1,
  // int32 [K, N/8]; scales [K/group, N]; zero_points int32 [K/group, N/8]; AWQ's nibble order.
  kAwq = 2,
};

// A multiple of 256.
std::size_t packed_expert_bytes(const Shape& shape);

KernelSpec repack_spec(const Shape& shape, Checkpoint checkpoint);

// The source's tensors are checked and compact.
void launch_repack(const Shape& shape, Checkpoint checkpoint, const Kernel& kernel,
                   const kiln_expert_weights& source, const DLTensor& packed, const Stream& stream);

}  // namespace kiln::gemm
