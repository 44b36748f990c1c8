#pragma once

#include "ops/sparse_prefill/tiles.h"

namespace kiln::sparse_prefill {

std::size_t workspace_bytes(const Descriptor& descriptor, std::int64_t tokens);

// `loaded` follows the order of kernel_specs().
std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target);

}  // namespace kiln::sparse_prefill
