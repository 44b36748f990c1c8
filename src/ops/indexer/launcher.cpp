#include "ops/indexer/launcher.h"

#include <kiln/sparse.h>

#include "indexer/params.h"
#include "ops/paged_batch.h"
#include "ops/resources.h"

namespace kiln::indexer {
namespace {

struct Workspace {
  Plan* plan;
  Tile* tiles;
  std::size_t bytes;
};

Workspace carve(CUdeviceptr base, std::int64_t tokens) {
  WorkspaceCarver carver(base);
  return {carver.take<Plan>(1), carver.take<Tile>(tokens), carver.bytes()};
}

Array array_of(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  const int bytes = tensor->dtype.bits / 8;
  return {address_of<char>(*tensor), stride_of(*tensor, 0) * bytes, stride_of(*tensor, 1) * bytes};
}

class IndexerLauncher final : public Launcher {
 public:
  IndexerLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> loaded,
                  const Target& target)
      : descriptor_(descriptor),
        plan_(loaded[0]),
        score_(loaded[1]),
        blocks_(target.sm_count * tiles.blocks_per_sm),
        planned_tokens_(tiles.planned_tokens) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_indexer_args*>(untyped);
    const std::int64_t tokens = args.q->shape[0];
    if (tokens == 0) return;
    const std::int64_t columns = args.scores->shape[2];
    const std::int64_t max_keys = std::min(keys_in_table(*args.block_table, descriptor_.page_size),
                                           columns * descriptor_.column_keys());
    const Workspace workspace = carve(base, tokens);
    const bool plans_apart = tokens > planned_tokens_;
    const Params params{.q = array_of(args.q),
                        .k = array_of(args.k),
                        .k_scale = array_of(args.k_scale),
                        .weights = array_of(args.weights),
                        .scores = array_of(args.scores),
                        .lens = address_of<int>(*args.lens),
                        .batch = paged_batch(*args.q_starts, *args.block_table),
                        .kv_lens = address_of<int>(*args.kv_lens),
                        .tokens = static_cast<int>(tokens),
                        .pages = static_cast<int>(args.k->shape[0]),
                        .max_keys = static_cast<int>(max_keys),
                        .columns = static_cast<int>(columns),
                        .plan = plans_apart ? workspace.plan : nullptr,
                        .tiles = workspace.tiles};
    if (plans_apart) plan_.launch(1, &params, stream);
    score_.launch(blocks_, &params, stream);
  }

 private:
  Descriptor descriptor_;
  Kernel plan_;
  Kernel score_;
  unsigned blocks_;
  int planned_tokens_;
};

}  // namespace

std::size_t workspace_bytes(std::int64_t tokens) { return carve(0, tokens).bytes; }

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target) {
  return std::make_unique<IndexerLauncher>(descriptor, tiles, loaded, target);
}

}  // namespace kiln::indexer
