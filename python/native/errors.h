#pragma once

#include <kiln/core.h>

#include <string>

#include "gil.h"

namespace kiln::python {

// Raises the class that kiln.errors has for `status`.
[[noreturn]] void raise(kiln_status status, const std::string& message);

inline void check(kiln_status status) {
  if (status != KILN_OK) raise(status, kiln_last_error());
}

// For a call that is slow or may log: the log's callback takes the GIL while it holds Kiln's lock.
template <typename Call>
void check_without_gil(const Call& call) {
  kiln_status status = KILN_OK;
  {
    const GilReleased released;
    status = call();
  }
  check(status);
}

}  // namespace kiln::python
