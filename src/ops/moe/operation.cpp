#include <algorithm>
#include <utility>

#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/moe/arguments.h"
#include "ops/moe/candidates.h"
#include "ops/moe/launcher.h"
#include "ops/moe/token_path.h"
#include "ops/moe/workspace.h"

namespace kiln::moe {
namespace {

class Moe final : public FamilyOperation<Descriptor, kiln_moe_args> {
 public:
  explicit Moe(const Json& json)
      : FamilyOperation(parse_descriptor(json)), most_chunk_tokens_(most_chunk_tokens(parsed())) {}

  [[nodiscard]] int template_version() const override { return 3; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return moe::buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    return moe::candidates(parsed(), bucket, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    const Path path = read_path(config);
    if (path.by_token) return token_path::kernels(parsed(), path.fields, target);
    return kernel_specs(parsed(), {projections(parsed()), path.fields, target});
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    const Path path = read_path(config);
    if (path.by_token) return token_path::launcher(parsed(), path.fields, loaded, target);
    return make_launcher(parsed(), {projections(parsed()), path.fields, target}, loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return moe::bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    const std::int64_t tokens = std::min(limits.max_tokens, most_chunk_tokens_);
    return std::max(carve_workspace(0, parsed(), tokens).bytes,
                    parsed().batch_invariant ? 0 : token_path::workspace_bytes(parsed()));
  }

 private:
  struct Path {
    bool by_token;
    Config fields;
  };

  [[nodiscard]] Path read_path(Config config) const {
    // Older tuning records, whose other fields still hold, name this one.
    config.erase("token_prefetch_rounds");
    if (gemm::take_integer(config, kTokenPathField, 0, parsed().batch_invariant ? 0 : 1) == 0) {
      return {false, std::move(config)};
    }
    Config fields = gemm::take_fields(config, kTokenPathPrefix);
    gemm::refuse_leftover_fields(config);
    return {true, std::move(fields)};
  }

  std::int64_t most_chunk_tokens_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Moe>(descriptor);
}

}  // namespace kiln::moe
