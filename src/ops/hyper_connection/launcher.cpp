#include "ops/hyper_connection/launcher.h"

#include <kiln/residual.h>

#include <algorithm>

#include "driver/tensor_map.h"
#include "hyper_connection/params.h"
#include "ops/resources.h"

namespace kiln::hyper_connection {
namespace {

using residual::data_or_null;
using residual::rows_of;

// Returns the bytes taken. Streams are split only until the SMs are full, which bounds the
// partials.
std::size_t carve(CUdeviceptr workspace, const Descriptor& descriptor, std::int64_t tokens,
                  const Target& target, Params& params) {
  const std::int64_t split_rows = std::int64_t{target.sm_count} * kWarpgroupsPerSm *
                                  std::min<std::int64_t>(tokens, kWarpgroupTokens);
  WorkspaceCarver carver(workspace);
  params.partials = carver.take<float>(std::max(kStreams * tokens, split_rows) *
                                       (descriptor.rank + kExtraOutputs));
  params.factors = carver.take<float>(tokens * kStreams);
  params.activations = carver.take<unsigned>(tokens * descriptor.rank / 2);
  return carver.bytes();
}

// The steps of each block, when `tasks` of `steps` each are cut to fill `slots` blocks.
int steps_per_block(int steps, int tasks, int slots) {
  return ceil_div(steps, std::max(slots / tasks, 1));
}

unsigned blocks_for(std::int64_t threads, const Kernel& kernel) {
  return static_cast<unsigned>(ceil_div<std::int64_t>(threads, kernel.threads));
}

class MixLauncher final : public Launcher {
 public:
  MixLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> loaded,
              Target target)
      : descriptor_(descriptor),
        tiles_(tiles),
        target_(std::move(target)),
        combine_(loaded[0]),
        down_(loaded[1]),
        up_(loaded[2]),
        activate_(loaded.back()) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_hyper_connection_args*>(untyped);
    const std::int64_t tokens = args.streams->shape[0];
    if (tokens == 0) return;
    Params params{.streams = rows_of(args.streams),
                  .y = rows_of(args.y),
                  .out = rows_of(args.out),
                  .inject = rows_of<float>(args.inject),
                  .norm_weight = data_or_null(args.norm_weight),
                  .down_weight = rows_of(args.down_weight),
                  .up_weight = rows_of(args.up_weight),
                  .inject_weight = rows_of(args.inject_weight),
                  .tokens = static_cast<int>(tokens),
                  .norm_eps = static_cast<float>(descriptor_.norm_eps)};
    if (args.out == nullptr) {
      return combine_.launch(blocks_for(tokens * descriptor_.hidden / 8, combine_), &params,
                             stream);
    }
    carve(workspace, descriptor_, tokens, target_, params);
    if (tiles_.thin()) return mix_thin(params, stream);
    divide_columns(params);
    if (tiles_.schedule == kMma) return mix(params, &params, stream);
    const TmaParams with_maps = add_maps(params);
    mix(params, &with_maps, stream);
  }

 private:
  [[nodiscard]] int token_tiles(const Params& params) const {
    return ceil_div(params.tokens, tiles_.tokens());
  }

  void mix_thin(const Params& params, const Stream& stream) const {
    const int outputs = descriptor_.rank + kExtraOutputs;
    const int stream_blocks = tiles_.schedule == kBulk
                                  ? ceil_div(outputs, tiles_.block_outputs)
                                  : token_tiles(params) * ceil_div(outputs, kThinOutputs);
    down_.launch(kStreams * stream_blocks, &params, stream);
    const unsigned tile_blocks = ceil_div(descriptor_.hidden, 4 * tiles_.up_warps);
    up_.launch(token_tiles(params) * tile_blocks, &params, stream);
  }

  // `argument` is what both projections take.
  void mix(const Params& params, const void* argument, const Stream& stream) const {
    down_.launch(token_tiles(params) * kStreams * params.splits, argument, stream);
    const std::int64_t quads = std::int64_t{params.tokens} * (descriptor_.rank / 4 + 1);
    activate_.launch(blocks_for(quads * tiles_.split_lanes, activate_), &params, stream);
    up_.launch(token_tiles(params) * params.groups, argument, stream);
  }

  void divide_columns(Params& params) const {
    const int down_steps = descriptor_.hidden / kStepColumns;
    params.split_steps =
        steps_per_block(down_steps, token_tiles(params) * kStreams, target_.sm_count);
    params.splits = ceil_div(down_steps, params.split_steps);

    // In quarters at least, as the down projection is, or a last wave could leave half the SMs
    // idle.
    const bool portable = tiles_.schedule == kMma;
    const int up_steps = descriptor_.hidden / (portable ? tiles_.up_columns : kStepColumns);
    const int slots = target_.sm_count * (portable ? kWarpgroupsPerSm : 1);
    params.groups = ceil_div(
        up_steps,
        std::min(steps_per_block(up_steps, token_tiles(params), slots), ceil_div(up_steps, 4)));
  }

  [[nodiscard]] TmaParams add_maps(const Params& params) const {
    const int hidden = descriptor_.hidden;
    const int flat = kStreams * hidden;
    const auto matrix = [](const ElementRows& rows, int count, int length, int box) {
      if (rows.data == nullptr) return TensorMap{};
      return encode_tensor_map(rows.data, length,
                               {{count, rows.token_stride, box}, {1, length, 1}});
    };
    const ElementRows activations{reinterpret_cast<unsigned short*>(params.activations),
                                  descriptor_.rank, 0};
    return {.streams =
                encode_tensor_map(params.streams.data, hidden,
                                  {{kStreams, params.streams.row_stride, 1},
                                   {params.tokens, params.streams.token_stride, tiles_.tokens()}}),
            .y = matrix(params.y, params.tokens, hidden, tiles_.tokens()),
            .down_weight = matrix(params.down_weight, descriptor_.rank, flat, descriptor_.rank / 2),
            .inject_weight = matrix(params.inject_weight, kStreams, flat, kExtraOutputs),
            .up_weight = matrix(params.up_weight, flat, descriptor_.rank, kStepColumns),
            .activations = matrix(activations, params.tokens, descriptor_.rank, tiles_.tokens()),
            .plain = params};
  }

  Descriptor descriptor_;
  Tiles tiles_;
  Target target_;
  Kernel combine_, down_, up_, activate_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target) {
  return std::make_unique<MixLauncher>(descriptor, tiles, loaded, target);
}

std::size_t workspace_bytes(const Descriptor& descriptor, std::int64_t tokens,
                            const Target& target) {
  Params unused{};
  return carve(0, descriptor, tokens, target, unused);
}

}  // namespace kiln::hyper_connection
