#pragma once

#include <cstdint>

#include "kernels/core/views.h"

namespace twinattn::softmax {

// Whatever has a stride along the axes that count rows. `kSecond` is the mask going forward and the output's
// gradient going backward; `kQuery` is no tensor, but the row's index on the last of those axes.
enum Operand { kInput, kSecond, kOutput, kOffsets, kQuery, kOperands };
inline constexpr int kRowOperands = kOutput + 1;

struct Axis {
  int64_t size;
  int64_t strides[kOperands];
};

// Where one row starts in each tensor, and how many of its elements causality leaves visible.
struct Row {
  int64_t starts[kRowOperands];
  int64_t visible;
};

// One pass, forward or backward. Strides count elements.
struct Params {
  DType dtype;
  int64_t rows, length;
  // Outermost first, and merged wherever every operand allows. There is at least one.
  Axis axes[kMaxRank - 1];
  int axis_count;
  void* data[kRowOperands];
  int64_t steps[kRowOperands];  // along a row

  double scale;
  bool causal;
  int64_t q_offset;
  Integers q_offsets;

  template <class T>
  TWINATTN_HOST_DEVICE T* start_of(const Row& row, Operand operand) const {
    return static_cast<T*>(data[operand]) + row.starts[operand];
  }

  // `Index` is unsigned, and wide enough for `rows`.
  template <class Index>
  TWINATTN_HOST_DEVICE Row row(Index index) const {
    int64_t at[kOperands] = {};
    auto advance = [&](const Axis& axis, Index position) {
      for (int operand = 0; operand < kOperands; ++operand) at[operand] += position * axis.strides[operand];
    };
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int axis = axis_count - 1; axis > 0; --axis) {
      const Index size = Index(axes[axis].size), outer = index / size;
      advance(axes[axis], index - outer * size);
      index = outer;
    }
    advance(axes[0], index);

    Row found{{at[kInput], at[kSecond], at[kOutput]}, length};
    if (causal) {
      const int64_t offset = q_offsets ? q_offsets(at[kOffsets]) : q_offset;
      found.visible = clamp<int64_t>(at[kQuery] + lesser(offset, length) + 1, 0, length);
    }
    return found;
  }
};

// The weights are exp((sign * x - max) * magnitude), with the maximum taken over sign * x. Multiplying by the
// sign is exact, so the largest exponent is exactly 0 whatever the compiler fuses, and a positive magnitude
// keeps a hidden -inf from becoming NaN.
template <class T>
struct Temperature {
  T sign, magnitude;
};

template <class T>
inline __attribute__((always_inline)) Temperature<T> temperature_of(double scale, double log_of_e) {
  constexpr double kLeast = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
  constexpr double kMost = sizeof(T) == 4 ? __FLT_MAX__ : __DBL_MAX__;
  return {T((scale > 0) - (scale < 0)), T(clamp((scale < 0 ? -scale : scale) * log_of_e, kLeast, kMost))};
}

}  // namespace twinattn::softmax
