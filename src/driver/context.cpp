#include "driver/context.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <ranges>

#include "driver/driver.h"
#include "support/error.h"

namespace kiln {
namespace {

struct Architecture {
  std::string_view name;
  int sm_count;  // of its commonest GPU; it only ranks candidates
  int shared_bytes_per_block;
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"sm_80", 108, 166'912},
    {"sm_86", 84, 101'376},
    {"sm_87", 16, 166'912},
    {"sm_89", 142, 101'376},
    {"sm_90a", 132, 232'448},
    {"sm_100", 148, 232'448},
    {"sm_103", 148, 232'448},
    {"sm_110", 20, 232'448},
    {"sm_120", 170, 101'376},
    {"sm_121", 48, 101'376},
});

CUdevice device_handle(int device) {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
  if (device < 0 || device >= count) {
    fail(KILN_NO_DEVICE,
         "device is {}, but this process sees {} GPU(s), numbered from 0; check "
         "CUDA_VISIBLE_DEVICES",
         device, count);
  }
  CUdevice handle = 0;
  check(driver().cuDeviceGet(&handle, device), "cuDeviceGet");
  return handle;
}

int attribute(CUdevice device, CUdevice_attribute which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device), "cuDeviceGetAttribute");
  return value;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "cuCtxGetCurrent");
  return context;
}

}  // namespace

int device_count() {
  try {
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "cuDeviceGetCount");
    return count;
  } catch (const Error&) {
    return 0;
  }
}

std::string arch_name(int major, int minor) {
  // wgmma exists only in Hopper's architecture-specific variant.
  return fmt::format("sm_{}{}{}", major, minor, major == 9 && minor == 0 ? "a" : "");
}

Target device_target(int device) {
  const CUdevice handle = device_handle(device);
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), handle), "cuDeviceGetName");
  return {
      .arch = arch_name(attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                        attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)),
      .gpu = name.data(),
      .sm_count = attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
      .shared_bytes_per_block =
          attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
  };
}

void check_architecture(std::string_view arch) {
  if (arch.size() == 5 && arch >= "sm_20" && arch < "sm_80" &&
      std::isdigit(static_cast<unsigned char>(arch.back())) != 0) {
    fail(KILN_UNSUPPORTED, "Kiln has no kernels for {}: use a GPU of sm_80 (Ampere) or later",
         arch);
  }
}

Target arch_target(std::string_view arch) {
  check_architecture(arch);
  const auto* found = std::ranges::find(kArchitectures, arch, &Architecture::name);
  if (found == kArchitectures.end()) {
    fail(KILN_INVALID_ARGUMENT, "arch is \"{}\"; use one of {}", arch,
         fmt::join(kArchitectures | std::views::transform(&Architecture::name), ", "));
  }
  return {.arch = std::string(arch),
          .gpu = "",
          .sm_count = found->sm_count,
          .shared_bytes_per_block = found->shared_bytes_per_block};
}

int usual_sm_count(const Target& target) {
  const auto* found = std::ranges::find(kArchitectures, target.arch, &Architecture::name);
  return found == kArchitectures.end() ? target.sm_count : found->sm_count;
}

CUcontext device_context(int device) {
  const CUdevice handle = device_handle(device);
  CUcontext context = current_context();
  if (context != nullptr) {
    CUdevice current_device = 0;
    check(driver().cuCtxGetDevice(&current_device), "cuCtxGetDevice");
    if (current_device == handle) return context;
  }
  check(driver().cuDevicePrimaryCtxRetain(&context, handle), "opening the GPU's primary context");
  return context;
}

ContextScope::ContextScope(CUcontext context) : pushed_(current_context() != context) {
  if (pushed_) check(driver().cuCtxPushCurrent(context), "cuCtxPushCurrent");
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  check(driver().cuThreadExchangeStreamCaptureMode(&other_mode_),
        "cuThreadExchangeStreamCaptureMode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() {
  driver().cuThreadExchangeStreamCaptureMode(&other_mode_);
}

}  // namespace kiln
