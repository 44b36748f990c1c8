// An int32 or int64 tensor of one or two axes, with any strides. Shared by host and device.
#pragma once

namespace kiln {

struct IntegerMatrix {
  void* data;  // null: absent
  long long row_stride;
  long long column_stride;
  bool is_int64;
};

}  // namespace kiln
