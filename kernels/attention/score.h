#pragma once

#include "kernels/attention/params.h"

// What happens to scale * q.k, in this order: softcap, bias, ALiBi. Scores stay in natural units until the
// row's maximum has been subtracted, because a bias of the lowest float overflows when multiplied by log2(e).
// T is a scalar or a compiler vector.
namespace twinattn::attention {

// `squashed` is tanh(score / softcap), by whichever tanh suits the backend and the type.
template <class T, class Scalar>
TWINATTN_HOST_DEVICE T softcap_value(T squashed, Scalar softcap) {
  return squashed * softcap;
}

template <class T>
TWINATTN_HOST_DEVICE T softcap_slope(T squashed) {
  return 1 - squashed * squashed;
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
