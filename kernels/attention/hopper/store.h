#pragma once

#include "kernels/attention/hopper/scores.h"

// Two ways to round a warp's 16 accumulated rows and write them to global memory.
namespace twinattn::attention::hopper {

// From registers. `features` is a multiple of 8.
template <class T, int kCount>
TWINATTN_DEVICE void store_directly(const Rows& tensor, Span span, int first_row, int features,
                                    const float (&values)[kCount], const float (&scale)[2]) {
  const int lane = sm90::lane_index(), row = first_row + lane / 4;
  const bool odd = lane % 2;
  // Neighbours trade halves, so that a quad writes one whole 32-byte sector.
  const int own = (odd ? 8 : 0) + (lane & 2) * 2;
  T* const upper = tensor.row<T>(span.b, span.start + row, span.head) + own;
  T* const rows[2] = {upper, upper + 8 * tensor.token_stride};
  const int room[2] = {row < span.length ? features - own : 0, row + 8 < span.length ? features - own : 0};
#pragma unroll
  for (int block = 0; block < kCount / 8; ++block) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* first = values + 8 * block + 2 * r;
      const uint32_t left = sm90::pack<T>(first[0] * scale[r], first[1] * scale[r]);
      const uint32_t right = sm90::pack<T>(first[4] * scale[r], first[5] * scale[r]);
      const uint32_t traded = __shfl_xor_sync(sm90::kAllLanes, odd ? left : right, 1);
      if (16 * block < room[r]) {
        *reinterpret_cast<uint2*>(rows[r] + 16 * block) = {odd ? traded : left, odd ? right : traded};
      }
    }
  }
}

// Through the warp's own tile and the copy engine, which lets the warp go on at once.
template <class T, class Staging>
TWINATTN_DEVICE void store_staged(const TokenMap& map, Span span, int first_row, Staging& staging,
                                  const float (&values)[Staging::kColumns / 2], const float (&scale)[2]) {
  const int lane = sm90::lane_index();
  sm90::bulk_wait_read();
  __syncwarp();
#pragma unroll
  for (int block = 0; block < Staging::kColumns / 16; ++block) {
    uint32_t pairs[4];
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      pairs[m] = sm90::pack<T>(values[8 * block + 2 * m] * scale[m % 2],
                               values[8 * block + 2 * m + 1] * scale[m % 2]);
    }
    sm90::store_matrices<false>(staging.address(lane % 16, 16 * block + lane / 16 * 8), pairs);
  }
  sm90::fence_async_proxy();
  __syncwarp();
  if (sm90::elect_one()) map.store(staging, span, first_row);
}

}  // namespace twinattn::attention::hopper
