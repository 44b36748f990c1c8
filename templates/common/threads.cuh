// Cooperation within a warp, a block and a chain of kernels.
#pragma once

#include "common/numeric.cuh"

constexpr u32 kAllLanes = 0xffffffffu;

KILN_DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is uniform, so that what derives from it can live
// in uniform registers.
KILN_DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

template <typename T>
KILN_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <typename T>
KILN_DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

template <typename T>
struct PrefixSum {
  T before;  // of the threads below this one
  T total;
};

// `scratch` is shared memory with one entry for each warp.
template <typename T>
KILN_DEVICE PrefixSum<T> block_prefix_sum(T value, T* scratch) {
  const T inclusive = warp_inclusive_sum(value);
  if (lane_index() == 31) scratch[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const T of_warp = lane_index() < kThreads / 32 ? scratch[lane_index()] : T{0};
  const T below = warp_sum(lane_index() < threadIdx.x / 32 ? of_warp : T{0});
  return {below + inclusive - value, warp_sum(of_warp)};
}

// Barrier 0 is __syncthreads.
KILN_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

KILN_DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Dependent launch. As a rule a kernel waits before it lets the next one start, so a kernel may
// read, ahead of its own wait, whatever was written before its predecessor began. An exception says
// why its successor is safe. Pointers are never __restrict__, which would let loads rise above the
// wait.
// Before Hopper, kernels run one after another.
KILN_DEVICE void wait_for_previous_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}

KILN_DEVICE void let_next_kernel_start() {
  if constexpr (__CUDA_ARCH__ >= 900)
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

KILN_DEVICE void join_kernel_chain() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// For a whole warpgroup. Taking blocks until other warpgroups have given enough.
template <int kRegisters>
KILN_DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
KILN_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
