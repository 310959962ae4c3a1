#pragma once

#include <math.h>

#include "kernels/core/dtype.h"
#include "kernels/gpu/vendor.h"

// Conversions, wide accesses and warp sums over vendor.h. Every conversion rounds to nearest even.
namespace twinattn::gpu {

TWINATTN_DEVICE float to_float(float value) { return value; }

template <class T>
TWINATTN_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

// Two 16-bit numbers in one word.
template <class T>
TWINATTN_DEVICE uint32_t pair_from_floats(float low, float high) {
  return std::is_same_v<T, Half> ? to_half_pair(low, high) : to_bfloat16_pair(low, high);
}

template <class To, class From>
TWINATTN_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// N elements that are loaded and stored together, 16 bytes at a time at most.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <class T, int N>
TWINATTN_DEVICE Pack<T, N> pack_from_floats(const float* values) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> words;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) words.at[i] = pair_from_floats<T>(values[2 * i], values[2 * i + 1]);
    return bit_cast<Pack<T, N>>(words);
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.at[i] = from_float<T>(values[i]);
    return pack;
  }
}

// Writes to a floating-point array whose type is known only at run time.
TWINATTN_DEVICE void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::float16) {
    static_cast<Half*>(data)[index] = to_half(value);
  } else {
    static_cast<BFloat16*>(data)[index] = to_bfloat16(value);
  }
}

// Calls run(T{}) with the device type of float16, bfloat16 or float32.
template <class Run>
void with_float_type(DType dtype, Run run) {
  if (dtype == DType::float16) return run(Half{});
  if (dtype == DType::bfloat16) return run(BFloat16{});
  run(float{});
}

// Combines the lanes that differ only in the bits from `First` up to `Stop`, and gives each the result.
template <int Stop = kWarpSize, int First = 1, class T, class Combine>
TWINATTN_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = First; distance < Stop; distance *= 2)
    value = combine(value, shuffle_xor(value, distance));
  return value;
}

template <int Stop = kWarpSize, int First = 1, class T>
TWINATTN_DEVICE T warp_sum(T value) {
  return warp_reduce<Stop, First>(value, [](T a, T b) { return a + b; });
}

// Ignores NaN, like fmaxf.
template <int Stop = kWarpSize, int First = 1>
TWINATTN_DEVICE float warp_max(float value) {
  return warp_reduce<Stop, First>(value, [](float a, float b) { return fmaxf(a, b); });
}

TWINATTN_DEVICE bool warp_any(bool vote) { return ballot(vote) != 0; }

}  // namespace twinattn::gpu
