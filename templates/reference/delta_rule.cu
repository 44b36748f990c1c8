#include "reference/delta_rule.cuh"

using namespace kiln::reference;

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_delta_rule(const __grid_constant__ DeltaParams params) {
  const auto thread = thread_index();
  if (thread >= params.threads) return;
  if (params.pass == kSkew) skew_inputs<kIsBf16>(params, thread);
  if (params.pass == kActivate) activate_step<kIsBf16>(params, thread);
  if (params.pass == kAdvanceWindows) advance_window<kIsBf16>(params, thread);
  if (params.pass == kRecur) recur<kIsBf16, kHeadDim>(params, thread);
  if (params.pass == kKeepDrafts) keep_drafts(params, thread);
  if (params.pass == kNormalise) normalise<kIsBf16>(params, thread);
  if (params.pass == kCompareColumns) compare_column<kIsBf16>(params, thread);
}
