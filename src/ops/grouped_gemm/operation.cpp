#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "descriptor/tensor.h"
#include "grouped_gemm/params.h"
#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/gemm/selection.h"
#include "ops/grouped_gemm/arguments.h"
#include "ops/resources.h"

namespace kiln::grouped_gemm {
namespace {

// Rows of x for each expert, used or not.
struct Regime {
  std::int64_t most_rows;  // 0: no limit
  int typical_rows;
};

constexpr std::array<Regime, 4> kRegimes = {{{4, 2}, {16, 8}, {64, 32}, {0, 256}}};

struct Workspace {
  gemm::Grouping grouping;
  CUdeviceptr scratch;
  std::size_t bytes;
};

Workspace carve(CUdeviceptr base, const gemm::Shape& shape, std::int64_t rows) {
  const std::int64_t tiles = gemm::most_token_tiles(shape.experts, rows, gemm::kMinTokenTile);
  WorkspaceCarver carver(base);
  const gemm::Grouping grouping{carver.take<int>(1), carver.take<gemm::ExpertRows>(tiles), nullptr,
                                nullptr};
  return {grouping, base + carver.bytes(), carver.bytes() + gemm::scratch_bytes(shape, rows)};
}

class GroupedGemmLauncher final : public Launcher {
 public:
  GroupedGemmLauncher(const Descriptor& descriptor, const gemm::Selection& selection,
                      std::span<const Kernel> kernels, const Target& target)
      : descriptor_(descriptor),
        token_tile_(selection.token_tile()),
        list_(kernels.front()),
        gemm_(std::move(selection.launchers(kernels.subspan(1), target).front())) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_grouped_gemm_args*>(untyped);
    const int experts = descriptor_.shape.experts;
    const int row_axis = descriptor_.masked ? 1 : 0;
    const std::int64_t axis_rows = args.x->shape[row_axis];
    const std::int64_t rows = descriptor_.masked ? experts * axis_rows : axis_rows;
    if (rows == 0) return;
    const Workspace workspace = carve(base, descriptor_.shape, rows);

    const DLTensor& bounds = descriptor_.masked ? *args.row_counts : *args.row_starts;
    const ListParams params{workspace.grouping, address_of<const int>(bounds),
                            static_cast<int>(axis_rows), token_tile_};
    // One thread of each block writes an expert's records, and one expert may have them all.
    const std::int64_t blocks = ceil_div(axis_rows, std::int64_t{token_tile_} * 32);
    list_.launch(std::min<std::int64_t>(blocks, 32), &params, stream);

    gemm_->launch({.weights = &args.weights,
                   .grouping = workspace.grouping,
                   .x = address_of<const unsigned short>(*args.x),
                   .x_stride = stride_of(*args.x, row_axis),
                   .x_rows = rows,
                   .out = address_of<unsigned short>(*args.out),
                   .out_stride = stride_of(*args.out, row_axis),
                   .most_token_tiles = gemm::most_token_tiles(experts, rows, token_tile_),
                   .scratch = workspace.scratch,
                   .grouping_is_old = false},
                  stream);
  }

 private:
  Descriptor descriptor_;
  int token_tile_;
  Kernel list_;
  std::unique_ptr<gemm::GemmLauncher> gemm_;
};

class GroupedGemm final : public FamilyOperation<Descriptor, kiln_grouped_gemm_args> {
 public:
  explicit GroupedGemm(const Json& json)
      : FamilyOperation(parse_descriptor(json)), projections_{{{parsed().shape, ""}}} {}

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::vector<Bucket> buckets() const override {
    std::vector<Bucket> all;
    all.reserve(kRegimes.size());
    for (const Regime& regime : kRegimes) {
      all.push_back({regime.most_rows > 0 ? fmt::format("r{}", regime.most_rows) : "large",
                     {{"tokens", regime.typical_rows * experts()}}});
    }
    return all;
  }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    const double rows = kRegimes.at(bucket).typical_rows;
    const gemm::Load load{static_cast<double>(experts()), rows, std::sqrt(rows)};
    return gemm::candidates(projections_, load, parsed().masked ? rows : rows * experts(), target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    std::vector<KernelSpec> specs = {
        {.entry = "grouped_gemm_list",
         .template_path = "grouped_gemm/list.cu",
         .threads = 256,
         .constants = {{"kExperts", experts()}, {"kMasked", parsed().masked}}}};
    gemm::Selection(projections_, config, target).append_kernels(specs);
    return specs;
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return std::make_unique<GroupedGemmLauncher>(
        parsed(), gemm::Selection(projections_, config, target), loaded, target);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    std::size_t bucket = 0;
    while (bucket + 1 < kRegimes.size() &&
           batch.max_tokens > kRegimes[bucket].most_rows * experts()) {
      ++bucket;
    }
    return bucket;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    return carve(0, parsed().shape, limits.max_tokens).bytes;
  }

 private:
  [[nodiscard]] int experts() const { return parsed().shape.experts; }

  std::array<gemm::Projection, 1> projections_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<GroupedGemm>(descriptor);
}

}  // namespace kiln::grouped_gemm
