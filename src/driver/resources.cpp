#include "driver/resources.h"

#include "driver/capture.h"
#include "driver/driver.h"
#include "support/error.h"

namespace kiln {
namespace {

void check_copy_size(std::size_t bytes, const DeviceBuffer& buffer) {
  if (bytes > buffer.bytes()) {
    fail(KILN_INTERNAL_ERROR, "a copy of {} bytes overruns a buffer of {}", bytes, buffer.bytes());
  }
}

}  // namespace

void DriverDeleter::operator()(std::byte* device_memory) const {
  driver().cuMemFree(reinterpret_cast<CUdeviceptr>(device_memory));
}
void DriverDeleter::operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
void DriverDeleter::operator()(CUevent event) const { driver().cuEventDestroy(event); }
void DriverDeleter::operator()(CUgraph graph) const { driver().cuGraphDestroy(graph); }
void DriverDeleter::operator()(CUgraphExec graph) const { driver().cuGraphExecDestroy(graph); }

DeviceBuffer::DeviceBuffer(std::size_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  CUdeviceptr memory = 0;
  check(driver().cuMemAlloc(&memory, bytes),
        fmt::format("allocating {} bytes on the GPU", bytes).c_str());
  memory_.reset(reinterpret_cast<std::byte*>(memory));  // NOLINT(performance-no-int-to-ptr)
}

void DeviceBuffer::upload(const void* host, std::size_t bytes, CUstream stream) const {
  check_copy_size(bytes, *this);
  if (bytes > 0) check(driver().cuMemcpyHtoDAsync(address(), host, bytes, stream), "an upload");
  check(driver().cuStreamSynchronize(stream), "work on the GPU");
}

void DeviceBuffer::download(void* host, std::size_t bytes, CUstream stream) const {
  check_copy_size(bytes, *this);
  if (bytes > 0) check(driver().cuMemcpyDtoHAsync(host, address(), bytes, stream), "a download");
  check(driver().cuStreamSynchronize(stream), "work on the GPU");
}

void DeviceBuffer::fill(unsigned char value, CUstream stream) const {
  if (memory_) check(driver().cuMemsetD8Async(address(), value, bytes_, stream), "cuMemsetD8Async");
}

OwnedStream::OwnedStream() {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
  stream_.reset(stream);
}

void OwnedStream::synchronize() const {
  check(driver().cuStreamSynchronize(handle()), "work on the GPU");
}

Event::Event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DEFAULT), "cuEventCreate");
  event_.reset(event);
}

void Event::record(CUstream stream) const {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  check(driver().cuStreamIsCapturing(stream, &capture), "cuStreamIsCapturing");
  // A capture turns a plain record into a mere dependency, which holds no time.
  const unsigned flags =
      capture == CU_STREAM_CAPTURE_STATUS_NONE ? CU_EVENT_RECORD_DEFAULT : CU_EVENT_RECORD_EXTERNAL;
  check(driver().cuEventRecordWithFlags(handle(), stream, flags), "cuEventRecordWithFlags");
}

double Event::us_since(const Event& start) const {
  check(driver().cuEventSynchronize(handle()), "work on the GPU");
  float ms = 0;
  check(driver().cuEventElapsedTime(&ms, start.handle(), handle()), "cuEventElapsedTime");
  return 1000.0 * ms;
}

Graph::Graph(CUstream stream, const std::function<void()>& enqueue) {
  const CapturedGraph captured = capture_graph(stream, enqueue);
  CUgraphExec graph = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&graph, captured.get(), 0), "instantiating a graph");
  graph_.reset(graph);
}

void Graph::launch(CUstream stream) const {
  check(driver().cuGraphLaunch(graph_.get(), stream), "cuGraphLaunch");
}

}  // namespace kiln
