#pragma once

#include "kernels/attention/portable/backward_tile.h"

// The numbers are warps, queries and keys a tile, a warp's pieces of S and of dQ, and blocks a
// multiprocessor.
namespace twinattn::attention::portable {

// These fit every supported GPU. Small pieces of S leave registers for the features.
template <class T, int D>
constexpr auto general_backward_tiling() {
  constexpr int kRowBytes = D * sizeof(T);
  using Small = WarpTile<16, 16>;
  using Wide = WarpTile<16, 32>;
  if constexpr (kRowBytes == 1024) {
    return BackwardTiling<T, D, true, 4, 16, 16, Small, Wide, 1>{};
  } else if constexpr (kRowBytes == 512 && TWINATTN_AMD) {
    return BackwardTiling<T, D, true, 4, 16, 32, Small, Wide, 1>{};
  } else if constexpr (kRowBytes == 512) {
    return BackwardTiling<T, D, true, 4, 32, 32, Small, WarpTile<32, 32>, 2>{};
  } else if constexpr (TWINATTN_AMD && sizeof(T) == 4) {
    return BackwardTiling<T, D, true, 4, 32, 32, Small, Wide, 1>{};
  } else if constexpr (sizeof(T) == 4 || (TWINATTN_AMD && D == 128)) {
    return BackwardTiling<T, D, true, 4, 32, 64, Wide, Wide, TWINATTN_AMD ? 1 : 2>{};
  } else {
    return BackwardTiling<T, D, true, 4, 64, 64, Wide, WarpTile<32, 32>, TWINATTN_AMD ? 1 : 2>{};
  }
}

// NVIDIA and 16-bit types only. More keys a tile mean fewer atomic additions to dQ, so above a head size of
// 64 these ask for the shared memory of an A100; other GPUs take the general tiling.
template <class T, int D>
constexpr auto plain_backward_tiling() {
  using Square = WarpTile<32, 32>;
  if constexpr (D == 64) {
    return BackwardTiling<T, D, false, 4, 64, 128, Square, Square, 2>{};
  } else if constexpr (D == 96) {
    return BackwardTiling<T, D, false, 8, 64, 128, Square, WarpTile<16, 48>, 1>{};
  } else if constexpr (D == 128) {
    return BackwardTiling<T, D, false, 8, 64, 128, Square, Square, 1>{};
  } else {
    return BackwardTiling<T, D, false, 8, 64, 64, WarpTile<32, 16>, WarpTile<32, D / 4>, 1>{};
  }
}

}  // namespace twinattn::attention::portable
