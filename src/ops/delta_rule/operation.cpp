#include "ops/delta_rule/arguments.h"
#include "ops/delta_rule/candidates.h"
#include "ops/delta_rule/launcher.h"
#include "ops/families.h"
#include "ops/family_operation.h"

namespace kiln::delta_rule {
namespace {

class DeltaRule final : public FamilyOperation<Descriptor, kiln_delta_rule_args> {
 public:
  explicit DeltaRule(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    return delta_rule::buckets(parsed());
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : delta_rule::candidates(parsed(), bucket, target)) {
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
    return delta_rule::bucket_for(parsed(), batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return delta_rule::workspace_bytes(parsed(), limits);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<DeltaRule>(descriptor);
}

}  // namespace kiln::delta_rule
