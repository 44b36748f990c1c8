#include <array>

#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/paged_batch.h"
#include "ops/resources.h"
#include "ops/top_k/arguments.h"
#include "ops/top_k/tiles.h"
#include "top_k/params.h"

namespace kiln::top_k {
namespace {

// The rows of each bucket's workload. All but the last are also its limit.
constexpr std::array kBucketRows = {8, 24, 64, 256, 2048};

template <typename T>
Rows<T> rows_of(const DLTensor& tensor) {
  return {address_of<T>(tensor), stride_of(tensor, 0), stride_of(tensor, 1)};
}

class TopKLauncher final : public Launcher {
 public:
  TopKLauncher(const Descriptor& descriptor, const Tiles& tiles, const Kernel& kernel)
      : descriptor_(descriptor), row_blocks_(tiles.row_blocks), kernel_(kernel) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_top_k_args*>(untyped);
    const std::int64_t rows = args.scores->shape[0] * descriptor_.heads;
    if (rows == 0) return;
    Params params{.scores = rows_of<const float>(*args.scores),
                  .indices = rows_of<int>(*args.indices),
                  .lens = args.lens != nullptr ? address_of<int>(*args.lens) : nullptr};
    std::int64_t columns = std::min(args.scores->shape[2], kMaxRequestKeys);
    if (descriptor_.page_size > 0) {
      params.batch = paged_batch(*args.q_starts, *args.block_table);
      columns = std::min(columns, keys_in_table(*args.block_table, descriptor_.page_size));
    }
    params.columns = static_cast<int>(columns);
    kernel_.launch(static_cast<unsigned>(rows * row_blocks_), &params, stream);
  }

 private:
  Descriptor descriptor_;
  int row_blocks_;
  Kernel kernel_;
};

class TopK final : public FamilyOperation<Descriptor, kiln_top_k_args> {
 public:
  explicit TopK(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    std::vector<Bucket> buckets;
    for (const int rows : kBucketRows) {
      if (rows < parsed().heads) continue;
      buckets.push_back({rows == kBucketRows.back() ? "large" : fmt::format("r{}", rows),
                         {{"tokens", rows / parsed().heads}}});
    }
    return buckets;
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    const int rows = kBucketRows.at(limits_below(parsed().heads) + bucket);
    std::vector<Config> configs;
    for (const Tiles& tiles : top_k::candidates(parsed(), rows, target)) {
      configs.push_back(to_config(tiles));
    }
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    return {kernel_spec(parsed(), legal_tiles(parsed(), config, target))};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return std::make_unique<TopKLauncher>(parsed(), legal_tiles(parsed(), config, target),
                                          loaded.front());
  }

  // Buckets that one token outgrows are left out.
  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return limits_below(std::max<std::int64_t>(batch.max_tokens, 1) * parsed().heads) -
           limits_below(parsed().heads);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  static std::size_t limits_below(std::int64_t rows) {
    return std::lower_bound(kBucketRows.begin(), kBucketRows.end() - 1, rows) - kBucketRows.begin();
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<TopK>(descriptor);
}

}  // namespace kiln::top_k
