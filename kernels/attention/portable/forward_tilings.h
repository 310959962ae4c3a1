#pragma once

#include "kernels/attention/portable/attend.h"

// The numbers are warps, rows a warp, keys a tile, queries in registers, and blocks a multiprocessor.
namespace twinattn::attention::portable {

// A warp takes 16 rows, which leaves registers for the features. The keys shrink as rows take more bytes.
template <class T, int D, Features Served>
constexpr auto small_forward_tiling() {
  constexpr int kRowBytes = D * sizeof(T);
  if constexpr (TWINATTN_AMD) {
    return ForwardTiling<T, D, Served, (kRowBytes < 1024 ? 4 : 2), 16, lesser(16384 / kRowBytes, 64), true,
                         1>{};
  } else {
    return ForwardTiling<T, D, Served, 4, 16, lesser(16384 / kRowBytes, 64), false, D == 256 ? 2 : 3>{};
  }
}

// NVIDIA only. With 32 rows a warp, each float32 operand that is split into TF32 terms serves two products.
template <class T, Features Served>
using Float32ForwardTiling = ForwardTiling<T, 128, Served, 4, 32, 32, false, 2>;

// 16-bit types only. With 32 rows a warp, each operand read from shared memory serves two products.
template <class T, int D>
constexpr auto plain_forward_tiling() {
  if constexpr (TWINATTN_AMD) {
    return ForwardTiling<T, D, Features::plain, 4, (D > 128 ? 16 : 32), (D > 128 ? 32 : 64), true, 1>{};
  } else if constexpr (D == 64) {
    return ForwardTiling<T, D, Features::plain, 4, 32, 64, true, 2>{};
  } else {
    return ForwardTiling<T, D, Features::plain, 4, (D > 128 ? 16 : 32), 64, false, 2>{};
  }
}

}  // namespace twinattn::attention::portable
