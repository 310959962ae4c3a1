#pragma once

#include "kernels/attention/hopper/scores.h"

// The ways to write a warp's 16 accumulated rows to global memory.
namespace twinattn::attention::hopper {

// Where a thread's two rows are, or null for one that does not exist.
template <class T>
struct RowPointers {
  T* at[2];

  // The first lane of each quad knows the first row, and the second lane the second.
  static TWINATTN_DEVICE RowPointers from_quad(T* own) {
    const auto bits = reinterpret_cast<uintptr_t>(own);
    return {{reinterpret_cast<T*>(__shfl_sync(sm90::kAllLanes, bits, 0, 4)),
             reinterpret_cast<T*>(__shfl_sync(sm90::kAllLanes, bits, 1, 4))}};
  }
  // The tokens of a span, for the warp whose first is `first_row`.
  static TWINATTN_DEVICE RowPointers in_span(const Rows& tensor, Span span, int first_row) {
    const int row = first_row + sm90::lane_index() / 4;
    T* const upper = tensor.row<T>(span.b, span.start + row, span.head);
    return {{row < span.length ? upper : nullptr,
             row + 8 < span.length ? upper + 8 * tensor.token_stride : nullptr}};
  }
};

// From registers. The lanes of a quad trade numbers, so that together they write 64 bytes of a row at once.
// `features` is a multiple of 8. L2 is slow to write half a sector. With kRealigns, where a row starts in the
// middle of one, the quad's last lane writes a turn late, so that the four cover whole sectors.
template <bool kRealigns = false, class T, int kCount>
TWINATTN_DEVICE void store_directly(RowPointers<T> rows, int features, const float (&values)[kCount],
                                    const float (&scale)[2]) {
  const int quad_lane = sm90::lane_index() % 4;
  const bool odd = quad_lane % 2, upper = quad_lane / 2;
  // Of 16 columns, the even lanes get four of the first eight, and the odd lanes four of the others.
  auto four_columns = [&](int block, int r) {
    const float* first = values + 8 * block + 2 * r;
    const uint32_t left = sm90::pack<T>(first[0] * scale[r], first[1] * scale[r]);
    const uint32_t right = sm90::pack<T>(first[4] * scale[r], first[5] * scale[r]);
    const uint32_t traded = __shfl_xor_sync(sm90::kAllLanes, odd ? left : right, 1);
    return uint2{odd ? traded : left, odd ? right : traded};
  };
  int room[2], lag[2];
  uint4 earlier[2] = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    room[r] = rows.at[r] ? features - 8 * quad_lane : 0;
    lag[r] = kRealigns && quad_lane == 3 && reinterpret_cast<uintptr_t>(rows.at[r]) % 32 != 0 ? 32 : 0;
  }
  auto write = [&](int r, int column, uint4 chunk) {
    if ((column > 0 || !lag[r]) && column < room[r] + lag[r])
      sm90::store_global(rows.at[r] + 8 * quad_lane - lag[r] + column, lag[r] ? earlier[r] : chunk);
    earlier[r] = chunk;
  };
#pragma unroll
  for (int block = 0; block < kCount / 8; block += 2) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint2 left = four_columns(block, r),
                  right = block + 1 < kCount / 8 ? four_columns(block + 1, r) : uint2{};
      const uint2 traded{__shfl_xor_sync(sm90::kAllLanes, upper ? left.x : right.x, 2),
                         __shfl_xor_sync(sm90::kAllLanes, upper ? left.y : right.y, 2)};
      const uint2 low = upper ? traded : left, high = upper ? right : traded;
      write(r, 16 * block, {low.x, low.y, high.x, high.y});
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (lag[r]) write(r, round_up(2 * kCount, 32), earlier[r]);
  }
}

// The same in float32, for a part of a sum.
template <int kCount>
TWINATTN_DEVICE void store_unrounded(RowPointers<float> rows, int features, const float (&values)[kCount],
                                     float scale = 1) {
  const int own = sm90::lane_index() % 4 * 2;
  const int room[2] = {rows.at[0] ? features : 0, rows.at[1] ? features : 0};
#pragma unroll
  for (int e = 0; e < kCount; e += 2) {
    if (column_of(e) < room[row_of(e)]) {
      sm90::store_global(rows.at[row_of(e)] + own + column_of(e),
                         uint2{__float_as_uint(values[e] * scale), __float_as_uint(values[e + 1] * scale)});
    }
  }
}

// Rounds 16 columns of a warp's rows into shared memory. `to` is the address of the lane's row and half.
template <class T>
TWINATTN_DEVICE void stage_block(uint32_t to, const float* values, const float (&scale)[2]) {
  uint32_t pairs[4];
#pragma unroll
  for (int m = 0; m < 4; ++m)
    pairs[m] = sm90::pack<T>(values[2 * m] * scale[m % 2], values[2 * m + 1] * scale[m % 2]);
  sm90::store_matrices<false>(to, pairs);
}

// Through the warp's own tile and TMA, which lets the warp go on at once. The tile must be free.
template <class Staging>
TWINATTN_DEVICE void store_staged(const TokenMap& map, Span span, int first_row, Staging& staging,
                                  const float (&values)[Staging::kColumns / 2], const float (&scale)[2]) {
  const int lane = sm90::lane_index();
#pragma unroll
  for (int block = 0; block < Staging::kColumns / 16; ++block) {
    stage_block<typename Staging::Element>(staging.address(lane % 16, 16 * block + lane / 16 * 8),
                                           values + 8 * block, scale);
  }
  sm90::fence_async_proxy();
  __syncwarp();
  if (sm90::elect_one()) map.store(staging, span, first_row);
}

}  // namespace twinattn::attention::hopper
