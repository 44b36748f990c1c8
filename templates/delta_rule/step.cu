// The recurrence token by token, for decodes and speculative steps. The pool is read and written
// once, and that traffic is most of the time. So a block first asks for its state, and prepares the
// tokens while that comes. Rows do not depend on one another: each warp passes the tokens through a
// piece of them as soon as it has arrived.
//
// A draft waits in the pool as its decays, key and update: all that it did to the state. Accepting
// it repeats the same two operations on each number, and so gives the same bits.
#include "delta_rule/step_tokens.cuh"

static_assert(kValueSplits == 1 || (kConvTaps == 0 && kOutNorm == kNoNorm && kDraftTokens == 0));

struct alignas(16) Draft {
  float decays[kHeadDim];
  float key[kHeadDim];
  float updates[kValueDim];
};

struct Shared {
  Shelf shelf;
  StagedToken tokens[kStagedTokens];

  // They follow, since there may be none.
  KILN_DEVICE Draft* accepted() { return reinterpret_cast<Draft*>(this + 1); }
};
static_assert(sizeof(Shared) + kDraftTokens * sizeof(Draft) <= kSharedBytes);

KILN_DEVICE Draft& pooled_draft(const Params& params, const Share& share, int draft) {
  return *reinterpret_cast<Draft*>(at(params.drafts, share.request.slot, draft, share.value_head));
}

KILN_DEVICE void fetch_accepted(Shared& shared, const Params& params, const Share& share) {
  constexpr int kChunks = sizeof(Draft) / 16;
  for (int i = threadIdx.x; i < share.request.accepted * kChunks; i += kThreads) {
    copy_chunk_async(
        shared_address(shared.accepted()) + 16 * i,
        reinterpret_cast<uint4*>(&pooled_draft(params, share, i / kChunks)) + i % kChunks, true);
  }
}

// Passes the staged tokens, which start at `first`, through one piece.
KILN_DEVICE void advance(Piece& piece, int index, Shared& shared, const Params& params,
                         const Share& share, int first) {
  const Request& request = share.request;
  const int row = index * kPieceRows + Piece::summed_row();
  const bool leads = threadIdx.x % kSumLanes == 0;
  const PooledState pooled(params, request.slot, share.value_head,
                           share.first_column + index * kPieceRows + Piece::row(0), key_channel());
  if (kDraftTokens > 0 && first == 0) {
#pragma unroll 1
    for (int i = 0; i < request.accepted; ++i) {
      const Draft& draft = shared.accepted()[i];
      piece.decay(share_of(draft.decays));
      piece.add(share_of(draft.key), draft.updates[row]);
    }
    if (request.committed() == 0) piece.store(pooled);
  }
#pragma unroll 1
  for (int t = 0; t < kStagedTokens && (kDraftTokens == 0 || first + t < request.length); ++t) {
    StagedToken& token = shared.tokens[t];
    const KeyShare decays = share_of(token.decays), key = share_of(token.key());
    piece.decay(decays);
    const float update = token.beta * (token.values()[row] - piece.dot(key));
    piece.add(key, update);

    const int draft = first + t - request.committed();
    if (draft == -1) piece.store(pooled);
    if (kDraftTokens > 0 && draft >= 0) {
      Draft& waiting = pooled_draft(params, share, draft);
      if (leads) waiting.updates[row] = update;
      if (index == 0 && threadIdx.x < kRowLanes) {
        decays.store(waiting.decays + key_channel());
        key.store(waiting.key + key_channel());
      }
    }
    const float out = piece.dot(share_of(token.query()));
    if (leads) token.out[row] = out;
  }
}

KILN_DEVICE void serve(const Params& params, Share share) {
  const Request& request = share.request;
  if (!request.goes_in_steps(params.batch)) return;

  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if constexpr (kDraftTokens > 0) {
    fetch_accepted(shared, params, share);
    commit_copies();
  }
  if (request.has_state) {
    shared.shelf.fetch(PooledState(params, request.slot, share.value_head, share.first_column, 0));
  }
  commit_copies();

  for (int first = 0;; first += kStagedTokens) {
    // As fresh_thread_index does, this keeps addresses from being worked out ahead and spilled.
    asm volatile(""
                 : "+r"(share.value_head), "+r"(share.request.slot),
                   "+r"(share.request.first_token), "+r"(share.request.length));
    const bool is_last = first + kStagedTokens >= request.length;
    OutputChunk(request, first).fetch(params, share, shared.tokens);
    stage_tokens(shared.tokens, params, share, first);
    if constexpr (kDraftTokens > 0) wait_for_copies<1>();  // the accepted drafts
    __syncthreads();
    normalise(shared.tokens, params.scale);
    __syncthreads();
#pragma unroll 1
    for (int index = warp_index(); index < kPieces; index += kWarps) {
      Piece piece;
      if (first > 0) {
        shared.shelf.take_back(index, piece);
      } else if (request.has_state) {
        shared.shelf.take(index, piece);
      }
      advance(piece, index, shared, params, share, first);
      if (!is_last) shared.shelf.put(index, piece);
    }
    if constexpr (kConvTaps > 0) {
      if (is_last) advance_conv_state<kValueDim>(params, share);
    }
    __syncthreads();
    OutputChunk(request, first).store(params, share, shared.tokens);
    if (is_last) return;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    delta_rule_step(const __grid_constant__ Params params) {
  // The chunk kernel serves other requests, and has itself waited for all earlier work. So blocks
  // run beside it, and only the last holds the chain.
  const bool beside_chunks = params.batch.has_chunk_kernel;
  if (!beside_chunks) join_kernel_chain();
  const u32 head = blockIdx.x / kValueSplits;
  serve(params, {Request(params.batch, int(head / kValueHeads)), int(head % kValueHeads),
                 int(blockIdx.x % kValueSplits) * kColumns});
  if (beside_chunks && blockIdx.x == gridDim.x - 1) join_kernel_chain();
}
