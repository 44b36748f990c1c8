#pragma once

#include "ops/delta_rule/tiles.h"

namespace kiln::delta_rule {

std::size_t workspace_bytes(const Descriptor& descriptor, const Limits& limits);

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target);

}  // namespace kiln::delta_rule
