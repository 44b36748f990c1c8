#include "ops/dense_gemm/operation.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "ops/dense_gemm/arguments.h"
#include "ops/dense_gemm/backends.h"
#include "ops/dense_gemm/operands.h"
#include "ops/family_operation.h"
#include "ops/tile_fields.h"

namespace kiln::dense_gemm {
namespace {

// The most tokens of each bucket, at which it is also timed. The last has no limit.
constexpr std::array kBucketRows = {8, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192};

// Numbered as the grouped GEMM's.
struct Choice {
  int backend = 0;
};

constexpr std::array<TileField<Choice>, 1> kChoiceFields = {{{"backend", &Choice::backend, 0, 1}}};

const Backend& backend_of(const Choice& choice) {
  return choice.backend == 0 ? portable_backend() : wgmma_backend();
}

const Backend& backend_of(const Config& config) {
  return backend_of(read_tiles<Choice>(config, kChoiceFields, ""));
}

Config tiles_of(Config config) {
  config.erase("backend");
  return config;
}

class Gemm final : public FamilyOperation<Descriptor, kiln_gemm_args> {
 public:
  explicit Gemm(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    std::vector<Bucket> all;
    all.reserve(kBucketRows.size());
    for (const int rows : kBucketRows) {
      all.push_back(
          {rows == kBucketRows.back() ? "large" : fmt::format("t{}", rows), {{"tokens", rows}}});
    }
    return all;
  }

  // The backends round differently, so a GPU is offered only one.
  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    const Choice choice{target.arch == "sm_90a" ? 1 : 0};
    const int rows = kBucketRows.at(bucket);
    std::vector<Config> configs = backend_of(choice).candidates(parsed(), rows, target);
    for (Config& config : configs) write_tiles<Choice>(choice, kChoiceFields, "", config);
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return backend_of(config).kernels(parsed(), tiles_of(config), target);
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return backend_of(config).launcher(parsed(), tiles_of(config), loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return std::lower_bound(kBucketRows.begin(), kBucketRows.end() - 1, batch.max_tokens) -
           kBucketRows.begin();
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    if (!parsed().shape.is_fp8()) return 0;
    // One of the backends multiplies the form that x is not in.
    return InputCast(parsed(), !parsed().fp8_x).workspace_bytes(limits.max_tokens);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Gemm>(descriptor);
}

}  // namespace kiln::dense_gemm
