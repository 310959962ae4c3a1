#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/cpu/isa.h"

#if defined(__x86_64__)
// GCC 12 takes the intrinsics' undefined pass-through operands for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TWINATTN_INLINE inline __attribute__((always_inline))

// Compiler vectors as wide as a register. Arithmetic, comparisons and ?: work lane by lane, and a scalar
// operand is broadcast. For `*.isa.cc` files only.
namespace twinattn::cpu {
inline namespace TWINATTN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::Type;

template <class V>
using LaneOf = std::decay_t<decltype(std::declval<V>()[0])>;

// What comparing two Vec<T> gives: all ones in a lane that is true.
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});

template <class To, class From>
TWINATTN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
TWINATTN_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, ...
template <class T, int Lanes = kLanes<T>>
TWINATTN_INLINE Vec<T, Lanes> lane_indices() {
  Vec<T, Lanes> indices{};
  for (int lane = 0; lane < Lanes; ++lane) indices[lane] = T(lane);
  return indices;
}

// Neither needs alignment.
template <class T, int Lanes = kLanes<T>>
TWINATTN_INLINE Vec<T, Lanes> load(const T* source) {
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(1), may_alias));
  return *reinterpret_cast<const Unaligned*>(source);
}

template <class V>
TWINATTN_INLINE void store(LaneOf<V>* target, V value) {
  typedef LaneOf<V> Unaligned __attribute__((vector_size(sizeof(V)), aligned(1), may_alias));
  *reinterpret_cast<Unaligned*>(target) = value;
}

// Gives `kept` where either is NaN.
template <class V>
TWINATTN_INLINE V maximum(V kept, V candidate) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_max_ps(candidate, kept);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(candidate, kept);
#endif
  return candidate > kept ? candidate : kept;
}

namespace detail {

// Lane n of the result is lane Pick::at(n) of a followed by b.
template <class Pick, class V, int... Lane>
TWINATTN_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(Lane, sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(Lane, sizeof...(Lane))...});
#endif
}

template <class Pick, class V>
TWINATTN_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(LaneOf<V>)>{});
}

template <int Step>
struct Partner {
  static constexpr int at(int lane, int) { return lane ^ Step; }
};

// With a and b cut into blocks of Step lanes: a's and b's even (or odd) blocks, alternating.
template <int Step, bool Odd>
struct Blocks {
  static constexpr int at(int lane, int lanes) {
    return (lane & Step ? lanes + lane - Step : lane) + (Odd ? Step : 0);
  }
};

}  // namespace detail

template <class V, int Step = sizeof(V) / sizeof(LaneOf<V>) / 2>
TWINATTN_INLINE LaneOf<V> reduce_sum(V value) {
  if constexpr (Step == 0) {
    return value[0];
  } else {
    return reduce_sum<V, Step / 2>(value + detail::shuffle<detail::Partner<Step>>(value, value));
  }
}

template <class V, int Step = sizeof(V) / sizeof(LaneOf<V>) / 2>
TWINATTN_INLINE LaneOf<V> reduce_max(V value) {
  if constexpr (Step == 0) {
    return value[0];
  } else {
    return reduce_max<V, Step / 2>(maximum(value, detail::shuffle<detail::Partner<Step>>(value, value)));
  }
}

// Transposes a square of as many vectors as each has lanes.
template <class V, int Lanes, int Step = Lanes / 2>
TWINATTN_INLINE void transpose(V (&rows)[Lanes]) {
  if constexpr (Step > 0) {
#pragma GCC unroll 16
    for (int row = 0; row < Lanes; ++row) {
      if (row & Step) continue;
      const V a = rows[row], b = rows[row + Step];
      rows[row] = detail::shuffle<detail::Blocks<Step, false>>(a, b);
      rows[row + Step] = detail::shuffle<detail::Blocks<Step, true>>(a, b);
    }
    transpose<V, Lanes, Step / 2>(rows);
  }
}

}  // namespace TWINATTN_ISA
}  // namespace twinattn::cpu
