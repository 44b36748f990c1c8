#pragma once

#include <cuda.h>

#include <string>
#include <string_view>

#include "support/target.h"

namespace kiln {

// 0 without a working driver.
int device_count();

// What Kiln compiles for on a GPU of this compute capability.
std::string arch_name(int major, int minor);

// Throws KILN_NO_DEVICE if there is no such GPU. It creates no context.
Target device_target(int device);

// Throws KILN_UNSUPPORTED for an architecture before sm_80.
void check_architecture(std::string_view arch);

// An architecture such as "sm_90a", with no GPU behind it. Throws as check_architecture does, and
// KILN_INVALID_ARGUMENT for an unknown name.
Target arch_target(std::string_view arch);

// Of most GPUs of the target's architecture. A best guess rests on this and not on the target's own
// count, so that a cache warmed for the architecture serves each of its GPUs.
int usual_sm_count(const Target& target);

// The thread's current context if that is on `device`, else the device's primary context. As with
// the CUDA runtime, a primary context then lives until the process ends.
CUcontext device_context(int device);

// Makes a context current, unless it already is, and puts back the one before.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  explicit ContextScope(int device) : ContextScope(device_context(device)) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

// Lets this thread load and unload modules without invalidating a stream capture.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  CUstreamCaptureMode other_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace kiln
