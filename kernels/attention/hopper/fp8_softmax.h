#pragma once

#include "kernels/attention/hopper/softmax.h"

// What the forward main loop does differently between products in E4M3.
namespace twinattn::attention::hopper {

// RunningSoftmax, for scores whose unit changes with the row and the tile, and weights that fill E4M3's
// range.
class Fp8Softmax {
 public:
  // The weight of a score at the reference. The headroom keeps every weight below 448.
  static constexpr float kLog2Boost = 8, kBoost = 256, kHeadroom = 0.55f;

  // A score is `unit` times what `scores` holds. No unit is negative, and none is 0 where a score is hidden.
  // Returns whether this thread's scores can be weighed without move_reference().
  template <int kCount>
  TWINATTN_DEVICE bool fits(const float (&scores)[kCount], const float (&unit)[2]) const {
    // Four chains, since a warp has nothing else to do meanwhile.
    int highest[4] = {};
#pragma unroll
    for (int e = 0; e < kCount; e += 2) {
      int& chain = highest[e / 2 % 4];
      chain = __vimax3_s32(chain, __float_as_int(scores[e]), __float_as_int(scores[e + 1]));
    }
    auto stays = [&](int r) {
      return __int_as_float(greater(highest[r], highest[r + 2])) * unit[r] <= limit_[r];
    };
    return stays(0) & stays(1);
  }

  // The output so far must then be rescale()d.
  template <int kCount>
  TWINATTN_DEVICE void move_reference(float (&scores)[kCount], float (&unit)[2]) {
    float highest[2] = {scores[0], scores[2]}, finite[2];
#pragma unroll
    for (int e = 1; e < kCount; ++e) highest[row_of(e)] = fmaxf(highest[row_of(e)], scores[e]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float own = __fmul_rn(highest[r], unit[r]);
      const float top = gpu::warp_max<4>(own), lowest = -gpu::warp_max<4>(-own);
      const bool is_flat = top - lowest < kFlatSpread && fabsf(top) < kLargestFlat;
      const float moved = top - reference_[r] > kHeadroom ? top + (is_flat ? kFlatMargin : 0) : reference_[r];
      finite[r] = finite_maximum(moved);
      shrink_[r] = gpu::fast_exp2((reference_[r] - finite[r]) * kLog2E);
      sum_[r] *= shrink_[r];
      reference_[r] = moved;
      offset_[r] = fmaf(finite[r], -kLog2E, kLog2Boost);
      limit_[r] = moved + kHeadroom;
    }
    if (__any_sync(sm90::kAllLanes, fmaxf(fabsf(finite[0]), fabsf(finite[1])) > Scaling::kLargeMaximum)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) scores[e] = __fmul_rn(scores[e], unit[row_of(e)]) - finite[row_of(e)];
      unit[0] = unit[1] = 1;
      offset_[0] = offset_[1] = kLog2Boost;
      limit_[0] = -kInfinity;
    }
  }

  // Turns scores into unnormalised weights.
  template <int kCount>
  TWINATTN_DEVICE void weigh(float (&scores)[kCount], const float (&unit)[2]) {
    const float unit_log2e[2] = {unit[0] * kLog2E, unit[1] * kLog2E};
#pragma unroll
    for (int e = 0; e < kCount; ++e)
      scores[e] = gpu::fast_exp2(fmaf(scores[e], unit_log2e[row_of(e)], offset_[row_of(e)]));
#pragma unroll
    for (int e = 0; e < kCount; ++e) sum_[row_of(e)] += scores[e];
  }

  template <int kCount>
  TWINATTN_DEVICE void rescale(float (&out)[kCount]) const {
    scale_rows(out, shrink_);
  }

  TWINATTN_DEVICE float shrink(int r) const { return shrink_[r]; }
  TWINATTN_DEVICE float reference(int r) const { return reference_[r]; }
  TWINATTN_DEVICE float row_sum(int r) const { return gpu::warp_sum<4>(sum_[r]) / kBoost; }

 private:
  // Where a row's four lanes find similar maxima, a later tile will soon pass them. The reference then goes
  // two bits higher, which spares most moves. Under a peak, the small weights need all of E4M3's range.
  static constexpr float kFlatSpread = 3, kFlatMargin = 2 / kLog2E, kLargestFlat = 32;

  float reference_[2] = {-kInfinity, -kInfinity}, limit_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // over this thread's columns
  float offset_[2] = {0, 0}, shrink_[2] = {0, 0};
};

}  // namespace twinattn::attention::hopper
