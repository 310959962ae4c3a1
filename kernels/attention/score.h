#pragma once

#include "kernels/attention/params.h"

// What happens to q.k. Scores stay in natural units until the row's maximum has been subtracted, because a
// bias of the lowest float overflows when multiplied by log2(e). T is a scalar or a compiler vector.
namespace twinattn::attention {

// The features that a kernel is compiled for: none, those of a call on a cache, or all.
enum class Features { plain, cached, general };

// The order of the changes. Each of `tile`'s steps is one pass over its scores, behind a uniform branch.
template <Features Served, class Tile>
TWINATTN_HOST_DEVICE void change_scores(const Params& p, Tile tile) {
  tile.scale();
  if constexpr (Served != Features::plain) {
    if (p.softcap.narrow != 0) tile.softcap();
  }
  if constexpr (Served == Features::general) {
    if (p.bias) tile.add_biases();
  }
  if constexpr (Served != Features::plain) {
    if (p.alibi_slopes) tile.add_alibis();
  }
  if constexpr (Served == Features::general) tile.hide_pairs();
  tile.hide_out_of_range();
}

// `tanh` is that of score / softcap, by whichever method suits the backend and the type.
template <class T, class Scalar>
TWINATTN_HOST_DEVICE T softcap_value(T tanh, Scalar softcap) {
  return tanh * softcap;
}

template <class T>
TWINATTN_HOST_DEVICE T softcap_slope(T tanh) {
  return 1 - tanh * tanh;
}

// A bias of -inf hides its key, even a NaN one.
template <class T>
TWINATTN_HOST_DEVICE T add_bias(T score, T bias) {
  return bias == -kInfinity ? bias : score + bias;
}

// `distance` is the query's position minus the key's.
template <class T, class Scalar>
TWINATTN_HOST_DEVICE T add_alibi(T score, Scalar slope, T distance) {
  return score - slope * (distance < 0 ? -distance : distance);
}

}  // namespace twinattn::attention
