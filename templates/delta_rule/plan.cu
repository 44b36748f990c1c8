// Queues the requests that go in chunks, the longest first, so that no long one starts last. One
// block sorts them by counting; the order within a class changes no result.
//
// A batch takes as long as its longest prompt, or as all of them spread over the SMs. Where that is
// the former, each value head is worth several blocks.
#include "common/threads.cuh"
#include "delta_rule/request.cuh"

// Eight classes to each doubling of the length: a float's exponent and first three bits.
KILN_DEVICE int class_of(int length) {
  constexpr int kClassOfOne = 127 << 3;
  return kThreads - 1 - ((__float_as_int(static_cast<float>(length)) >> 20) - kClassOfOne);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    delta_rule_plan(const __grid_constant__ Params params) {
  static_assert(kThreads == 32 * 8);
  __shared__ int places[kThreads];
  __shared__ int scratch[kThreads / 32];
  __shared__ int tokens, longest;
  const auto for_each_queued = [&](auto action) {
    for (int index = threadIdx.x; index < params.batch.requests; index += kThreads) {
      const Request request(params.batch, index);
      if (request.goes_in_chunks(params.batch)) {
        action(request, atomicAdd(places + class_of(request.length), 1));
      }
    }
  };

  places[threadIdx.x] = 0;
  if (threadIdx.x == 0) tokens = longest = 0;
  join_kernel_chain();
  __syncthreads();
  for_each_queued([](const Request& request, int) {
    atomicAdd(&tokens, request.length);
    atomicMax(&longest, request.length);
  });
  __syncthreads();
  const PrefixSum<int> sum = block_prefix_sum(places[threadIdx.x], scratch);
  places[threadIdx.x] = sum.before;
  if (threadIdx.x == 0) {
    *params.queue = {
        .requests = sum.total, .claimed = 0, .goes_wide = tokens <= params.wide_limit * longest};
  }
  __syncthreads();
  for_each_queued(
      [&](const Request& request, int place) { params.queued_requests[place] = request.index; });
}
