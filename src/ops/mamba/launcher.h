#pragma once

#include "ops/mamba/tiles.h"

namespace kiln::mamba {

// The descriptor must outlive the launcher.
std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target);

std::size_t workspace_bytes(const Descriptor& descriptor, const Limits& limits);

}  // namespace kiln::mamba
