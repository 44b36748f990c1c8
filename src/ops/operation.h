#pragma once

#include <kiln/core.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "driver/kernel.h"
#include "render/kernel_spec.h"
#include "support/json.h"
#include "support/target.h"

namespace kiln {

// Tile parameters, as a flat object of integers. Tuning records hold it verbatim.
using Config = Json;

// A range of token and request counts that one config serves.
struct Bucket {
  std::string name;
  Json workload;  // a typical batch, in the form of a benchmark row: what the tuner times
};

struct Limits {
  std::int64_t max_tokens = 0;
  std::int64_t max_requests = 0;
};

// One config's loaded kernels.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // `args` passed Operation::validate, and the workspace is large enough. Allocates nothing.
  virtual void launch(const void* args, CUdeviceptr workspace, const Stream& stream) const = 0;
};

// A valid descriptor and all that its family knows about serving it. Immutable. `args` is always
// the family's struct of the C API, at this release's full size.
class Operation {
 public:
  virtual ~Operation() = default;

  // Canonical: every field is present, defaults included.
  [[nodiscard]] virtual const Json& descriptor() const = 0;

  // Raised when a change to the templates outdates tuning records.
  [[nodiscard]] virtual int template_version() const = 0;

  [[nodiscard]] virtual std::vector<Bucket> buckets() const = 0;

  // Legal configs, best guess first. Throws KILN_UNSUPPORTED if the target has none.
  [[nodiscard]] virtual std::vector<Config> candidates(std::size_t bucket,
                                                       const Target& target) const = 0;

  // Throws KILN_INVALID_ARGUMENT if the config is not legal.
  [[nodiscard]] virtual std::vector<KernelSpec> kernels(const Config& config,
                                                        const Target& target) const = 0;

  // `loaded` follows the order of kernels(). The launcher must not outlive the operation.
  [[nodiscard]] virtual std::unique_ptr<Launcher> launcher(const Config& config,
                                                           std::span<const Kernel> loaded,
                                                           const Target& target) const = 0;

  // Checks every tensor and returns the batch's size. Allocates only to throw.
  [[nodiscard]] virtual Limits validate(const void* args, int device) const = 0;

  // Indexes buckets(). Any config is right for any batch; the bucket only decides the speed.
  [[nodiscard]] virtual std::size_t bucket_for(const Limits& batch) const = 0;

  // Enough for every legal config, and never smaller for larger limits. Allocates nothing.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Limits& limits,
                                                    const Target& target) const = 0;
};

// Validates a descriptor and hands it to the family that its "op" names.
std::unique_ptr<Operation> make_operation(const Json& descriptor);

}  // namespace kiln
