// What the families' launch arithmetic and cost models share.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "support/error.h"
#include "support/target.h"

namespace kiln {

constexpr int kElementBytes = 2;
constexpr int kWarpgroupThreads = 128;
constexpr int kRegistersPerSm = 65536;

template <typename T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// What each thread starts with, when an SM holds so many.
constexpr int launch_registers(int threads_per_sm) {
  return std::min(kRegistersPerSm / threads_per_sm / 8 * 8, 248);
}

// ptxas refuses a wgmma that is too wide for the registers that a thread starts with, however many
// it takes later.
constexpr int least_launch_registers(int product_width, bool a_in_registers) {
  return 26 + product_width / 2 + (a_in_registers ? 4 : 0);
}

// The driver keeps 1 KiB of an SM's shared memory for each block.
inline int shared_bytes_for_each(int blocks_per_sm, const Target& target) {
  constexpr int kReservedBytes = 1024;
  return (target.shared_bytes_per_block + kReservedBytes) / blocks_per_sm - kReservedBytes;
}

inline void require_hopper(const Target& target) {
  if (target.arch != "sm_90a") {
    fail(KILN_UNSUPPORTED, "Kiln has no kernels for {}: use an sm_90a GPU, such as an H100 or H200",
         target.arch);
  }
}

// Hands out consecutive aligned arrays of a workspace. From address 0, it only measures.
class WorkspaceCarver {
 public:
  explicit WorkspaceCarver(CUdeviceptr base) : base_(base) {}

  template <typename T>
  T* take(std::int64_t count) {
    constexpr std::size_t kAlignment = 256;
    const CUdeviceptr address = base_ + bytes_;
    bytes_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr): a device address
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  CUdeviceptr base_;
  std::size_t bytes_ = 0;
};

}  // namespace kiln
