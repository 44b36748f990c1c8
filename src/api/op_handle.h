#pragma once

#include <string>

#include "api/boundary.h"
#include "runtime/loaded_operation.h"

struct kiln_op {
  kiln::LoadedOperation loaded;
  std::string family;
  bool dependent_launch;
};

namespace kiln::api {

inline const kiln_op& required_op(const kiln_op* op) {
  return required(op, "op", "an operation from kiln_op_create");
}

}  // namespace kiln::api
