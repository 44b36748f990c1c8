#include "ops/sparse_prefill/launcher.h"

#include "ops/attention/kernel_arguments.h"
#include "ops/row_kernel.h"
#include "ops/sparse_prefill/arguments.h"
#include "sparse_prefill/params.h"

namespace kiln::sparse_prefill {
namespace {

// Sets the pointers into the workspace, and returns its size.
std::size_t carve(CUdeviceptr base, const Descriptor& descriptor, std::int64_t tokens,
                  Params& params) {
  const attention::Descriptor& attention = descriptor.attention;
  const std::int64_t choices = tokens * descriptor.top_k * attention.kv_heads;
  const std::int64_t rows = choices * attention.group();
  WorkspaceCarver carver(base);
  params.tickets_claimed = carver.take<unsigned>(1);
  params.counts = carver.take<HeadCounts>(attention.kv_heads);
  params.bins = carver.take<Bin>(choices * kBinsPerChoice);
  params.seats = carver.take<Seat>(choices);
  params.sorted_choices = carver.take<int>(choices);
  params.items = carver.take<Item>(choices);
  params.softmaxes = carver.take<PartialSoftmax>(rows);
  params.partials = carver.take<unsigned short>(rows * attention.head_dim);
  return carver.bytes();
}

// All but what only two phases need.
Params params_of(const attention::Descriptor& attention, const void* untyped) {
  const kiln_attention_args args = attention_arguments(untyped);
  const attention::Inputs inputs = attention::inputs_of(attention, args);
  return {.batch = attention::batch_of(attention, args),
          .q = inputs.q,
          .k = inputs.k,
          .v = inputs.v,
          .out = attention::head_tensor(args.out),
          .lse = attention::head_tensor(args.lse),
          .selected_blocks = attention::head_tensor(args.selected_blocks),
          .selected_count = static_cast<int>(args.selected_blocks->shape[2]),
          .scale_log2 = attention::scoring_of(attention, args).scale_log2};
}

class SparsePrefillLauncher final : public Launcher {
 public:
  SparsePrefillLauncher(Descriptor descriptor, std::span<const Kernel> loaded, unsigned blocks)
      : descriptor_(std::move(descriptor)),
        kernels_(loaded.begin(), loaded.end()),
        blocks_(blocks) {}

  void launch(const void* untyped, CUdeviceptr base, const Stream& stream) const override {
    const attention::Descriptor& attention = descriptor_.attention;
    Params params = params_of(attention, untyped);
    if (params.batch.requests == 0 || params.batch.tokens == 0) return;
    if (descriptor_.two_phases()) {
      launch_two_phases(params, base, stream);
    } else {
      const int token_blocks = attention.kv_heads * ceil_div(attention.group(), kSweepRows);
      kernels_.front().launch(params.batch.tokens * token_blocks, &params, stream);
    }
  }

 private:
  void launch_two_phases(Params& params, CUdeviceptr base, const Stream& stream) const {
    const attention::Descriptor& attention = descriptor_.attention;
    const int tokens = params.batch.tokens;
    params.choices = tokens * descriptor_.top_k;
    carve(base, descriptor_, tokens, params);

    const Kernel& invert = kernels_[kInvert];
    for (const Pass pass : {Pass::kClear, Pass::kCount, Pass::kAllot, Pass::kSort}) {
      params.pass = pass;
      invert.launch(ceil_div<unsigned>(params.choices, invert.threads) * attention.kv_heads,
                    &params, stream);
    }
    kernels_[kAttend].launch(blocks_, &params, stream);
    kernels_[kMerge].launch(blocks_for_rows(std::int64_t{tokens} * attention.q_heads,
                                            lanes_for_row(attention.head_dim, 1)),
                            &params, stream);
  }

  Descriptor descriptor_;
  std::vector<Kernel> kernels_;
  unsigned blocks_;
};

}  // namespace

std::size_t workspace_bytes(const Descriptor& descriptor, std::int64_t tokens) {
  Params unused{};
  return descriptor.two_phases() ? carve(0, descriptor, tokens, unused) : 0;
}

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> loaded, const Target& target) {
  return std::make_unique<SparsePrefillLauncher>(descriptor, loaded,
                                                 target.sm_count * tiles.blocks_per_sm);
}

}  // namespace kiln::sparse_prefill
