#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/mla/arguments.h"
#include "ops/mla/candidates.h"
#include "ops/mla/launcher.h"

namespace kiln::mla {
namespace {

class Mla final : public FamilyOperation<Descriptor, kiln_mla_args> {
 public:
  explicit Mla(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return mla::buckets(parsed()); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : mla::candidates(parsed(), bucket, target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(parsed(), legal_tiles(parsed(), config, target), target);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(parsed(), legal_tiles(parsed(), config, target), loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return mla::bucket_for(parsed(), batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& target) const override {
    return mla::workspace_bytes(parsed(), target);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Mla>(descriptor);
}

}  // namespace kiln::mla
