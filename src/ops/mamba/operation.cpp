#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/mamba/arguments.h"
#include "ops/mamba/candidates.h"
#include "ops/mamba/kernels.h"
#include "ops/mamba/launcher.h"

namespace kiln::mamba {
namespace {

class Mamba final : public FamilyOperation<Descriptor, kiln_mamba_args> {
 public:
  explicit Mamba(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return mamba::buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : mamba::candidates(parsed(), bucket, target)) {
      configs.push_back(to_config(parsed(), tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(parsed(), legal_tiles(parsed(), config, target));
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(parsed(), legal_tiles(parsed(), config, target), loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return mamba::bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return mamba::workspace_bytes(parsed(), limits);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Mamba>(descriptor);
}

}  // namespace kiln::mamba
