#pragma once

#include "kernels/attention/hopper/row_terms.h"

namespace twinattn::attention::hopper {

// Recomputes a tile's weights from q.k, and turns dout.v into the gradient of its scores.
template <class View, class Terms>
struct ScoreGradient {
  const Params& p;
  const Scaling& scaling;
  const View& view;
  const Terms& terms;
  bool clipped;

  // The plain kernels call these two, the first while dout.v is still running.
  template <int kCount>
  TWINATTN_DEVICE void weigh(float (&scores)[kCount]) const {
    if (clipped) view.hide_out_of_range(scores);
    if (__any_sync(sm90::kAllLanes, terms.any_maximum)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) scores[e] = scaling.subtract(scores[e], terms.maximum_at(e));
    }
#pragma unroll
    for (int e = 0; e < kCount; ++e)
      scores[e] = gpu::fast_exp2(fmaf(scores[e], scaling.unit_log2e, terms.offset_at(e)));
  }

  template <int kCount>
  TWINATTN_DEVICE void differentiate(const float (&weights)[kCount], float (&slopes)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; ++e) slopes[e] = weights[e] * (slopes[e] - terms.delta_at(e));
  }

  // Both, with every feature. The weights come out with dropout's zeros but not its scale. The gradient is
  // that of the score before the softcap, or with `of_bias` after it.
  template <int kCount, class Fetch>
  TWINATTN_DEVICE void general(float (&scores)[kCount], float (&slopes)[kCount], const HeadTerms& head,
                               bool partial, bool of_bias, Fetch fetch_bias) const {
    Bits<kCount> kept;
    if (p.dropout) {
      view.draw_dropout(head.pattern, [&](int e, bool keep) {
        kept.set(e, keep);
        slopes[e] = fmaf(keep ? slopes[e] : 0, p.dropout.keep_scale.narrow, -terms.delta_at(e));
      });
    } else {
#pragma unroll
      for (int e = 0; e < kCount; ++e) slopes[e] -= terms.delta_at(e);
    }
    if (p.softcap.narrow != 0) {
      squash(scores, scaling);
#pragma unroll
      for (int e = 0; e < kCount; ++e) slopes[e] *= of_bias ? 1 : softcap_slope(scores[e]);
    }
    view.add_terms(scores, scaling, head, partial, fetch_bias);
    weigh(scores);
#pragma unroll
    for (int e = 0; e < kCount; ++e) slopes[e] *= scores[e];
    if (p.dropout) kept.fill_where_clear(scores, 0);
  }
};

template <class View, class Terms>
TWINATTN_DEVICE ScoreGradient<View, Terms> score_gradient(const Params& p, const Scaling& scaling,
                                                          const View& view, const Terms& terms,
                                                          bool clipped) {
  return {p, scaling, view, terms, clipped};
}

}  // namespace twinattn::attention::hopper
