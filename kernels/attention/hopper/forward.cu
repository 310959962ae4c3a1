// Carries out the forward plans.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/core/schedules.h"

namespace twinattn::attention::hopper {
namespace {

void run(const Params& p, const ForwardPlan& plan, Context& context) {
  if (plan.short_keys) {
    record_schedule(ScheduleKind::short_keys, context);
    run_short_forward(p, *plan.short_keys, context);
  }
  if (plan.decode) {
    record_schedule(ScheduleKind::decode, context);
    run_decode(p, *plan.decode, context);
  }
  if (plan.warp_decode) {
    record_schedule(ScheduleKind::decode, context);
    record_schedule(ScheduleKind::warp_decode, context);
    run_warp_decode(p, *plan.warp_decode, context);
  }
  if (!plan.tiles) return;
  record_schedule(ScheduleKind::tiles, context);
  if (p.page_table) record_schedule(ScheduleKind::paged, context);
  if (plan.tiles->gathers) record_schedule(ScheduleKind::gathered, context);
  if (plan.tiles->tiles.rows.heads() > 1) record_schedule(ScheduleKind::grouped_rows, context);
  if (plan.tiles->tiles.rows.is_exact()) record_schedule(ScheduleKind::exact_rows, context);
  Params staged = p;
  gpu_steps::Staging staging(context);
  // A call on a cache comes with the caller's own q, and a slab's heads cannot be broadcast.
  const gpu_steps::Extent queries = gpu_steps::query_extent(p, p.head_size);
  plan.tiles->tiles.rows.slab_heads > 1 && p.q.head_stride <= 0 ? staging.copy_in(staged.q, queries)
                                                                : staging.input(staged.q, queries);
  const ForwardKind kind = plan.tiles->kind;
  if (kind == ForwardKind::general) gpu_steps::clear_unkept_keys(staged, context);
  if (plan.tiles->aligns_keys) staging.pad_keys(staged, kSectorFeatures);
  with_half_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    (kind == ForwardKind::plain       ? run_forward<T, ForwardKind::plain>
     : kind == ForwardKind::irregular ? run_forward<T, ForwardKind::irregular>
                                      : run_forward<T, ForwardKind::general>)(staged, *plan.tiles, context);
  });
}

}  // namespace

void forward(const Params& p, Context& context) {
  run(p, plan_forward(p, gpu::multiprocessors(context)), context);
}

void cached(const Params& caller, Context& context) {
  const ForwardPlan plan = plan_cached(caller, gpu::multiprocessors(context));
  if (plan.decode) return run(caller, plan, context);
  // The main loop writes whole vectors, and passes over invalid sequences, which the decoding kernel marks.
  Params p = caller;
  gpu_steps::Staging staging(context);
  staging.output(p.out, gpu_steps::query_extent(p, p.value_size));
  if (p.cu_seqlens_q && p.out.data != caller.out.data) gpu_steps::fill_unserved_rows(p, context);
  run(p, plan, context);
  if (!p.cu_seqlens_q) gpu_steps::fill_unserved_rows(p, context);
  staging.write_back();
}

}  // namespace twinattn::attention::hopper
