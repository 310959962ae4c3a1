#pragma once

// What nvcc gives every kernel, as far as the Hopper kernels use it.
#include <algorithm>
#include <climits>

#include "kernels/gpu/vendor.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define EMULATOR_VECTORS(name, T)                            \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
#undef EMULATOR_VECTORS

struct __half2 {
  twinattn::gpu::Half x, y;
};
inline float2 __half22float2(__half2 pair) { return {float(pair.x), float(pair.y)}; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __fmul_rn(float x, float y) { return twinattn::gpu::rounded_product(x, y); }
inline float __fdividef(float x, float y) { return x / y; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
inline unsigned __vimax3_u16x2(unsigned x, unsigned y, unsigned z) {
  return std::max({x >> 16, y >> 16, z >> 16}) << 16 | std::max({x & 0xffff, y & 0xffff, z & 0xffff});
}
inline int __vimax3_s32(int x, int y, int z) { return x > y ? (x > z ? x : z) : (y > z ? y : z); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int byte = 0; byte < 4; ++byte)
    result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
  return result;
}

inline size_t __cvta_generic_to_shared(const void* pointer) { return emulator::shared_address(pointer); }

template <class T>
T __ldg(const T* address) {
  emulator::expect_global(address, sizeof(T), alignof(T));
  return *address;
}
#define __ldcs __ldg
#define __ldcg __ldg

template <class T>
T atomicAdd(T* address, std::common_type_t<T> value) {
  const T old = *address;
  *address = old + value;
  return old;
}
inline float2 atomicAdd(float2* address, float2 value) {
  return {atomicAdd(&address->x, value.x), atomicAdd(&address->y, value.y)};
}
inline void __threadfence() {}
inline void __nanosleep(unsigned) { emulator::poll(); }

inline int __syncthreads_count(bool vote) { return emulator::block_barrier(vote); }
inline int __syncthreads_or(bool vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(bool vote) { return __syncthreads_count(!vote) == 0; }

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  emulator::expect(mask == ~0u, "the emulator lacks instructions for part of a warp");
  return twinattn::gpu::ballot(vote);
}
inline int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, false); }

// The unary plus promotes small integers, as CUDA's overloads do.
template <class T>
auto __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  emulator::expect(mask == ~0u, "the emulator lacks instructions for part of a warp");
  return twinattn::gpu::shuffle(+value, threadIdx.x % 32 / width * width + (lane & (width - 1)));
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = threadIdx.x % width;
  return __shfl_sync(mask, value, own >= distance ? own - distance : own, width);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = threadIdx.x % width;
  return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width);
}
