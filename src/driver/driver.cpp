#include "driver/driver.h"

#include <dlfcn.h>

#include <string>

#include "driver/entry_point.h"
#include "support/error.h"

namespace kiln {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

// The first version with cuFuncLoad. Asking for its entry points pins their signatures.
constexpr int kMinimumVersion = 12040;

template <typename Function>
Function find_symbol(void* library, const char* name) {
  return reinterpret_cast<Function>(dlsym(library, name));
}

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, text);
}

decltype(&cuGetProcAddress) open_library() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(KILN_NO_DEVICE,
         "no CUDA driver ({}); install the NVIDIA driver, or start the container with its GPUs",
         dlerror());  // NOLINT(concurrency-mt-unsafe): thread-local.
  }
  const int version = driver_version().value_or(0);
  const auto get_address = find_symbol<decltype(&cuGetProcAddress)>(library, "cuGetProcAddress_v2");
  if (version < kMinimumVersion || get_address == nullptr) {
    fail(
        KILN_NO_DEVICE,
        "{} is a stub or too old (CUDA version {}); install NVIDIA driver 550 (CUDA 12.4) or later",
        kLibrary, cuda_version_name(version));
  }
  return get_address;
}

Driver open_driver() {
  Driver api;
#define KILN_RESOLVE(name) \
  api.name = reinterpret_cast<decltype(api.name)>(driver_entry_point(#name));
  KILN_DRIVER_FUNCTIONS(KILN_RESOLVE)
#undef KILN_RESOLVE

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    fail(KILN_NO_DEVICE,
         "the CUDA driver did not start: {}; check nvidia-smi and CUDA_VISIBLE_DEVICES",
         describe(api, result));
  }
  return api;
}

}  // namespace

void* driver_entry_point(const char* name) {
  static const auto get_address = open_library();
  void* address = nullptr;
  get_address(name, &address, kMinimumVersion, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (address == nullptr) {
    fail(KILN_NO_DEVICE, "{} has no {}; reinstall the NVIDIA driver", kLibrary, name);
  }
  return address;
}

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

std::optional<int> driver_version() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  const auto get_version =
      find_symbol<decltype(&cuDriverGetVersion)>(library, "cuDriverGetVersion");
  int version = 0;
  if (get_version == nullptr || get_version(&version) != CUDA_SUCCESS) return std::nullopt;
  return version;
}

std::string cuda_version_name(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

void fail_cuda(CUresult result, const char* what) {
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? KILN_OUT_OF_MEMORY : KILN_CUDA_ERROR, "{} failed: {}",
       what, describe(driver(), result));
}

}  // namespace kiln
