#include "ops/delta_rule/arguments.h"
#include "ops/delta_rule/candidates.h"
#include "ops/delta_rule/launcher.h"
#include "ops/families.h"

namespace kiln::delta_rule {
namespace {

class DeltaRule final : public Operation {
 public:
  explicit DeltaRule(const Json& json)
      : descriptor_(parse_descriptor(json)), canonical_(canonical_json(descriptor_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    return delta_rule::buckets(descriptor_);
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : delta_rule::candidates(descriptor_, bucket, target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(descriptor_, legal_tiles(descriptor_, config, target), target);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(descriptor_, legal_tiles(descriptor_, config, target), loaded, target);
  }

  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return validate_arguments(descriptor_, *static_cast<const kiln_delta_rule_args*>(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return delta_rule::bucket_for(descriptor_, batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return delta_rule::workspace_bytes(descriptor_, limits);
  }

 private:
  Descriptor descriptor_;
  Json canonical_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<DeltaRule>(descriptor);
}

}  // namespace kiln::delta_rule
