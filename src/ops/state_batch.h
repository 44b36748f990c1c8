// The arguments that families with a pool of states share, and their form in a kernel.
#pragma once

#include <dlpack/dlpack.h>

#include "common/state_batch.h"
#include "ops/operation.h"

namespace kiln {

struct StateBatchTensors {
  const DLTensor* x;     // counts the tokens
  const DLTensor* pool;  // counts the slots
  const DLTensor* q_starts;
  const DLTensor* state_slots;
  const DLTensor* has_state;
};

// `x` and `pool` have been checked. Returns the batch's size.
Limits check_state_batch(const StateBatchTensors& tensors, int device);

// Whether the axes from `first_axis` on lie as they would with no strides given.
bool is_compact_from(const DLTensor& tensor, int first_axis);

// For a tensor that has passed check_tensor: the same, from an address and with other strides that
// are multiples of 16 bytes.
void check_compact_from(const DLTensor& tensor, const char* name, int first_axis);

StateBatch state_batch_of(const StateBatchTensors& tensors);

// Both are empty for a null tensor.
TokenRows token_rows_of(const DLTensor* tensor);
Weights weights_of(const DLTensor* tensor);

}  // namespace kiln
