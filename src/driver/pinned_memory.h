// Host memory that kernels read across the link.
#pragma once

#include <cstddef>
#include <memory>

namespace kiln {

// Where the current context's kernels find the host's byte at `host`. Null if they cannot.
const char* mapped_address(const char* host);

// Allocated in the current context, and not cleared. An empty buffer has a null address.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  explicit PinnedBuffer(std::size_t bytes);

  [[nodiscard]] unsigned char* data() const { return memory_.get(); }

 private:
  struct Release {
    void operator()(unsigned char* memory) const;
  };

  std::unique_ptr<unsigned char, Release> memory_;
};

}  // namespace kiln
