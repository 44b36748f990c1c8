#include "driver/pinned_memory.h"

#include <fmt/format.h>

#include "driver/driver.h"
#include "driver/entry_point.h"

namespace kiln {
namespace {

struct PinningCalls {
#define KILN_RESOLVE(name) reinterpret_cast<decltype(&::name)>(driver_entry_point(#name))
  decltype(&::cuPointerGetAttribute) attribute = KILN_RESOLVE(cuPointerGetAttribute);
  decltype(&::cuMemHostAlloc) allocate = KILN_RESOLVE(cuMemHostAlloc);
  decltype(&::cuMemFreeHost) free = KILN_RESOLVE(cuMemFreeHost);
#undef KILN_RESOLVE
};

const PinningCalls& calls() {
  static const PinningCalls resolved;
  return resolved;
}

}  // namespace

const char* mapped_address(const char* host) {
  CUdeviceptr address = 0;
  const CUresult result = calls().attribute(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                            reinterpret_cast<CUdeviceptr>(host));
  if (result == CUDA_ERROR_INVALID_VALUE) return nullptr;
  check(result, "cuPointerGetAttribute");
  return reinterpret_cast<const char*>(address);
}

PinnedBuffer::PinnedBuffer(std::size_t bytes) {
  if (bytes == 0) return;
  void* memory = nullptr;
  check(calls().allocate(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
        fmt::format("pinning {} bytes of host memory", bytes).c_str());
  memory_.reset(static_cast<unsigned char*>(memory));
}

void PinnedBuffer::Release::operator()(unsigned char* memory) const { calls().free(memory); }

}  // namespace kiln
