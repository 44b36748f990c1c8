#include "driver/capture.h"

#include "driver/driver.h"
#include "driver/entry_point.h"

namespace kiln {

CapturedGraph capture_graph(CUstream stream, const std::function<void()>& enqueue) {
  CapturedGraph captured;
  const auto end_capture = [&] {
    CUgraph graph = nullptr;
    const CUresult result = driver().cuStreamEndCapture(stream, &graph);
    captured.reset(graph);
    return result;
  };

  // The global mode is the strictest, and the one that engines use.
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), "starting a capture");
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  check(end_capture(), "ending a capture");
  return captured;
}

std::vector<CUfunction> launched_functions(const CapturedGraph& graph) {
  static const auto get_nodes =
      reinterpret_cast<decltype(&cuGraphGetNodes)>(driver_entry_point("cuGraphGetNodes"));
  static const auto get_launch = reinterpret_cast<decltype(&cuGraphKernelNodeGetParams)>(
      driver_entry_point("cuGraphKernelNodeGetParams"));
  std::size_t count = 0;
  check(get_nodes(graph.get(), nullptr, &count), "counting a graph's nodes");
  std::vector<CUgraphNode> nodes(count);
  if (count > 0) check(get_nodes(graph.get(), nodes.data(), &count), "listing a graph's nodes");

  std::vector<CUfunction> functions;
  for (CUgraphNode node : nodes) {
    // It refuses a node that is no launch.
    CUDA_KERNEL_NODE_PARAMS launch{};
    if (get_launch(node, &launch) == CUDA_SUCCESS) functions.push_back(launch.func);
  }
  return functions;
}

}  // namespace kiln
