#pragma once

#include <vector>

#include "ops/mamba/tiles.h"

namespace kiln::mamba {

// Their places among a config's kernels. The last is there only with "norm_groups".
enum KernelIndex : std::uint8_t { kStepKernel, kSummaryKernel, kScanKernel, kNormKernel };

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

}  // namespace kiln::mamba
