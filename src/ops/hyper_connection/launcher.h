#pragma once

#include "ops/hyper_connection/tiles.h"

namespace kiln::hyper_connection {

// `loaded` holds the kernels combine, down, up and, unless the schedule is thin, activate.
std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target);

std::size_t workspace_bytes(const Descriptor& descriptor, std::int64_t tokens,
                            const Target& target);

}  // namespace kiln::hyper_connection
