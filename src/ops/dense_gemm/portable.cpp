// The portable backend, whose tiles are those of the grouped GEMM's.
#include <algorithm>
#include <array>

#include "descriptor/tensor.h"
#include "ops/dense_gemm/backends.h"
#include "ops/dense_gemm/operands.h"
#include "ops/gemm/backend.h"
#include "ops/gemm/portable_slab.h"
#include "ops/tile_fields.h"

namespace kiln::dense_gemm {
namespace {

constexpr int kMostTokenTile = 128;

struct TokenTile {
  int rows = 0;
};

int token_tile_of(const Config& config) {
  constexpr std::array<TileField<TokenTile>, 1> kFields = {
      {{"token_tile", &TokenTile::rows, 8, kMostTokenTile}}};
  return read_tiles<TokenTile>(config, kFields, "").rows;
}

std::vector<Config> candidates(const Descriptor& descriptor, int rows, const Target& target) {
  struct Choice {
    int token_tile;
    gemm::Option option;
  };
  const gemm::Load load{1, static_cast<double>(rows), 0};
  const int widest = std::min(rows, kMostTokenTile);
  std::vector<Choice> choices;
  for (int tile = widest; tile >= std::max(8, widest / 4); tile /= 2) {
    for (gemm::Option& option :
         gemm::portable_backend().options(descriptor.shape, load, tile, target)) {
      choices.push_back({tile, std::move(option)});
    }
  }
  rank_by_cost(choices, [](const Choice& choice) { return choice.option.cost_us; }, 6);
  std::vector<Config> configs;
  for (const Choice& choice : choices) {
    configs.push_back(choice.option.config());
    configs.back()["token_tile"] = choice.token_tile;
  }
  return configs;
}

std::vector<KernelSpec> kernels(const Descriptor& descriptor, const Config& config,
                                const Target& target) {
  Config tiles = config;
  tiles.erase("token_tile");
  std::vector<KernelSpec> specs =
      gemm::portable_backend().kernels(descriptor.shape, token_tile_of(config), tiles, target);
  KernelSpec& spec = specs.front();
  spec.entry = "dense_gemm_portable";
  spec.template_path = "dense_gemm/portable.cu";
  std::ranges::move(result_constants(descriptor), std::back_inserter(spec.constants));
  InputCast(descriptor, false).append_kernel(specs);
  return specs;
}

class PortableLauncher final : public Launcher {
 public:
  PortableLauncher(const Descriptor& descriptor, const Config& config,
                   std::span<const Kernel> loaded)
      : descriptor_(descriptor),
        token_tile_(token_tile_of(config)),
        weight_tiles_(ceil_div(gemm::slab::count(descriptor.shape),
                               config.at("warps").get<int>() * config.at("warp_slabs").get<int>())),
        gemm_(loaded.front()),
        cast_(loaded.back()) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_gemm_args*>(untyped);
    const auto rows = static_cast<int>(args.x->shape[0]);
    if (rows == 0) return;
    const Input x = InputCast(descriptor_, false).launch(cast_, args, workspace, stream);
    const DLTensor& weight = *args.weight;
    const PortableParams params{
        .tile = {.weights = {.values = address_of<const unsigned char>(weight),
                             .row_bytes = stride_of(weight, 0) * (weight.dtype.bits / 8),
                             .scales = weight_scales_of(args)},
                 .epilogue = epilogue_of(descriptor_, args),
                 .x = static_cast<const unsigned short*>(x.values),
                 .x_stride = x.stride},
        .results = results_of(descriptor_, args),
        .rows = rows};
    gemm_.launch(ceil_div(rows, token_tile_) * weight_tiles_, &params, stream);
  }

 private:
  const Descriptor& descriptor_;
  int token_tile_;
  int weight_tiles_;
  Kernel gemm_;
  Kernel cast_;
};

std::unique_ptr<Launcher> launcher(const Descriptor& descriptor, const Config& config,
                                   std::span<const Kernel> loaded, const Target& /*target*/) {
  return std::make_unique<PortableLauncher>(descriptor, config, loaded);
}

}  // namespace

const Backend& portable_backend() {
  static constexpr Backend kBackend{candidates, kernels, launcher};
  return kBackend;
}

}  // namespace kiln::dense_gemm
