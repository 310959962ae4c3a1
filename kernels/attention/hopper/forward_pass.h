#pragma once

#include "kernels/attention/hopper/forward_kernel.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {

// The scores that a tiling computes for an average sequence, padding included.
template <class Tiling>
double padded_scores(const Params& p) {
  const int sequences = p.cu_seqlens_q ? greater(p.batch, 1) : 1;
  return double(round_up(p.q_tokens / sequences, 64 * Tiling::kWarpgroups)) *
         round_up(p.kv_tokens / sequences, Tiling::kKeys);
}

template <class T, class Long, class Short, bool kGeneral>
void launch_best_fit(const Params& p, Context& context) {
  // About what larger tiles gain when they waste nothing.
  constexpr double kLongGain = 1.08;
  if (padded_scores<Long>(p) > kLongGain * padded_scores<Short>(p))
    return launch_forward<T, Short, kGeneral>(p, context);
  launch_forward<T, Long, kGeneral>(p, context);
}

template <class T, bool kGeneral>
void run_forward(const Params& p, Context& context) {
  with_bucket<!kGeneral>(p, [&](auto size) {
    using Tilings = Bucket<size.value, kGeneral>;
    using Short = typename Tilings::Short;
    if (is_banded(p)) return launch_best_fit<T, typename Tilings::Banded, Short, kGeneral>(p, context);
    launch_best_fit<T, typename Tilings::Full, Short, kGeneral>(p, context);
  });
}

}  // namespace twinattn::attention::hopper
