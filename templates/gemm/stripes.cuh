// A GEMM that writes its output in stripes of columns tells the kernel behind of each finished
// stripe, so that its rows are read, and then dropped, while they are still in L2.
#pragma once

#include "common/threads.cuh"
#include "gemm/params.h"

// For a warp that stores.
struct StripeReporter {
  int reported = 0;

  // The warp has stored all that it has of the stripes below `stripe`.
  KILN_DEVICE void reach(const kiln::gemm::Stripes& stripes, int stripe) {
    if (stripe == reported) return;
    __syncwarp();
    if (lane_index() == 0) {
      asm volatile("fence.acq_rel.gpu;" ::: "memory");
#pragma unroll 1
      for (int done = reported; done < stripe; ++done) atomicAdd(stripes.reports + done, 1);
    }
    __syncwarp();
    reported = stripe;
  }
};

// For a whole block of the kernel behind. That starts only once all the GEMM's blocks have, so the
// wait is finite.
KILN_DEVICE void wait_for_stripe(const kiln::gemm::Stripes& stripes, int stripe) {
  while (threadIdx.x == 0) {
    int reports;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                 : "=r"(reports)
                 : "l"(stripes.reports + stripe)
                 : "memory");
    if (reports == stripes.reporters) break;
    __nanosleep(200);
  }
  __syncthreads();
}
