#include "ops/attention/arguments.h"
#include "ops/attention/candidates.h"
#include "ops/attention/kernels.h"
#include "ops/attention/launcher.h"
#include "ops/families.h"
#include "ops/family_operation.h"

namespace kiln::attention {
namespace {

class Attention final : public FamilyOperation<Descriptor, kiln_attention_args> {
 public:
  explicit Attention(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 3; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return attention::buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : attention::candidates(parsed(), bucket, target)) {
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
    return attention::bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& target) const override {
    return attention::workspace_bytes(parsed(), limits, target);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Attention>(descriptor);
}

}  // namespace kiln::attention
