// The two ways to run a dense GEMM. Within each, every config gives a row the same bits.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ops/dense_gemm/descriptor.h"
#include "ops/operation.h"

namespace kiln::dense_gemm {

// As the members of Operation, except that a config has no "backend". A launcher refers to the
// descriptor.
struct Backend {
  std::vector<Config> (*candidates)(const Descriptor& descriptor, int rows, const Target& target);
  std::vector<KernelSpec> (*kernels)(const Descriptor& descriptor, const Config& config,
                                     const Target& target);
  std::unique_ptr<Launcher> (*launcher)(const Descriptor& descriptor, const Config& config,
                                        std::span<const Kernel> loaded, const Target& target);
};

// sm_80 and later. It multiplies 16-bit inputs, and sums K in one piece.
const Backend& portable_backend();
// Hopper.
const Backend& wgmma_backend();

}  // namespace kiln::dense_gemm
