#include "ops/families.h"
#include "ops/mamba/arguments.h"
#include "ops/mamba/candidates.h"
#include "ops/mamba/kernels.h"
#include "ops/mamba/launcher.h"

namespace kiln::mamba {
namespace {

class Mamba final : public Operation {
 public:
  explicit Mamba(const Json& json)
      : descriptor_(parse_descriptor(json)), canonical_(canonical_json(descriptor_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return mamba::buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : mamba::candidates(descriptor_, bucket, target)) {
      configs.push_back(to_config(descriptor_, tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return kernel_specs(descriptor_, legal_tiles(descriptor_, config, target));
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(descriptor_, legal_tiles(descriptor_, config, target), loaded, target);
  }

  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return validate_arguments(descriptor_, *static_cast<const kiln_mamba_args*>(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return mamba::bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return mamba::workspace_bytes(descriptor_, limits);
  }

 private:
  Descriptor descriptor_;
  Json canonical_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Mamba>(descriptor);
}

}  // namespace kiln::mamba
