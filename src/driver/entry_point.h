#pragma once

namespace kiln {

// A function of the driver that only one source calls, with its signature in CUDA 12.4. Throws
// KILN_NO_DEVICE as driver() does.
void* driver_entry_point(const char* name);

}  // namespace kiln
