#pragma once

#include <vector>

#include "ops/attention/tiles.h"

namespace kiln::attention {

// A descriptor that uses prefill has these first, and one that uses decode has that kernel last.
enum PrefillKernel : std::uint8_t { kPlan, kPrefill, kFold };

constexpr int kFoldThreads = 256;

std::vector<KernelSpec> kernel_specs(const Descriptor& descriptor, const Tiles& tiles);

}  // namespace kiln::attention
