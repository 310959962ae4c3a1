#pragma once

#include "kernels/cpu/vector.h"

// Functions of Vec<float> and Vec<double>, good to about two units in the last place. NaN gives NaN.
namespace twinattn::cpu {
inline namespace TWINATTN_ISA {
namespace detail {

template <class T>
struct ExpConstants;

// kSeries approximates (exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2, highest power first. Adding kRounder
// rounds to an integer and leaves it, plus the exponent's bias, in the low bits.
template <>
struct ExpConstants<float> {
  static constexpr int kMantissaBits = 23;
  static constexpr float kRounder = 0x1.8p23f + 127, kLowest = -87.3f;
  static constexpr float kLog2High = 0x1.62e4p-1f, kLog2Low = 0x1.7f7d1cp-20f;
  static constexpr float kSeries[] = {0.00138145597f, 0.00836873558f, 0.0416683899f, 0.166665205f,
                                      0.499999934f};
};

template <>
struct ExpConstants<double> {
  static constexpr int kMantissaBits = 52;
  static constexpr double kRounder = 0x1.8p52 + 1023, kLowest = -708;
  static constexpr double kLog2High = 0x1.62e42feep-1, kLog2Low = 0x1.a39ef35793c76p-33;
  static constexpr double kSeries[] = {1. / 6227020800, 1. / 479001600, 1. / 39916800, 1. / 3628800,
                                       1. / 362880,     1. / 40320,     1. / 5040,     1. / 720,
                                       1. / 120,        1. / 24,        1. / 6,        1. / 2};
};

// exp(x) = power * (1 + rest * ratio), where power is a power of two.
template <class V>
struct ExpParts {
  V power, rest, ratio;
};

template <class V>
TWINATTN_INLINE ExpParts<V> exp_parts(V x) {
  using T = LaneOf<V>;
  using C = ExpConstants<T>;
  using Bits = Vec<std::make_unsigned_t<LaneOf<Mask<T>>>>;
  const V rounded = x * T(1.4426950408889634) + C::kRounder;
  const V exponent = rounded - C::kRounder;
  const V rest = x - exponent * C::kLog2High - exponent * C::kLog2Low;
  V series = splat(C::kSeries[0]);
#pragma GCC unroll 16
  for (unsigned term = 1; term < sizeof(C::kSeries) / sizeof(T); ++term) {
    series = series * rest + C::kSeries[term];
  }
  return {V(Bits(rounded) << C::kMantissaBits), rest, series * rest + 1};
}

}  // namespace detail

// For x up to 88 (709 in double). exp(0) is exactly 1, and a subnormal result is 0.
template <class V>
TWINATTN_INLINE V vector_exp(V x) {
  const auto [power, rest, ratio] = detail::exp_parts(x);
  return x < detail::ExpConstants<LaneOf<V>>::kLowest ? V{} : (rest * ratio + 1) * power;
}

template <class V>
TWINATTN_INLINE V vector_tanh(V x) {
  const V limit = splat(LaneOf<V>(20));
  const V bounded = -maximum(-maximum(x, -limit), -limit);
  const auto [power, rest, ratio] = detail::exp_parts(bounded + bounded);
  // exp(2x) - 1, formed so that a small x keeps its relative accuracy.
  const V grown = rest * ratio * power + (power - 1);
  return grown / (grown + 2);
}

}  // namespace TWINATTN_ISA
}  // namespace twinattn::cpu
