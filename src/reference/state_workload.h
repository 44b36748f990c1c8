// Workloads of the families whose requests keep a state in a pool.
#pragma once

#include <string>
#include <vector>

#include "descriptor/fields.h"
#include "ops/operation.h"

namespace kiln::reference {

// A row's "batch", and those of its "options" that are named as the members below.
struct StateWorkload {
  std::vector<int> lengths;

  bool q_starts = false;     // is passed. By default, only if some request is not one token long
  bool state_slots = false;  // is passed, and is a shuffle of a larger pool
  bool padding = false;      // every third request has a slot outside the pool
  std::string has_state;     // "all" passes none; under "bool" and "int32", about half have one
  bool strided = false;      // every tensor that may have gaps has them
  int padded_tokens = 0;     // rows of no request, some of them before the first

  [[nodiscard]] int tokens() const;
  [[nodiscard]] Limits limits() const { return {tokens(), std::ssize(lengths)}; }
};

// `options` knows the names above, and the family's own.
StateWorkload parse_state_workload(const Json& workload, const Fields& options);

// A row whose batch has these lengths.
Json state_workload(const char* name, const std::vector<int>& lengths,
                    const Json& options = Json::object());

}  // namespace kiln::reference
