// Turns each token's list of blocks into each block's list of tokens, and cuts those into items.
// The kernel runs once for each Pass, with a thread for each choice. Atomics decide the order of a
// list, on which no result depends.
#include "attention/request.cuh"
#include "common/paged_batch.cuh"
#include "common/threads.cuh"
#include "sparse_prefill/params.h"

using namespace kiln::sparse_prefill;

struct Choice {
  const Params& params;
  int kv_head;
  int number;

  KILN_DEVICE void clear() const {
#pragma unroll
    for (int i = 0; i < kBinsPerChoice; ++i) bins()[i * params.choices + number] = {};
    if (number == 0) params.counts[kv_head] = {};
    if (number == 0 && kv_head == 0) *params.tickets_claimed = 0;
  }

  KILN_DEVICE void count() const {
    const u64 name = name_of_block();
    if (name == 0) {
      seat() = {.bin = -1};
      PartialSoftmax* own = params.softmaxes + (i64{number} * kKvHeads + kv_head) * kGroup;
      for (int head = 0; head < kGroup; ++head) own[head] = {};
      return;
    }
    const int bin = find_bin(name);
    seat() = {bin, atomicAdd(&bins()[bin].count, 1)};
  }

  KILN_DEVICE void allot() const {
    const Seat own = seat();
    if (own.bin < 0 || own.rank > 0) return;
    Bin& bin = bins()[own.bin];
    bin.first = atomicAdd(&params.counts[kv_head].choices, bin.count);
  }

  KILN_DEVICE void sort() const {
    const Seat own = seat();
    if (own.bin < 0) return;
    const Bin bin = bins()[own.bin];
    params.sorted_choices[head_offset() + bin.first + own.rank] = number;

    // A popular block's items are of one size, so that none loads its keys for a few tokens.
    const int size = ceil_div(bin.count, ceil_div(bin.count, kItemChoices));
    if (own.rank % size != 0) return;
    const Request request = load_request(params.batch, (bin.name >> 32) - 1);
    const int first_key = u32(bin.name) * kSparseBlock;
    params.items[head_offset() + atomicAdd(&params.counts[kv_head].items, 1)] = {
        .first = bin.first + own.rank,
        .count = min(size, bin.count - own.rank),
        .source = request.source,
        .first_key = first_key,
        .keys = min(request.kv_len - first_key, kSparseBlock),
        .token_to_keys = request.position(-request.q_begin) + 1 - first_key};
  }

 private:
  KILN_DEVICE i64 head_offset() const { return i64{kv_head} * params.choices; }
  KILN_DEVICE Bin* bins() const { return params.bins + head_offset() * kBinsPerChoice; }
  KILN_DEVICE Seat& seat() const { return params.seats[head_offset() + number]; }

  // 0 if the token sees no key of it.
  KILN_DEVICE u64 name_of_block() const {
    const int token = number / kTopK;
    const int place = number % kTopK;
    if (place >= params.selected_count) return 0;
    const u32 block =
        reinterpret_cast<const int*>(token_address(params.selected_blocks, token, kv_head))[place];
    const int index = request_of_token(
        {.q_starts = params.batch.q_starts, .requests = params.batch.requests}, token);
    if (index == kNoRequest) return 0;
    const Request request = load_request(params.batch, index);
    const int position = request.position(token - request.q_begin);
    if (position < 0 || block > position / kSparseBlock) return 0;
    return u64(index + 1) << 32 | block;
  }

  KILN_DEVICE int find_bin(u64 name) const {
    const u32 size = params.choices * kBinsPerChoice;
    u32 bin = __umulhi(name * 0x9e3779b97f4a7c15 >> 32, size);
    while (true) {
      // Most choices find their bin named already, and a read is cheaper than an exchange.
      u64 found = __ldcg(&bins()[bin].name);
      if (found == 0) found = atomicCAS(&bins()[bin].name, 0, name);
      if (found == 0 || found == name) return bin;
      bin = bin + 1 == size ? 0 : bin + 1;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    sparse_prefill_invert(const __grid_constant__ Params params) {
  join_kernel_chain();
  const Choice choice{params, int(blockIdx.x % kKvHeads),
                      int(blockIdx.x / kKvHeads * kThreads + threadIdx.x)};
  if (choice.number >= params.choices) return;
  if (params.pass == Pass::kClear) choice.clear();
  if (params.pass == Pass::kCount) choice.count();
  if (params.pass == Pass::kAllot) choice.allot();
  if (params.pass == Pass::kSort) choice.sort();
}
