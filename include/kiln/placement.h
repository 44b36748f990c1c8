/* Placing one step's experts so that every rank has the same load. core.h has the rules for
 * tensors. */
#ifndef KILN_PLACEMENT_H
#define KILN_PLACEMENT_H

#include <kiln/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A pair is a token and one of its experts. Rank r is the home of the r-th run of experts / ranks
 * experts. Given the same counts, slots and row_multiple, all ranks make the same plan, in which
 * each computes an equal share of all pairs; the first ranks take any remainder.
 *
 * A rank's buffer holds a row for each of its pairs, in groups. Group e < experts is for expert e,
 * with the weights at its home. Group experts + s is for the copy in the rank's slot s. Its rows
 * number at most its share + 2 * (experts / ranks) * (row_multiple - 1). */
typedef struct kiln_placement_args {
  size_t size;
  /* int32 or int64 [tokens, top_k], any strides: this rank's pairs. A rank without tokens still
   * runs, for its row_starts. */
  const DLTensor* expert_ids;
  /* int32 [ranks, experts], with a contiguous last axis: how often each expert occurs in each
   * rank's expert_ids. A negative count is 0. No rank's may sum to more than 2^22. */
  const DLTensor* counts;
  /* Both written: int32 [tokens, top_k], any strides. The rank that computes each pair, and the row
   * of its buffer. Both are -1 for an id that is no expert, such as -1, and for the occurrences of
   * an expert beyond its count. */
  const DLTensor* dest_ranks;
  const DLTensor* dest_rows;
  /* Written: int32 [experts + slots + 1], where each group of this rank's buffer starts, and where
   * the last ends. It suits kiln_grouped_gemm_args. */
  const DLTensor* row_starts;
  /* Optional, written: int32 [experts + slots], each group's rows without their padding. */
  const DLTensor* row_counts;
  /* Written: int32 [ranks, slots], any strides, with at most experts / ranks slots. The expert
   * whose weights each rank is to copy into each slot, the busiest first, or -1. NULL: no slots. */
  const DLTensor* copied_experts;
  int32_t rank;
  int32_t row_multiple; /* groups are padded to it: a power of two up to 1024. 0 means 1 */
} kiln_placement_args;

KILN_API kiln_status kiln_placement_run(const kiln_op* op, const kiln_placement_args* args,
                                        void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

#endif
