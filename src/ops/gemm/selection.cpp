#include "ops/gemm/selection.h"

#include <array>
#include <iterator>
#include <optional>
#include <string>
#include <utility>

#include "support/error.h"

namespace kiln::gemm {
namespace {

constexpr std::array kBackends = {portable_backend, wgmma_backend, packed_backend};
constexpr int kBackendCount = kBackends.size();
constexpr int kPortable = 0;

constexpr std::array kTokenTiles = {kMinTokenTile, 16, 32, 64, 96, 128, 144, 176, 192, 256};
constexpr std::size_t kTilesTried = 5;
constexpr std::size_t kOptionsPerTile = 2;
constexpr std::size_t kOptionsTimed = 8;

struct BackendOption {
  int backend;
  Option option;
};

// One option for each projection. They point into a list of TileOptions.
struct Candidate {
  int token_tile = 0;
  std::vector<const BackendOption*> parts;
  double cost_us = 0;

  bool operator==(const Candidate&) const = default;
};

struct TileOptions {
  int token_tile;
  std::vector<std::vector<BackendOption>> by_projection;  // cheapest first
};

bool serves(int backend, std::span<const Projection> projections, const Load& load, int token_tile,
            const Target& target) {
  return std::ranges::all_of(projections, [&](const Projection& projection) {
    return !kBackends.at(backend)().options(projection.shape, load, token_tile, target).empty();
  });
}

// The one backend that batch_invariant allows. It must not depend on the batch.
std::optional<int> invariant_backend(std::span<const Projection> projections,
                                     const Target& target) {
  if (!projections.front().shape.batch_invariant) return std::nullopt;
  constexpr Load kAnyLoad{.experts = 1, .rows = 1, .deviation = 0};
  for (int backend = kBackendCount - 1; backend != kPortable; --backend) {
    if (std::ranges::any_of(kTokenTiles, [&](int tile) {
          return serves(backend, projections, kAnyLoad, tile, target);
        })) {
      return backend;
    }
  }
  return kPortable;
}

// Adds the backend's options at one tile, and says whether it had some for every projection.
bool add_options(int backend, std::span<const Projection> projections, const Load& load,
                 const Target& target, TileOptions& tile) {
  bool serves_all = true;
  tile.by_projection.resize(projections.size());
  for (std::size_t i = 0; i < projections.size(); ++i) {
    std::vector<Option> options =
        kBackends.at(backend)().options(projections[i].shape, load, tile.token_tile, target);
    serves_all = serves_all && !options.empty();
    std::vector<BackendOption>& all = tile.by_projection[i];
    for (std::size_t rank = 0; rank < std::min(options.size(), kOptionsPerTile); ++rank) {
      all.push_back({backend, std::move(options[rank])});
    }
    std::ranges::stable_sort(all, {}, [](const BackendOption& one) { return one.option.cost_us; });
  }
  return serves_all;
}

// Each backend is asked about the first few tiles from `least_tile` on. One that serves none of
// them offers the largest below.
std::vector<TileOptions> tile_options(std::span<const Projection> projections, const Load& load,
                                      double least_tile, const Target& target) {
  std::vector<TileOptions> tiles;
  tiles.reserve(kTokenTiles.size());
  for (const int tile : kTokenTiles) tiles.push_back({tile, {}});
  const std::size_t first = std::ranges::lower_bound(kTokenTiles, least_tile) - kTokenTiles.begin();
  const std::size_t end = std::min(first + kTilesTried, tiles.size());

  const std::optional<int> only = invariant_backend(projections, target);
  for (int backend = 0; backend < kBackendCount; ++backend) {
    if (only.value_or(backend) != backend) continue;
    const auto add = [&](std::size_t tile) {
      return add_options(backend, projections, load, target, tiles[tile]);
    };
    bool served = false;
    for (std::size_t tile = first; tile < end; ++tile) served = add(tile) || served;
    for (std::size_t tile = first; tile > 0 && !served; --tile) served = add(tile - 1);
    for (std::size_t tile = end; tile < tiles.size() && !served; ++tile) served = add(tile);
  }
  return tiles;
}

// `pick` chooses among one projection's options, and may return null.
template <typename Pick>
void add_candidate(const TileOptions& tile, Pick pick, std::vector<Candidate>& all) {
  Candidate candidate{.token_tile = tile.token_tile, .parts = {}};
  for (const std::vector<BackendOption>& options : tile.by_projection) {
    const BackendOption* part = pick(options);
    if (part == nullptr) return;
    candidate.parts.push_back(part);
    candidate.cost_us += part->option.cost_us;
  }
  if (!candidate.parts.empty() && std::ranges::find(all, candidate) == all.end()) {
    all.push_back(std::move(candidate));
  }
}

const BackendOption* cheapest_portable(const std::vector<BackendOption>& options) {
  const auto found = std::ranges::find(options, kPortable, &BackendOption::backend);
  return found == options.end() ? nullptr : &*found;
}

std::string backend_field(const Projection& projection) {
  return std::string(projection.prefix) + "backend";
}

Config to_config(std::span<const Projection> projections, const Candidate& candidate) {
  Config config;
  config["token_tile"] = candidate.token_tile;
  for (std::size_t i = 0; i < projections.size(); ++i) {
    config[backend_field(projections[i])] = candidate.parts[i]->backend;
    add_fields(candidate.parts[i]->option.config(), projections[i].prefix, config);
  }
  return config;
}

}  // namespace

std::size_t scratch_bytes(const Shape& shape, std::int64_t x_rows) {
  std::size_t bytes = 0;
  for (const auto backend : kBackends) {
    bytes = std::max(bytes, backend().scratch_bytes(shape, x_rows));
  }
  return bytes;
}

std::vector<Config> candidates(std::span<const Projection> projections, const Load& load,
                               double most_rows, const Target& target) {
  // Real routing is skewed and batches vary within a bucket, so a tile needs room above the mean.
  const double least_tile =
      std::min({std::max(1.9 * load.rows, load.rows + 2.5 * load.deviation), 128.0, 2 * most_rows});
  const std::vector<TileOptions> tiles = tile_options(projections, load, least_tile, target);

  std::vector<Candidate> ranked;
  std::vector<Candidate> portable;
  for (const TileOptions& tile : tiles) {
    for (std::size_t rank = 0; rank < kOptionsPerTile; ++rank) {
      const auto at_rank = [rank](const std::vector<BackendOption>& options) {
        return options.empty() ? nullptr : &options[std::min(rank, options.size() - 1)];
      };
      add_candidate(tile, at_rank, ranked);
    }
    add_candidate(tile, cheapest_portable, portable);
  }
  if (ranked.empty()) {
    fail(KILN_UNSUPPORTED, "Kiln has no kernel for these experts on {}", target.arch);
  }
  std::ranges::stable_sort(ranked, {}, &Candidate::cost_us);
  ranked.resize(std::min(ranked.size(), kOptionsTimed));
  if (const auto best = std::ranges::min_element(portable, {}, &Candidate::cost_us);
      best != portable.end() && std::ranges::find(ranked, *best) == ranked.end()) {
    ranked.push_back(*best);
  }

  std::vector<Config> configs;
  configs.reserve(ranked.size());
  for (const Candidate& candidate : ranked) configs.push_back(to_config(projections, candidate));
  return configs;
}

void add_fields(const Config& fields, std::string_view prefix, Config& config) {
  for (auto field = fields.begin(); field != fields.end(); ++field) {
    config[std::string(prefix) + field.key()] = *field;
  }
}

Config take_fields(Config& config, std::string_view prefix) {
  Config fields = Config::object();
  for (auto field = config.begin(); field != config.end();) {
    if (field.key().starts_with(prefix)) {
      fields[field.key().substr(prefix.size())] = *field;
      field = config.erase(field);
    } else {
      ++field;
    }
  }
  return fields;
}

int take_integer(Config& config, std::string_view name, int least, int most) {
  const auto found = config.find(name);
  if (found == config.end() || !found->is_number_integer() || *found < least || *found > most) {
    fail(KILN_INVALID_ARGUMENT, "config field \"{}\" must be an integer from {} to {}", name, least,
         most);
  }
  const int value = found->get<int>();
  config.erase(found);
  return value;
}

void refuse_leftover_fields(const Config& config) {
  if (!config.empty()) {
    fail(KILN_INVALID_ARGUMENT, "config field {} is unknown", Json(config.begin().key()).dump());
  }
}

Selection::Selection(std::span<const Projection> projections, Config config, const Target& target)
    : token_tile_(take_integer(config, "token_tile", kMinTokenTile, kTokenTiles.back())) {
  const std::optional<int> only = invariant_backend(projections, target);
  for (const Projection& projection : projections) {
    const int number = take_integer(config, backend_field(projection), only.value_or(0),
                                    only.value_or(kBackendCount - 1));
    const Backend& backend = kBackends.at(number)();
    Config fields = take_fields(config, projection.prefix);
    std::vector<KernelSpec> kernels =
        backend.kernels(projection.shape, token_tile_, fields, target);
    parts_.push_back({&backend, projection.shape, std::move(fields), std::move(kernels)});
  }
  refuse_leftover_fields(config);
}

void Selection::append_kernels(std::vector<KernelSpec>& specs) const {
  for (const Part& part : parts_) std::ranges::copy(part.kernels, std::back_inserter(specs));
}

std::vector<std::unique_ptr<GemmLauncher>> Selection::launchers(std::span<const Kernel> loaded,
                                                                const Target& target) const {
  std::vector<std::unique_ptr<GemmLauncher>> all;
  for (const Part& part : parts_) {
    all.push_back(part.backend->launcher(part.shape, token_tile_, part.config,
                                         loaded.first(part.kernels.size()), target));
    loaded = loaded.subspan(part.kernels.size());
  }
  return all;
}

}  // namespace kiln::gemm
