#include <algorithm>
#include <utility>

#include "ops/families.h"
#include "ops/moe/arguments.h"
#include "ops/moe/candidates.h"
#include "ops/moe/launcher.h"
#include "ops/moe/token_path.h"
#include "ops/moe/workspace.h"

namespace kiln::moe {
namespace {

class Moe final : public Operation {
 public:
  explicit Moe(const Json& json)
      : descriptor_(parse_descriptor(json)),
        canonical_(canonical_json(descriptor_)),
        most_chunk_tokens_(most_chunk_tokens(descriptor_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

  [[nodiscard]] int template_version() const override { return 3; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return moe::buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    return moe::candidates(descriptor_, bucket, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    const Path path = read_path(config);
    if (path.by_token) return token_path::kernels(descriptor_, path.fields, target);
    return kernel_specs(descriptor_, {projections(descriptor_), path.fields, target});
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    const Path path = read_path(config);
    if (path.by_token) return token_path::launcher(descriptor_, path.fields, loaded, target);
    return make_launcher(descriptor_, {projections(descriptor_), path.fields, target}, loaded,
                         target);
  }

  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return validate_arguments(descriptor_, *static_cast<const kiln_moe_args*>(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return moe::bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    const std::int64_t tokens = std::min(limits.max_tokens, most_chunk_tokens_);
    return std::max(carve_workspace(0, descriptor_, tokens).bytes,
                    descriptor_.batch_invariant ? 0 : token_path::workspace_bytes(descriptor_));
  }

 private:
  struct Path {
    bool by_token;
    Config fields;
  };

  [[nodiscard]] Path read_path(Config config) const {
    if (gemm::take_integer(config, kTokenPathField, 0, descriptor_.batch_invariant ? 0 : 1) == 0) {
      return {false, std::move(config)};
    }
    Config fields = gemm::take_fields(config, kTokenPathPrefix);
    gemm::refuse_leftover_fields(config);
    return {true, std::move(fields)};
  }

  Descriptor descriptor_;
  Json canonical_;
  std::int64_t most_chunk_tokens_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Moe>(descriptor);
}

}  // namespace kiln::moe
