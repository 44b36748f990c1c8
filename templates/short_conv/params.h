// The convolution's arguments, shared by host and device. Strides are in elements.
#pragma once

#include "common/state_batch.h"

namespace kiln::short_conv {

struct Params {
  StateBatch batch;
  TokenRows x;
  TokenRows out;
  Weights weight;
  Weights bias;  // its data may be null
  unsigned short* state;
  long long slot_stride;
  long long tap_stride;  // 0: a slot is compact. Otherwise its channels are contiguous
};

}  // namespace kiln::short_conv
