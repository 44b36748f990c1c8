#include <array>

#include "ops/append/arguments.h"
#include "ops/append/launcher.h"
#include "ops/families.h"
#include "ops/family_operation.h"
#include "ops/row_kernel.h"
#include "ops/tile_fields.h"

namespace kiln::append {
namespace {

struct Tiles {
  int lane_chunks = 0;   // 16-byte chunks of a row that one lane takes
  int software_fp8 = 0;  // round without the conversion instruction
};

constexpr std::array<TileField<Tiles>, 2> kTileFields = {{
    {"lane_chunks", &Tiles::lane_chunks, 1, 4},
    {"software_fp8", &Tiles::software_fp8, 0, 1},
}};

Config to_config(const Tiles& tiles) { return config_of<Tiles>(tiles, kTileFields); }

bool converts_to_fp8(const Target& target) {
  return !target.arch.starts_with("sm_8") || target.arch == "sm_89";
}

class Append final : public FamilyOperation<Descriptor, kiln_append_args> {
 public:
  explicit Append(const Json& json) : FamilyOperation(parse_descriptor(json)) {}

  [[nodiscard]] int template_version() const override { return 1; }

  [[nodiscard]] std::vector<Bucket> buckets() const override { return row_buckets(); }

  [[nodiscard]] std::vector<Config> candidates(std::size_t bucket,
                                               const Target& target) const override {
    const int software = quantizes() && !converts_to_fp8(target) ? 1 : 0;
    const int lane_chunks = bucket == kFewTokens ? 1 : 2;
    std::vector<Config> configs = {to_config({lane_chunks, software}),
                                   to_config({2 * lane_chunks, software})};
    // Older GPUs' only path stays a candidate, so that newer ones check it.
    if (quantizes() && software == 0) configs.push_back(to_config({lane_chunks, 1}));
    return configs;
  }

  [[nodiscard]] std::vector<KernelSpec> kernels(const Config& config,
                                                const Target& target) const override {
    const Tiles tiles = legal_tiles(config, target);
    const RowLanes lanes = row_lanes(tiles);
    return {{.entry = "append_to_cache",
             .template_path = "append/append.cu",
             .element = parsed().dtype,
             .threads = kRowKernelThreads,
             .constants = {{"kKeyRows", parsed().kv_heads},
                           {"kKeyWidth", parsed().head_dim},
                           {"kKeyLanes", lanes.key},
                           {"kKeyFormat", static_cast<int>(parsed().key_format())},
                           {"kValueRows", parsed().value_rows()},
                           {"kValueWidth", parsed().value_width()},
                           {"kValueLanes", lanes.value},
                           {"kValueFormat", static_cast<int>(parsed().kv_format)},
                           {"kQueryLanes", lanes.query},
                           {"kPageSize", std::max(parsed().page_size, 1)},
                           {"kComputeScales", parsed().scales != Scales::kTensor},
                           {"kExponentScales", parsed().exponent_scales()},
                           {"kSoftwareFp8", tiles.software_fp8 != 0},
                           {"kRopeDim", parsed().rope_dim},
                           {"kRopeInterleaved", parsed().rope_interleaved}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(parsed(), row_lanes(legal_tiles(config, target)), loaded.front());
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return row_bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] bool quantizes() const { return parsed().kv_format != Format::kElement; }

  [[nodiscard]] Tiles legal_tiles(const Config& config, const Target& target) const {
    const auto tiles = tiles_of<Tiles>(config, kTileFields);
    if (quantizes() && tiles.software_fp8 == 0 && !converts_to_fp8(target)) {
      fail(KILN_INVALID_ARGUMENT, "the config is illegal: {} needs software_fp8", target.arch);
    }
    return tiles;
  }

  [[nodiscard]] RowLanes row_lanes(const Tiles& tiles) const {
    return {.key = lanes_for_row(parsed().head_dim, tiles.lane_chunks),
            .value = lanes_for_row(parsed().value_width(), tiles.lane_chunks),
            .query = lanes_for_row(parsed().rope_dim, tiles.lane_chunks)};
  }
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Append>(descriptor);
}

}  // namespace kiln::append
