// The wgmma backend's launches.
#include <algorithm>

#include "descriptor/tensor.h"
#include "driver/tensor_map.h"
#include "ops/dense_gemm/backends.h"
#include "ops/dense_gemm/cost.h"
#include "ops/dense_gemm/operands.h"

namespace kiln::dense_gemm {
namespace {

// The third axis has size 1, and lets the rows take the same instructions as a matrix of weights.
TensorMap rows_map(const void* data, int rows, std::int64_t width, std::int64_t stride, int box,
                   int element_bytes) {
  return encode_tensor_map(data, width, {{rows, stride, box}, {1, stride, 1}}, element_bytes);
}

class WgmmaLauncher final : public Launcher {
 public:
  WgmmaLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> loaded,
                int sm_count)
      : descriptor_(descriptor),
        tiles_(tiles),
        cutter_(descriptor, tiles, sm_count),
        gemm_(loaded.front()),
        cast_(loaded.back()),
        sm_count_(sm_count) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_gemm_args*>(untyped);
    const auto rows = static_cast<int>(args.x->shape[0]);
    if (rows == 0) return;
    const Input x =
        InputCast(descriptor_, descriptor_.shape.is_fp8()).launch(cast_, args, workspace, stream);
    const Cut cut = cutter_.cut(rows);
    const WgmmaParams params = params_of(args, x, rows, cut);
    const int blocks = cluster_blocks(descriptor_, tiles_);
    const int resident = std::max(1, sm_count_ * tiles_.blocks_per_sm / blocks);
    const int clusters = tiles_.spread_pieces != 0 ? cut.tiles() : std::min(cut.tiles(), resident);
    gemm_.launch(clusters * blocks, &params, stream);
  }

 private:
  [[nodiscard]] WgmmaParams params_of(const kiln_gemm_args& args, const Input& x, int rows,
                                      const Cut& cut) const {
    const gemm::Shape& shape = descriptor_.shape;
    const int along_tokens = tiles_.multicast == kSharedWeights ? 2 : 1;
    const int along_weights = tiles_.multicast == kSharedTokens ? 2 : 1;
    const std::int64_t weight_stride = stride_of(*args.weight, 0);
    // Even bands, so that the last is no sliver.
    const int bands = std::min(ceil_div(rows, tiles_.band_rows), cut.token_tiles);
    return {.weights = gemm::wgmma::weight_map(shape, address_of(*args.weight), weight_stride,
                                               weight_stride, tiles_.weight_rows / along_tokens),
            .x = rows_map(x.values, rows, shape.depth, x.stride, cut.tile_rows / along_weights,
                          gemm::wgmma::operand_bytes(shape)),
            .residual = residual_map(args.residual, rows, cut.tile_rows),
            .results = results_of(descriptor_, args),
            .epilogue = epilogue_of(descriptor_, args),
            .x_scales = x.scales,
            .weight_scales = weight_scales_of(args),
            .rows = rows,
            .tile_rows = cut.tile_rows,
            .token_tiles = static_cast<unsigned>(cut.token_tiles),
            .band_tiles = static_cast<unsigned>(ceil_div(cut.token_tiles, bands))};
  }

  [[nodiscard]] TensorMap residual_map(const DLTensor* residual, int rows, int box) const {
    if (residual == nullptr) return {};
    const std::int64_t units = descriptor_.float_out ? 2 : 1;
    return rows_map(address_of(*residual), rows, units * descriptor_.outputs(),
                    units * stride_of(*residual, 0), box, kElementBytes);
  }

  const Descriptor& descriptor_;
  Tiles tiles_;
  RowCutter cutter_;
  Kernel gemm_;
  Kernel cast_;
  int sm_count_;
};

std::vector<Config> candidates(const Descriptor& descriptor, int rows, const Target& target) {
  std::vector<Config> configs;
  std::ranges::transform(ranked_tiles(descriptor, rows, target), std::back_inserter(configs),
                         to_config);
  return configs;
}

std::vector<KernelSpec> kernels(const Descriptor& descriptor, const Config& config,
                                const Target& target) {
  std::vector<KernelSpec> specs = {
      gemm_spec(descriptor, legal_tiles(descriptor, config, target), target)};
  InputCast(descriptor, descriptor.shape.is_fp8()).append_kernel(specs);
  return specs;
}

std::unique_ptr<Launcher> launcher(const Descriptor& descriptor, const Config& config,
                                   std::span<const Kernel> loaded, const Target& target) {
  return std::make_unique<WgmmaLauncher>(descriptor, legal_tiles(descriptor, config, target),
                                         loaded, target.sm_count);
}

}  // namespace

const Backend& wgmma_backend() {
  static constexpr Backend kBackend{candidates, kernels, launcher};
  return kBackend;
}

}  // namespace kiln::dense_gemm
