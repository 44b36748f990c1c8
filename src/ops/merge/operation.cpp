#include <array>

#include "descriptor/tensor.h"
#include "merge/params.h"
#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/merge/arguments.h"
#include "ops/row_kernel.h"
#include "ops/tile_fields.h"

namespace kiln::merge {
namespace {

// Neither changes the order of any sum, so every config gives the same bits.
struct Tiles {
  int lane_chunks = 0;      // 16-byte chunks of a row that one lane takes
  int parts_in_flight = 0;  // parts that are loaded together
};

constexpr std::array<TileField<Tiles>, 2> kTileFields = {{
    {"lane_chunks", &Tiles::lane_chunks, 1, 4},
    {"parts_in_flight", &Tiles::parts_in_flight, 1, 4},
}};

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

Tiles legal_tiles(const Config& config) {
  const auto tiles = tiles_of<Tiles>(config, kTileFields);
  if (kMaxParts % tiles.parts_in_flight != 0) {
    fail(KILN_INVALID_ARGUMENT, "the config is illegal: parts_in_flight must divide {}", kMaxParts);
  }
  return tiles;
}

template <typename T>
HeadArray<T> head_array(const DLTensor* tensor) {
  if (tensor == nullptr) return {};
  return {address_of<T>(*tensor), stride_of(*tensor, 0), stride_of(*tensor, 1)};
}

Result result_in(const DLTensor* out, const DLTensor* lse) {
  return {head_array<unsigned short>(out), head_array<float>(lse)};
}

class MergeLauncher final : public Launcher {
 public:
  MergeLauncher(const Kernel& kernel, int lanes) : kernel_(kernel), lanes_(lanes) {}

  void launch(const void* untyped, CUdeviceptr /*workspace*/, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_merge_args*>(untyped);
    const std::int64_t tokens = args.out->shape[0];
    if (tokens == 0) return;
    Params params{.merged = result_in(args.out, args.lse),
                  .tokens = static_cast<unsigned>(tokens),
                  .part_count = args.parts};
    for (int part = 0; part < args.parts; ++part) {
      params.parts[part] = result_in(args.part_outs[part], args.part_lses[part]);
    }
    kernel_.launch(blocks_for_rows(tokens * args.out->shape[1], lanes_), &params, stream);
  }

 private:
  Kernel kernel_;
  int lanes_;
};

class Merge final : public FamilyOperation<Descriptor, kiln_merge_args> {
 public:
  explicit Merge(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return row_buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& /*target*/) const override {
    if (bucket == kFewTokens) return {to_config({1, 4}), to_config({1, 2})};
    return {to_config({2, 2}), to_config({1, 2}), to_config({4, 2})};
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& /*target*/) const override {
    const Tiles tiles = legal_tiles(config);
    return {{.entry = "merge_parts",
             .template_path = "merge/merge.cu",
             .element = parsed().dtype,
             .threads = kRowKernelThreads,
             .constants = {{"kHeads", parsed().q_heads},
                           {"kValueDim", parsed().value_dim},
                           {"kLanes", lanes(tiles)},
                           {"kPartsInFlight", tiles.parts_in_flight}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& /*target*/) const override {
    return std::make_unique<MergeLauncher>(loaded.front(), lanes(legal_tiles(config)));
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return row_bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] int lanes(const Tiles& tiles) const {
    return lanes_for_row(parsed().value_dim, tiles.lane_chunks);
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Merge>(descriptor);
}

}  // namespace kiln::merge
