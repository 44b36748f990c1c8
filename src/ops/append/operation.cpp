#include <array>

#include "ops/append/arguments.h"
#include "ops/append/launcher.h"
#include "ops/families.h"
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

Config to_config(const Tiles& tiles) {
  Config config;
  write_tiles<Tiles>(tiles, kTileFields, "", config);
  return config;
}

bool converts_to_fp8(const Target& target) {
  return !target.arch.starts_with("sm_8") || target.arch == "sm_89";
}

class Append final : public Operation {
 public:
  explicit Append(const Json& json)
      : descriptor_(parse_descriptor(json)), canonical_(canonical_json(descriptor_)) {}

  [[nodiscard]] const Json& descriptor() const override { return canonical_; }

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
             .element = descriptor_.dtype,
             .threads = kRowKernelThreads,
             .constants = {{"kKeyRows", descriptor_.kv_heads},
                           {"kKeyWidth", descriptor_.head_dim},
                           {"kKeyLanes", lanes.key},
                           {"kKeyFormat", static_cast<int>(descriptor_.key_format())},
                           {"kValueRows", descriptor_.value_rows()},
                           {"kValueWidth", descriptor_.value_width()},
                           {"kValueLanes", lanes.value},
                           {"kValueFormat", static_cast<int>(descriptor_.kv_format)},
                           {"kQueryLanes", lanes.query},
                           {"kPageSize", std::max(descriptor_.page_size, 1)},
                           {"kComputeScales", descriptor_.scales != Scales::kTensor},
                           {"kExponentScales", descriptor_.exponent_scales()},
                           {"kSoftwareFp8", tiles.software_fp8 != 0},
                           {"kRopeDim", descriptor_.rope_dim},
                           {"kRopeInterleaved", descriptor_.rope_interleaved}}}};
  }

  [[nodiscard]] std::unique_ptr<Launcher> launcher(const Config& config,
                                                   std::span<const Kernel> loaded,
                                                   const Target& target) const override {
    return make_launcher(descriptor_, row_lanes(legal_tiles(config, target)), loaded.front());
  }

  [[nodiscard]] Limits validate(const void* args, int device) const override {
    return validate_arguments(descriptor_, *static_cast<const kiln_append_args*>(args), device);
  }

  [[nodiscard]] std::size_t bucket_for(const Limits& batch) const override {
    return row_bucket_for(batch);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Limits& /*limits*/,
                                            const Target& /*target*/) const override {
    return 0;
  }

 private:
  [[nodiscard]] bool quantizes() const { return descriptor_.kv_format != Format::kElement; }

  [[nodiscard]] Tiles legal_tiles(const Config& config, const Target& target) const {
    const auto tiles = read_tiles<Tiles>(config, kTileFields, "");
    refuse_unknown_fields(config, to_config(tiles));
    if (quantizes() && tiles.software_fp8 == 0 && !converts_to_fp8(target)) {
      fail(KILN_INVALID_ARGUMENT, "the config is illegal: {} needs software_fp8", target.arch);
    }
    return tiles;
  }

  [[nodiscard]] RowLanes row_lanes(const Tiles& tiles) const {
    return {.key = lanes_for_row(descriptor_.head_dim, tiles.lane_chunks),
            .value = lanes_for_row(descriptor_.value_width(), tiles.lane_chunks),
            .query = lanes_for_row(descriptor_.rope_dim, tiles.lane_chunks)};
  }

  Descriptor descriptor_;
  Json canonical_;
};

}  // namespace

std::unique_ptr<Operation> make_operation(const Json& descriptor) {
  return std::make_unique<Append>(descriptor);
}

}  // namespace kiln::append
