#pragma once

#include "ops/indexer/tiles.h"

namespace kiln::indexer {

std::size_t workspace_bytes(std::int64_t tokens);

// `loaded` follows the order of kernel_specs().
std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target);

}  // namespace kiln::indexer
