// Folds the pieces that the plan spread over several blocks, in the order and with the arithmetic
// of a block that has them all. A thread takes four dimensions of one row at a time.
#include "attention/prefill_tile.cuh"
#include "common/threads.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    attention_fold(const __grid_constant__ PrefillParams params) {
  // The plan and the lengths are older than the kernel ahead, so they are read while it runs.
  const Plan plan = *params.plan;
  const u32 columns = plan.spread_tokens * kQHeads * kQuadsPerRow;
  for (u32 column = blockIdx.x * kThreads + threadIdx.x; column < columns;
       column += gridDim.x * kThreads) {
    const int quad = column % kQuadsPerRow;
    const int head = column / kQuadsPerRow % kQHeads;
    const SpreadToken own = params.spread_tokens[column / (kQuadsPerRow * kQHeads)];
    const Request request = load_request(params.batch, own.request);
    const int pieces = Pieces(request, piece_keys_of(plan)).count;
    const int in_pack = head % kPackedHeads;
    const int first_row = params.spread_rows[own.request] + own.token * kPackedHeads + in_pack;

    join_kernel_chain();
    Partial folded;
#pragma unroll 8
    for (int piece = 0; piece < pieces; ++piece) {
      const int row = spread_row(first_row, request.q_len, piece, head - in_pack);
      folded.absorb(Partial::load(params.partials + row * kPartialRowFloats, quad));
    }
    folded.write_output(params.output, {own.request, request.q_begin + own.token, head}, quad);
  }
  join_kernel_chain();
}
