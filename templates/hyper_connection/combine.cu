// Combine alone. A thread takes one chunk of all four streams, so even one token spans several SMs.
#include "common/memory.cuh"
#include "common/threads.cuh"
#include "hyper_connection/combine.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    hyper_connection_combine(const __grid_constant__ Params params) {
  constexpr int kTokenChunks = kHidden / kChunkElements;
  const u64 index = u64{blockIdx.x} * kThreads + threadIdx.x;
  const i64 token = index / kTokenChunks;
  const int column = index % kTokenChunks * kChunkElements;
  join_kernel_chain();
  if (token >= params.tokens) return;

  const float4 gates = *reinterpret_cast<const float4*>(params.inject.at(token));
  const float inject[] = {gates.x, gates.y, gates.z, gates.w};
  const uint4 y = load_chunk_if(true, params.y.at(token) + column);
  uint4 streams[kStreams];
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    streams[s] = load_chunk_if(true, params.streams.at(token, s) + column);
  }
#pragma unroll
  for (int s = 0; s < kStreams; ++s) {
    store_chunk_if(true, params.streams.at(token, s) + column, combine(streams[s], inject[s], y));
  }
}
