#pragma once

#include <math.h>

#include "kernels/attention/sequence.h"
#include "kernels/core/float8.h"

// How `fp8` rounds q, k and v to E4M3; docs/fp8.md gives the reasons. Every factor is a power of two, so a
// fused multiply-add changes nothing, and every sum has one order. All backends therefore get the same bits.
//
// A `Team` is the threads that share a block of rows. Each holds team.held() features of a row, from
// team.first_feature() on. All of them call its functions together.
namespace twinattn::attention::fp8 {

enum class Operand { q, k, v };

// The keys, or the values, that share a scale. Each query has its own.
inline constexpr int kBlockTokens = 128;
// No token affects an earlier run of this many.
inline constexpr int kCausalTokens = 256;
static_assert(kCausalTokens % kBlockTokens == 0);

inline constexpr int kLeastWidth = 64, kMostWidth = 256;

// The rotation pads a row with zeros to this many features.
TWINATTN_HOST_DEVICE constexpr int width_of(int features) {
  return features <= kLeastWidth ? kLeastWidth : features <= 2 * kLeastWidth ? 2 * kLeastWidth : kMostWidth;
}

// The rotation sums `width` features, and this factor keeps the result within the input's type. Centring may
// double a key.
TWINATTN_HOST_DEVICE constexpr float shrink_of(Operand operand, int width) {
  return operand == Operand::v ? 1.f : (operand == Operand::q ? 1.f : 0.5f) / width;
}
// The scale of the scores grows by this, to make up for both factors.
TWINATTN_HOST_DEVICE constexpr float score_gain(int width) {
  return 1 / (shrink_of(Operand::q, width) * shrink_of(Operand::k, width) * width);
}

// Fixed random signs, so that a smooth row does not gather in one feature.
TWINATTN_HOST_DEVICE constexpr bool is_negated(int first_feature, int e) {
  const uint32_t mixed = uint32_t(first_feature / 16 + e / 16 + 1) * 0x9e3779b9u;
  return ((mixed ^ mixed >> 15) * 0x85ebca6bu) >> (16 + e % 16) & 1;
}

template <class Team>
TWINATTN_HOST_DEVICE void scale_with_signs(const Team& team, float* row, float factor) {
  for (int e = 0; e < team.held(); ++e) row[e] *= is_negated(team.first_feature(), e) ? -factor : factor;
}

// The Walsh-Hadamard transform, which is its own transpose. The nearest features are combined first.
template <class Team>
TWINATTN_HOST_DEVICE void transform(const Team& team, float* row) {
  auto combine = [&](int distance) {
    for (int pair = 0; pair < team.held() / 2; ++pair) {
      const int e = 2 * pair - (pair & (distance - 1));
      const float low = row[e], high = row[e + distance];
      row[e] = low + high, row[e + distance] = low - high;
    }
  };
  // Spelled out, so that a GPU thread's features stay in registers.
  combine(1), combine(2), combine(4), combine(8);
  for (int distance = 16; distance < team.width; distance *= 2) {
    if constexpr (Team::kHoldsRows) {
      combine(distance);
    } else {
      const float sign = team.first_feature() & distance ? -1 : 1;
      for (int e = 0; e < team.held(); ++e) row[e] = team.exchange(row[e], distance) + sign * row[e];
    }
  }
}

// NaN and infinity spoil only their own row, so the scales and the mean count them as 0.
TWINATTN_HOST_DEVICE float finite_or_zero(float x) { return fabsf(x) < kInfinity ? x : 0; }

// The largest finite magnitude in a thread's share of a row.
template <class Team>
TWINATTN_HOST_DEVICE float largest_finite(const Team& team, const float* row) {
  float largest = 0;
  for (int e = 0; e < team.held(); ++e) largest = team.raised(largest, fabsf(row[e]));
  if (largest < kInfinity) return largest;
  largest = 0;
  for (int e = 0; e < team.held(); ++e) largest = greater(largest, finite_or_zero(fabsf(row[e])));
  return largest;
}

TWINATTN_HOST_DEVICE float power_of_two(int exponent) {
  return twinattn::detail::same_bits<float>(uint32_t(exponent + 127) << 23);
}

// A real value is a stored one times `factor`, and is exact in the input's type.
struct Scale {
  float factor, inverse;
  float limit;  // of a stored value

  // `largest` is the largest finite magnitude before the rotation.
  TWINATTN_HOST_DEVICE Scale(Operand operand, float largest, DType dtype) {
    // 448 is 1.75 * 2^8.
    int exponent = int((twinattn::detail::same_bits<uint32_t>(largest) + 0x1fffff) >> 23) - 127 - 8;
    if (operand == Operand::k) --exponent;
    // Hopper's sum must pause where the values' scale changes, so that one moves in steps of 16.
    // Zeros take an ordinary scale, since Hopper's sum loses bits where the scale falls very far.
    if (operand == Operand::v) exponent = largest == 0 ? 0 : (exponent + 3) & ~3;
    const bool half = dtype == DType::float16;
    exponent = greater(exponent, half ? -15 : -112);
    factor = power_of_two(exponent), inverse = power_of_two(-exponent);
    limit = lesser(kLargestE4M3, (half ? 0x1.ep15f : 0x1.ep127f) * inverse);
  }

  // E4M3 has no infinity, which becomes NaN.
  template <class Team>
  TWINATTN_HOST_DEVICE void bound(const Team& team, float* row) const {
    for (int e = 0; e < team.held(); ++e) row[e] += row[e] * 0;
    // The rounding itself saturates at the usual limit.
    if (limit == kLargestE4M3) return;
    for (int e = 0; e < team.held(); ++e) row[e] = fabsf(row[e]) > limit ? copysignf(limit, row[e]) : row[e];
  }
};

// One feature of the vector that is taken from every key: the mean of the sequence's first real keys.
// key(j) reads that feature.
template <class Key>
TWINATTN_HOST_DEVICE float center_of(const Sequence& s, Key key) {
  constexpr int kAtOnce = 32;
  const int stop = lesser(round_up(s.k_first + 1, kCausalTokens), s.k_length);
  float sum = 0;
  for (int first = s.k_first; first < stop; first += kAtOnce) {
    float keys[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) keys[j] = key(lesser(first + j, stop - 1));
    for (int j = 0; j < kAtOnce; ++j) sum += first + j < stop ? finite_or_zero(keys[j]) : 0;
  }
  return finite_or_zero(sum / greater(stop - s.k_first, 1));
}

// Takes a centred row to the numbers that are rounded to E4M3.
template <class Team>
TWINATTN_HOST_DEVICE void prepare_row(const Team& team, Operand operand, const Scale& scale, float* row) {
  if (operand == Operand::v) {
    for (int e = 0; e < team.held(); ++e) row[e] *= scale.inverse;
  } else {
    scale_with_signs(team, row, scale.inverse * shrink_of(operand, team.width));
    transform(team, row);
  }
  scale.bound(team, row);
}

// Takes the gradient of a rotated row to that of the caller's.
template <class Team>
TWINATTN_HOST_DEVICE void rotate_back(const Team& team, Operand operand, float* row) {
  transform(team, row);
  scale_with_signs(team, row, shrink_of(operand, team.width));
}

}  // namespace twinattn::attention::fp8
