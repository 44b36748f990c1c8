// Converts between a family's struct of tile parameters and its Config.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ops/operation.h"
#include "support/error.h"

namespace kiln {

template <typename Tiles>
struct TileField {
  std::string_view name;
  int Tiles::* member;
  int least;
  int most;
};

template <typename Tiles>
void write_tiles(const Tiles& tiles, std::span<const TileField<Tiles>> fields,
                 const std::string& prefix, Config& config) {
  for (const auto& field : fields) config[prefix + std::string(field.name)] = tiles.*field.member;
}

template <typename Tiles>
Tiles read_tiles(const Config& config, std::span<const TileField<Tiles>> fields,
                 const std::string& prefix) {
  Tiles tiles;
  for (const auto& field : fields) {
    const std::string name = prefix + std::string(field.name);
    const auto found = config.find(name);
    if (found == config.end() || !found->is_number_integer() || *found < field.least ||
        *found > field.most) {
      fail(KILN_INVALID_ARGUMENT, "config field \"{}\" must be an integer from {} to {}", name,
           field.least, field.most);
    }
    tiles.*field.member = found->template get<int>();
  }
  return tiles;
}

// `understood` is `given`, read and written back.
inline void refuse_unknown_fields(const Config& given, const Config& understood) {
  for (const auto& [name, value] : given.items()) {
    if (!understood.contains(name)) {
      fail(KILN_INVALID_ARGUMENT, "config field {} is unknown; a whole config is {}",
           Json(name).dump(), understood.dump());
    }
  }
}

// These two serve a config that holds one struct's fields and no others.
template <typename Tiles>
Config config_of(const Tiles& tiles, std::span<const TileField<Tiles>> fields) {
  Config config;
  write_tiles(tiles, fields, "", config);
  return config;
}

template <typename Tiles>
Tiles tiles_of(const Config& config, std::span<const TileField<Tiles>> fields) {
  const auto tiles = read_tiles(config, fields, "");
  refuse_unknown_fields(config, config_of(tiles, fields));
  return tiles;
}

// `flaw` is null for legal tiles.
inline void refuse_flaw(const char* flaw) {
  if (flaw != nullptr) fail(KILN_INVALID_ARGUMENT, "the config is illegal: {}", flaw);
}

// Cheapest first; equal costs keep their order.
template <typename Tiles, typename Cost>
void rank_by_cost(std::vector<Tiles>& options, Cost cost, std::size_t keep) {
  std::vector<std::pair<double, std::size_t>> ranks;
  ranks.reserve(options.size());
  for (const Tiles& option : options) ranks.emplace_back(cost(option), ranks.size());
  std::ranges::sort(ranks);
  std::vector<Tiles> best;
  for (std::size_t i = 0; i < std::min(ranks.size(), keep); ++i) {
    best.push_back(std::move(options[ranks[i].second]));
  }
  options = std::move(best);
}

}  // namespace kiln
