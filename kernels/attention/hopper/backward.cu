// Carries out the backward plans.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/gradient_parts.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/wide.h"
#include "kernels/core/schedules.h"

namespace twinattn::attention::hopper {
namespace {

void run(const Params& p, const Gradients& g, Context& context) {
  const BackwardPlan plan = plan_backward(p, g, gpu::multiprocessors(context));
  const GradientParts parts(p, g, plan.passes ? plan.passes->query_pass.parts : 1,
                            plan.passes ? plan.passes->key_pass.parts : plan.short_keys->parts, context);
  if (plan.short_keys) {
    record_schedule(ScheduleKind::short_keys, context);
    run_short_backward(p, parts.written(), *plan.short_keys, context);
  }
  bool ended_by_rounding = false;
  if (plan.passes) {
    record_schedule(plan.passes->one_pass ? ScheduleKind::one_pass : ScheduleKind::many_passes, context);
    if (plan.passes->has_short_steps) record_schedule(ScheduleKind::short_steps, context);
    if (plan.passes->slice_groups) record_schedule(ScheduleKind::stored_ds, context);
    with_half_type(p.dtype, [&](auto zero) {
      using T = decltype(zero);
      if (p.is_wide()) return run_wide_backward<T>(p, parts.written(), *plan.passes, context);
      const QueryTiles query_tiles =
          (p.is_general() ? run_backward<T, true> : run_backward<T, false>)(p, parts.written(), *plan.passes,
                                                                            context);
      if (g.dbias) write_bias_gradient(p, g, query_tiles, context);
      ended_by_rounding = query_tiles.dq && query_tiles.tiles > 0 && !g.dbias;
    });
  }
  parts.add_up(ended_by_rounding, context);
}

// Where no rule tells a group's rows apart, its heads are more tokens of one head, and few queries fill a
// tile.
void run_folded(Params p, Gradients g, Context& context) {
  record_schedule(ScheduleKind::grouped_rows, context);
  gpu_steps::Staging staging(context);
  auto extent = [&](int features, int element_bytes) {
    return gpu_steps::Extent{p.batch, p.q_tokens, p.heads, features, element_bytes};
  };
  staging.folded_input(p.q, extent(p.head_size, 2), p.group);
  staging.folded_input(p.out, extent(p.value_size, 2), p.group);
  staging.folded_input(g.dout, extent(p.value_size, 2), p.group);
  staging.folded_input(p.stats, extent(2, 4), p.group);
  if (g.dlse) staging.folded_input(g.dlse, extent(1, 4), p.group);
  staging.folded_output(g.dq, extent(p.head_size, 2), p.group);
  p.q_tokens *= p.group;
  p.heads = p.kv_heads;
  p.group = 1;
  run(p, g, context);
  staging.write_back();
}

}  // namespace

void backward(const Params& staged, const Gradients& g, Context& context) {
  Params p = staged;
  gpu_steps::clear_unkept_keys(p, context);
  folds_groups(p, g, gpu::multiprocessors(context)) ? run_folded(p, g, context) : run(p, g, context);
}

}  // namespace twinattn::attention::hopper
