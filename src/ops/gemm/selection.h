// Chooses a token tile, and a backend for each of the projections that share one grouping.
//
// A config holds "token_tile" and, under each projection's prefix, "backend" and that backend's own
// fields. The backends are 0: portable, 1: wgmma, 2: packed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "ops/gemm/backend.h"

namespace kiln::gemm {

constexpr int kMinTokenTile = 8;

struct Projection {
  Shape shape;
  std::string_view prefix;
};

// Under any routing: each expert that is hit may add one tile that is not full.
inline std::int64_t most_token_tiles(int experts, std::int64_t rows, int token_tile) {
  return std::min(rows, rows / token_tile + experts);
}

// For any backend and config. Allocates nothing.
std::size_t scratch_bytes(const Shape& shape, std::int64_t x_rows);

// Cheapest first. The best config that is portable throughout is always there, unless
// batch_invariant binds the shapes to another backend. No expert of a typical batch can have more
// than `most_rows`. Throws KILN_UNSUPPORTED if there is none.
std::vector<Config> candidates(std::span<const Projection> projections, const Load& load,
                               double most_rows, const Target& target);

// Copies every field of `fields` into `config`, with `prefix` ahead of its name.
void add_fields(const Config& fields, std::string_view prefix, Config& config);

// Removes the fields that have `prefix`, and returns them without it.
Config take_fields(Config& config, std::string_view prefix);

// Removes the field. Throws KILN_INVALID_ARGUMENT if it is missing or out of range.
int take_integer(Config& config, std::string_view name, int least, int most);

void refuse_leftover_fields(const Config& config);

// A legal config.
class Selection {
 public:
  // Throws KILN_INVALID_ARGUMENT if the config is not legal.
  Selection(std::span<const Projection> projections, Config config, const Target& target);

  // Whether the last projection does.
  [[nodiscard]] bool writes_stripes() const {
    return parts_.back().config.value("stripe_mb", 0) > 0;
  }
  [[nodiscard]] int token_tile() const { return token_tile_; }

  // Of each projection in turn.
  void append_kernels(std::vector<KernelSpec>& specs) const;

  // One for each projection. `loaded` follows the order of append_kernels().
  [[nodiscard]] std::vector<std::unique_ptr<GemmLauncher>> launchers(std::span<const Kernel> loaded,
                                                                     const Target& target) const;

 private:
  struct Part {
    const Backend* backend;
    Shape shape;
    Config config;
    std::vector<KernelSpec> kernels;
  };

  int token_tile_;
  std::vector<Part> parts_;
};

}  // namespace kiln::gemm
