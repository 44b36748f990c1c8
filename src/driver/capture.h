#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "driver/resources.h"

namespace kiln {

using CapturedGraph = std::unique_ptr<CUgraph_st, DriverDeleter>;

// Captures what `enqueue` puts on `stream`.
CapturedGraph capture_graph(CUstream stream, const std::function<void()>& enqueue);

// The kernel of each of its launches.
std::vector<CUfunction> launched_functions(const CapturedGraph& graph);

}  // namespace kiln
