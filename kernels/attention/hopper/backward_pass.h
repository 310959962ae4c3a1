#pragma once

#include "kernels/attention/hopper/backward_kernel.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {

template <class T, bool kGeneral>
QueryTiles run_backward(const Params& p, const Gradients& g, int heads_per_item, Context& context) {
  BackwardArguments a;
  a.p = p;
  a.g = g;
  a.scaling = Scaling(p);
  with_bucket<!kGeneral>(p, [&](auto size) {
    if constexpr (size.value <= 128) {
      using All = typename Bucket<size.value, kGeneral>::All;
      // The two passes are not built for 96, and would pad it.
      const bool few_keys = size.value != 96 && !p.cu_seqlens_q && p.kv_tokens <= kFewKeys;
      if (!g.deterministic && !few_keys) {
        a.query_tiles = prepare_query_tiles(p, g, All::kStreamed, size.value, context);
        launch_backward<T, All, Computes::all, kGeneral>(a, heads_per_item, context);
        return finish_dq(p, g, a.query_tiles, context);
      }
    }
    using Tilings = Bucket<size.value == 96 ? 128 : size.value, kGeneral>;
    if constexpr (size.value == 256) {
      static_assert(Tilings::Dk::kStreamed == Tilings::Dv::kStreamed);
      a.query_tiles = prepare_query_tiles(p, g, Tilings::Dk::kStreamed, 0, context);
      launch_backward<T, typename Tilings::Dv, Computes::dv, kGeneral>(a, heads_per_item, context);
      launch_backward<T, typename Tilings::Dk, Computes::dk, kGeneral>(a, heads_per_item, context);
    } else {
      a.query_tiles = prepare_query_tiles(p, g, Tilings::DkDv::kStreamed, 0, context);
      launch_backward<T, typename Tilings::DkDv, Computes::dk_dv, kGeneral>(a, heads_per_item, context);
    }
    launch_backward<T, typename Tilings::Dq, Computes::dq, kGeneral>(a, 1, context);
  });
  return a.query_tiles;
}

}  // namespace twinattn::attention::hopper
