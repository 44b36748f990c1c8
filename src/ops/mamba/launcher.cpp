#include "ops/mamba/launcher.h"

#include "ops/mamba/arguments.h"
#include "ops/mamba/kernels.h"
#include "ops/mamba/schedule.h"
#include "ops/resources.h"

namespace kiln::mamba {
namespace {

Spans carve(WorkspaceCarver& carver, const Descriptor& descriptor, std::int64_t summaries) {
  return {.initial = carver.take<float>(summaries * descriptor.slot_values()),
          .reached = carver.take<float>(summaries * descriptor.slot_values()),
          .elapsed = carver.take<float>(summaries * descriptor.heads)};
}

class MambaLauncher final : public Launcher {
 public:
  MambaLauncher(const Descriptor& descriptor, const Tiles& tiles, std::span<const Kernel> kernels,
                int sm_count)
      : descriptor_(descriptor),
        tiles_(tiles),
        kernels_(kernels.begin(), kernels.end()),
        sm_count_(sm_count) {}

  void launch(const void* untyped, CUdeviceptr workspace, const Stream& stream) const override {
    const auto& args = *static_cast<const kiln_mamba_args*>(untyped);
    Params params = params_of(args);
    const StateBatch& batch = params.batch;
    if (batch.tokens == 0 || batch.requests == 0) return;

    const int max_q_len = batch.q_starts != nullptr ? args.max_q_len : 1;
    const Schedule schedule =
        schedule_for(descriptor_, tiles_, {batch.tokens, batch.requests}, max_q_len, sm_count_);
    WorkspaceCarver carver(workspace);
    params.longest_stepped = schedule.longest_stepped;
    params.spans = carve(carver, descriptor_, schedule.summaries());
    params.spans.tokens = schedule.span_tokens;
    params.spans.cut_requests = schedule.cuts_requests;

    const auto run = [&](KernelIndex kernel, int blocks) {
      if (blocks > 0) kernels_[kernel].launch(blocks, &params, stream);
    };
    if (schedule.longest_stepped > 0) {
      run(kStepKernel, batch.requests * step_blocks_per_request(descriptor_, tiles_.step));
    }
    run(kSummaryKernel, schedule.summaries() * scan_blocks_per_span(descriptor_, tiles_));
    run(kScanKernel, schedule.spans * scan_blocks_per_span(descriptor_, tiles_));
    run(kNormKernel, batch.tokens * descriptor_.norm_groups);
  }

 private:
  const Descriptor& descriptor_;
  Tiles tiles_;
  std::vector<Kernel> kernels_;
  int sm_count_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const Descriptor& descriptor, const Tiles& tiles,
                                        std::span<const Kernel> kernels, const Target& target) {
  return std::make_unique<MambaLauncher>(descriptor, tiles, kernels, target.sm_count);
}

std::size_t workspace_bytes(const Descriptor& descriptor, const Limits& limits) {
  WorkspaceCarver carver(0);
  carve(carver, descriptor, most_summaries(descriptor, limits.max_tokens));
  return carver.bytes();
}

}  // namespace kiln::mamba
