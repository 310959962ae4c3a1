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

template <class T, bool kGeneral>
void run_forward(const Params& p, Context& context) {
  // About what larger tiles gain when they waste nothing.
  constexpr double kLongGain = 1.08;
  with_bucket<!kGeneral>(p, [&](auto size) {
    using Long = typename Bucket<size.value, kGeneral>::Long;
    using Short = typename Bucket<size.value, kGeneral>::Short;
    if (padded_scores<Long>(p) > kLongGain * padded_scores<Short>(p))
      return launch_forward<T, Short, kGeneral>(p, context);
    launch_forward<T, Long, kGeneral>(p, context);
  });
}

}  // namespace twinattn::attention::hopper
