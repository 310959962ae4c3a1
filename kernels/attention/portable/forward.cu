#include "kernels/attention/backends.h"
#include "kernels/attention/portable/forward_kernel.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/passes.h"
#include "kernels/attention/portable/plan.h"
#include "kernels/attention/portable/variants.h"
#include "kernels/core/schedules.h"

namespace twinattn::attention::portable {
namespace {

// Each calls run(tiling), if the call has such a kernel.
template <class Run>
void with_large_tiling(const Params& p, Run run) {
  with_type_and_width(p, GeneralWidths{}, [&]([[maybe_unused]] auto type, [[maybe_unused]] auto width) {
    if constexpr (!TWINATTN_AMD && sizeof(type) == 4 && decltype(width)::value == 128) {
      p.is_general() ? run(Float32ForwardTiling<decltype(type), Features::general>{})
                     : run(Float32ForwardTiling<decltype(type), Features::plain>{});
    }
  });
  if (p.is_general()) return;
  with_type_and_width(p, PlainWidths{}, [&]([[maybe_unused]] auto type, [[maybe_unused]] auto width) {
    if constexpr (sizeof(type) == 2) run(plain_forward_tiling<decltype(type), decltype(width)::value>());
  });
}

template <class Run>
void with_small_tiling(const Params& p, Run run) {
  with_type_and_width(p, GeneralWidths{}, [&](auto type, auto width) {
    run(small_forward_tiling<decltype(type), decltype(width)::value, Features::general>());
  });
}

}  // namespace

void forward(const Params& staged, Context& context) {
  if (staged.batch == 0 || staged.q_tokens == 0) return;
  const Params p = with_harmless_keys(staged, context);
  // A call that a cache cannot repeat has no bits to match.
  const bool like_cached = !(p.bias || p.mask || p.block_mask || p.q_segments || p.dropout);
  if (p.is_wide() || (p.batch_invariant && like_cached)) return forward_in_kv_splits(p, false, context);

  TileShape large, small;
  with_large_tiling(
      p, [&](auto tiling) { large = {tiling.kQueries, tiling.kWidth, tiling.kBlocks, tiling.kKeys}; });
  with_small_tiling(
      p, [&](auto tiling) { small = {tiling.kQueries, tiling.kWidth, tiling.kBlocks, tiling.kKeys}; });
  const ForwardPlan plan = plan_forward(p, large, small, gpu::multiprocessors(context));

  record_schedule(ScheduleKind::tiles, context);
  if (plan.kernels.large) {
    with_large_tiling(p, [&](auto tiling) {
      launch_forward<decltype(tiling), HeadRows>(p, *plan.kernels.large, 1, 1, context);
    });
  }
  if (plan.kernels.small) {
    if (plan.group > 1) record_schedule(ScheduleKind::grouped_rows, context);
    with_small_tiling(p, [&](auto tiling) {
      launch_forward<decltype(tiling), GroupRows>(p, *plan.kernels.small, plan.group, plan.splits, context);
    });
  }
}

}  // namespace twinattn::attention::portable
