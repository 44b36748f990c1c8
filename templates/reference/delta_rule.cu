#include "reference/delta_rule.cuh"

using namespace kiln::reference;

extern "C" __global__ void __launch_bounds__(kThreads)
    reference_delta_rule(const __grid_constant__ DeltaParams params) {
  const auto thread = thread_index();
  if (thread >= params.threads) return;
  if constexpr (kPass == kDrawStates) draw_states<kIsBf16>(params, thread);
  if constexpr (kPass == kActivate) activate_step<kIsBf16>(params, thread);
  if constexpr (kPass == kRecur) recur<kHeadDim>(params, thread);
  if constexpr (kPass == kNormalise) normalise<kIsBf16>(params, thread);
  if constexpr (kPass == kCompareStates) compare_states<kIsBf16>(params, thread);
}
