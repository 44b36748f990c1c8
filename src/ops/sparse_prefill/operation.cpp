#include "ops/families.h"
#include "ops/sparse_prefill/arguments.h"
#include "ops/sparse_prefill/launcher.h"

namespace kiln::sparse_prefill {
namespace {

class SparsePrefill final : public Operation {
 public:
  explicit SparsePrefill(const Json& json)
      : descriptor_(parse_descriptor(json)), canonical_(canonical_json(descriptor_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    const Json chunk = {{"q", 1024}, {"kv", 32768}};
    return {
        {"all",
         {{"batch", Json::array({chunk})}, {"options", {{"selected_blocks", descriptor_.top_k}}}}}};
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t /*bucket*/,
                                               const Target& target) const override {
    std::vector<Config> configs;
    for (const Tiles& tiles : sparse_prefill::candidates(descriptor_, target)) {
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
    return validate_arguments(descriptor_, attention_arguments(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& /*batch*/) const override { return 0; }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return sparse_prefill::workspace_bytes(descriptor_, limits.max_tokens);
  }

 private:
  Descriptor descriptor_;
  Json canonical_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<SparsePrefill>(descriptor);
}

}  // namespace kiln::sparse_prefill
