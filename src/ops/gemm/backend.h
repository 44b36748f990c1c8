// A way to run one projection over rows grouped by expert.
#pragma once

#include <kiln/moe.h>

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gemm/params.h"
#include "ops/gemm/shape.h"
#include "ops/operation.h"

namespace kiln::gemm {

// The experts that a typical batch hits, their mean count of rows, and how that varies.
struct Load {
  double experts;
  double rows;
  double deviation;
};

struct Option {
  // Flat integers, without a prefix. Made on demand, since most options lose and JSON is slow.
  std::function<Config()> config;
  double cost_us;  // on an H100; comparable between backends and token tiles
};

struct Call {
  const kiln_expert_weights* weights;
  Grouping grouping;
  const unsigned short* x;
  std::int64_t x_stride;  // in elements, below 2^31
  std::int64_t x_rows;
  unsigned short* out;
  std::int64_t out_stride;
  std::int64_t most_token_tiles;  // Grouping::tiles has room for this many, and it is at least 1
  CUdeviceptr scratch;
  // The kernel ahead writes either x or the grouping. The other is older, as the weights are, and
  // may be read before the wait.
  bool grouping_is_old;
  int* stripe_reports = nullptr;  // with Shape::feeds_combine: kMostStripes zeros
};

class GemmLauncher {
 public:
  virtual ~GemmLauncher() = default;
  // Allocates nothing. Its last kernel waits for the one ahead before it lets the next start.
  virtual void launch(const Call& call, const Stream& stream) const = 0;
  // How that launch lays out its output. Without columns, it is in whole rows.
  [[nodiscard]] virtual Stripes stripes(const Call& /*call*/) const { return {}; }
};

// `token_tile` is the most rows of an expert in one tile, which the grouping must know too. Under
// batch_invariant, every option of one backend gives a row the same bits at every token tile.
class Backend {
 public:
  virtual ~Backend() = default;

  // Cheapest first. Empty if the backend cannot serve this shape, tile or target.
  [[nodiscard]] virtual std::vector<Option> options(const Shape& shape, const Load& load,
                                                    int token_tile, const Target& target) const = 0;

  // Throws KILN_INVALID_ARGUMENT if the config is not legal.
  [[nodiscard]] virtual std::vector<KernelSpec> kernels(const Shape& shape, int token_tile,
                                                        const Config& config,
                                                        const Target& target) const = 0;

  [[nodiscard]] virtual std::unique_ptr<GemmLauncher> launcher(const Shape& shape, int token_tile,
                                                               const Config& config,
                                                               std::span<const Kernel> loaded,
                                                               const Target& target) const = 0;

  // For any config. Allocates nothing.
  [[nodiscard]] virtual std::size_t scratch_bytes(const Shape& shape,
                                                  std::int64_t x_rows) const = 0;
};

// Hopper, for 16-bit weights, and for FP8 weights with the input quantised to FP8.
const Backend& wgmma_backend();
// Hopper, for packed 4-bit weights, which it widens in registers.
const Backend& packed_backend();
// sm_80 and later, for every format. The input stays 16-bit.
const Backend& portable_backend();

}  // namespace kiln::gemm
