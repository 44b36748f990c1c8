#include <algorithm>

#include "ops/families.h"
#include "ops/mhc/arguments.h"
#include "ops/mhc/tiles.h"
#include "ops/residual/token_operation.h"
#include "ops/resources.h"

namespace kiln::mhc {
namespace {

using residual::data_or_null;
using residual::rows_of;

constexpr int kClearThreads = 256;

int slices_of(const Descriptor& descriptor, int slice_warps) {
  return ceil_div(descriptor.hidden, 32 * slice_warps);
}

// Returns the bytes taken.
std::size_t carve(CUdeviceptr workspace, std::int64_t tokens, int slices, bool normalizes,
                  Params& params) {
  WorkspaceCarver carver(workspace);
  params.partials = carver.take<float>(tokens * slices * kPartialFloats);
  if (normalizes) {
    const std::int64_t step_slices = ceil_div<std::int64_t>(tokens, kStepTokens) * slices;
    params.out_squares = carver.take<float>(step_slices * kStepTokens);
    params.first_steps_left = carver.take<int>(step_slices);
  }
  return carver.bytes();
}

class MhcLauncher final : public Launcher {
 public:
  MhcLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> loaded,
              const Target& target)
      : descriptor_(descriptor),
        update_(loaded[0]),
        finish_(loaded[1]),
        clear_(loaded.back()),
        norm_steps_(tiles.norm_steps),
        slices_(slices_of(descriptor, tiles.slice_warps)),
        most_blocks_per_slice_(std::max(target.sm_count * tiles.blocks_per_sm / slices_, 1)),
        coefficient_tokens_(static_cast<int>(finish_.threads) / tiles.token_lanes) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_mhc_args*>(untyped);
    const auto tokens = static_cast<int>(args.streams->shape[0]);
    if (tokens == 0) return;
    const int weight_rows = args.weight == nullptr ? 0 : static_cast<int>(args.weight->shape[0]);
    Params params{
        .streams = rows_of(args.streams),
        .y = rows_of(args.y),
        .out = rows_of(args.out),
        .out_fp8 = rows_of<unsigned char>(args.out_fp8),
        .out_scales = rows_of<float>(args.out_scales),
        .pre = rows_of<float>(args.pre),
        .post = rows_of<float>(args.post),
        .comb = rows_of<float>(args.comb),
        .weight = rows_of<float>(args.weight),
        .scale = data_or_null<float>(args.scale),
        .bias = data_or_null<float>(args.bias),
        .norm_weight = data_or_null(args.norm_weight),
        .tokens = tokens,
        .weight_rows = weight_rows,
        .coefficient_blocks = weight_rows == kLogits ? ceil_div(tokens, coefficient_tokens_) : 0,
        .sinkhorn_rounds = descriptor_.sinkhorn_rounds,
        .norm_eps = static_cast<float>(descriptor_.norm_eps),
        .eps = static_cast<float>(descriptor_.eps),
        .power_of_two_scales = descriptor_.fp8_scales == "power_of_two"};
    const int steps = ceil_div(tokens, kStepTokens);
    // With fewer steps, L2 still has `out` for the second kernel.
    const bool holds_rows = norm_steps_ > 0 && steps >= norm_steps_ * most_blocks_per_slice_;
    // The FP8 copy is made from whole rows, and the squares travel with the logits.
    const bool normalizes =
        holds_rows && args.norm_weight != nullptr && args.out_fp8 == nullptr && weight_rows > 0;
    carve(workspace, tokens, slices_, normalizes, params);
    if (normalizes) {
      const std::int64_t quads = std::int64_t{steps} * slices_ * kStepTokens / 4;
      clear_.launch(static_cast<unsigned>(ceil_div<std::int64_t>(quads, clear_.threads)), &params,
                    stream);
    }
    const int update_blocks = slices_ * std::min(steps, most_blocks_per_slice_);
    update_.launch(update_blocks, &params, stream);

    const bool has_rows = (descriptor_.single_pass ? args.norm_weight : args.out) != nullptr ||
                          args.out_fp8 != nullptr;
    const int row_blocks = normalizes ? update_blocks : tokens;
    const int blocks = params.coefficient_blocks + (has_rows ? row_blocks : 0);
    if (blocks > 0) finish_.launch(blocks, &params, stream);
  }

 private:
  Descriptor descriptor_;
  Kernel update_, finish_, clear_;
  int norm_steps_;
  int slices_;
  int most_blocks_per_slice_;
  int coefficient_tokens_;  // of one block
};

class Mhc final : public residual::TokenOperation<Descriptor, kiln_mhc_args, Tiles> {
 public:
  using TokenOperation::TokenOperation;

  [[nodiscard]] int template_version() const override { return 2; }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& limits,
                                            const Target& /*target*/) const override {
    Params unused{};
    return carve(0, limits.max_tokens, slices_of(parsed(), kLeastSliceWarps), parsed().single_pass,
                 unused);
  }

 private:
  [[nodiscard]] std::vector<Tiles> guesses(residual::TokenBucket bucket,
                                           const Target& target) const override {
    return guess_tiles(parsed(), bucket, target);
  }

  [[nodiscard]] const char* flaw_of(const Tiles& tiles, const Target& target) const override {
    return tile_flaw(parsed(), tiles, target);
  }

  [[nodiscard]] std::vector<KernelSpec> kernels_for(const Tiles& tiles,
                                                    const Target& /*target*/) const override {
    const Constant hidden{"kHidden", parsed().hidden};
    const Constant single_pass{"kSinglePass", parsed().single_pass};
    const Constant slices{"kSlices", slices_of(parsed(), tiles.slice_warps)};
    std::vector<KernelSpec> specs = {
        {.entry = "mhc_update",
         .template_path = "mhc/update.cu",
         .element = parsed().dtype,
         .threads = tiles.layout().columns,
         .shared_bytes = tiles.layout().bytes(),
         .constants = {hidden,
                       single_pass,
                       slices,
                       {"kStages", tiles.stages},
                       {"kNormSteps", tiles.norm_steps},
                       {"kHeldSteps", tiles.layout().held_steps},
                       {"kPatience", tiles.patience},
                       {"kBlocksPerSm", tiles.blocks_per_sm},
                       {"kEvictEarly", (tiles.evict_early & 1) != 0},
                       {"kEvictStores", (tiles.evict_early & 2) != 0}}},
        {.entry = "mhc_finish",
         .template_path = "mhc/finish.cu",
         .element = parsed().dtype,
         .threads = residual::threads_for_row(parsed().hidden, tiles.lane_chunks),
         .constants = {hidden,
                       single_pass,
                       slices,
                       {"kSliceColumns", tiles.layout().columns},
                       {"kCastsToFp8", parsed().casts_to_fp8()},
                       {"kTokenLanes", tiles.token_lanes}}}};
    if (tiles.norm_steps > 0) {
      specs.push_back({.entry = "mhc_clear",
                       .template_path = "mhc/clear.cu",
                       .threads = kClearThreads,
                       .constants = {slices}});
    }
    return specs;
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher_for(const Tiles& tiles,
                                                       std::span<const Kernel> loaded,
                                                       const Target& target) const override {
    return std::make_unique<MhcLauncher>(parsed(), tiles, loaded, target);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Mhc>(parse_descriptor(descriptor), tile_fields());
}

}  // namespace kiln::mhc
