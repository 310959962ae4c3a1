#pragma once

// Marks a rule that the CPU and the GPU backends share.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define TWINATTN_HOST_DEVICE __host__ __device__ inline __attribute__((always_inline))
#else
#define TWINATTN_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace twinattn {

template <class T>
TWINATTN_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TWINATTN_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TWINATTN_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
TWINATTN_HOST_DEVICE constexpr T ceil_div(T value, U step) {
  return (value + step - 1) / step;
}

template <class T, class U>
TWINATTN_HOST_DEVICE constexpr T round_up(T value, U step) {
  return ceil_div(value, step) * step;
}

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLog2E = 1.4426950408889634f;

}  // namespace twinattn
