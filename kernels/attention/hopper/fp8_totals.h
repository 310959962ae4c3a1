#pragma once

#include "kernels/attention/hopper/fp8_softmax.h"

// The second level of the output's sum. The E4M3 products keep 13 bits and truncate, so the tensor cores sum
// only a run of keys that share a scale, and the runs are added up outside them.
namespace twinattn::attention::hopper {

// Runs of this many lose about 1% of a sum whose terms have one sign.
inline constexpr int kMostRunKeys = 1024;

// A tile of keys and values. A consumer reads it with one load.
struct alignas(16) Fp8Step {
  static constexpr uint32_t kLast = 1, kStartsRun = 2, kDropsRest = 4;  // see RoundedTotals

  int first;
  uint32_t flags;
  float k_scale, v_scale;
};

// In float32. Of a thread's kCount totals the first kHeld are in registers, and the others in shared memory.
template <int kCount, int kHeld>
class RunTotals {
 public:
  // Whether a run starts from what `out` holds. Otherwise its first product must overwrite that.
  static constexpr bool kLeavesRest = false;
  // Whether a run is added after the softmax, whose registers it then has for its loads.
  static constexpr bool kAddsLate = kHeld < kCount;

  // A warp's.
  using Storage = float4[greater((kCount - kHeld) / 4, 1)][32];

  TWINATTN_DEVICE void start_item(float (&)[kCount], Storage& totals, float v_scale) {
    sm90::clear(held_);
#pragma unroll
    for (int e = kHeld; e < kCount; e += 4) totals[(e - kHeld) / 4][sm90::lane_index()] = {};
    start(v_scale);
  }

  TWINATTN_DEVICE void rescale(const Fp8Softmax& softmax) {
    softmax.rescale(held_);
    shrink_[0] *= softmax.shrink(0), shrink_[1] *= softmax.shrink(1);
  }

  // Leaves the item's whole sum so far in `out`.
  TWINATTN_DEVICE void add_to(float (&out)[kCount], const Storage& totals) const {
#pragma unroll
    for (int e = 0; e < kHeld; ++e) out[e] = fmaf(out[e], scale_, held_[e]);
#pragma unroll
    for (int e = kHeld; e < kCount; e += 4) {
      const float4 sum = sum_of_four(out + e, totals[(e - kHeld) / 4][sm90::lane_index()]);
      out[e] = sum.x, out[e + 1] = sum.y, out[e + 2] = sum.z, out[e + 3] = sum.w;
    }
  }

  TWINATTN_DEVICE void start_run(const float (&out)[kCount], Storage& totals, const Fp8Step& step) {
#pragma unroll
    for (int e = 0; e < kHeld; ++e) held_[e] = fmaf(out[e], scale_, held_[e]);
#pragma unroll
    for (int e = kHeld; e < kCount; e += 4) {
      float4& total = totals[(e - kHeld) / 4][sm90::lane_index()];
      total = sum_of_four(out + e, total);
    }
    start(step.v_scale);
  }

 private:
  TWINATTN_DEVICE void start(float v_scale) {
    scale_ = v_scale / Fp8Softmax::kBoost, shrink_[0] = shrink_[1] = 1;
  }

  TWINATTN_DEVICE float4 sum_of_four(const float* run, float4 total) const {
    return {fmaf(total.x, shrink_[0], run[0] * scale_), fmaf(total.y, shrink_[0], run[1] * scale_),
            fmaf(total.z, shrink_[1], run[2] * scale_), fmaf(total.w, shrink_[1], run[3] * scale_)};
  }

  float scale_ = 0;           // of the current run
  float shrink_[2] = {1, 1};  // what the totals in shared memory still owe to moves of the reference
  float held_[kHeld] = {};
};

// In bfloat16, where float32 has no room. The next run starts from what the rounding left, so nothing is
// lost.
template <int kCount>
class RoundedTotals {
  using Pairs = gpu::Pack<uint32_t, 4>;

 public:
  static constexpr bool kLeavesRest = true, kAddsLate = true;

  using Storage = Pairs[kCount / 8][32];

  TWINATTN_DEVICE void start_item(float (&out)[kCount], Storage& totals, float v_scale) {
    sm90::clear(out);
#pragma unroll
    for (auto& of_lanes : totals) of_lanes[sm90::lane_index()] = {};
    start(v_scale);
  }

  TWINATTN_DEVICE void rescale(const Fp8Softmax& softmax) {
    shrink_[0] *= softmax.shrink(0), shrink_[1] *= softmax.shrink(1);
  }

  TWINATTN_DEVICE void add_to(float (&out)[kCount], const Storage& totals) const {
#pragma unroll
    for (int e = 0; e < kCount; e += 8) add_eight(out + e, totals[e / 8][sm90::lane_index()]);
  }

  TWINATTN_DEVICE void start_run(float (&out)[kCount], Storage& totals, const Fp8Step& step) {
    const float inverse = step.flags & step.kDropsRest ? 0 : __fdividef(Fp8Softmax::kBoost, step.v_scale);
#pragma unroll
    for (int e = 0; e < kCount; e += 8) {
      Pairs pairs = totals[e / 8][sm90::lane_index()];
      add_eight(out + e, pairs);
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        float* sum = out + e + 2 * m;
        pairs.at[m] = sm90::pack<gpu::BFloat16>(sum[0], sum[1]);
        const float2 rounded = sm90::unpack<gpu::BFloat16>(pairs.at[m]);
        sum[0] = (sum[0] - rounded.x) * inverse, sum[1] = (sum[1] - rounded.y) * inverse;
      }
      totals[e / 8][sm90::lane_index()] = pairs;
    }
    start(step.v_scale);
  }

 private:
  TWINATTN_DEVICE void start(float v_scale) {
    scale_ = v_scale / Fp8Softmax::kBoost, shrink_[0] = shrink_[1] = 1;
  }

  TWINATTN_DEVICE void add_eight(float* run, Pairs pairs) const {
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const float2 total = sm90::unpack<gpu::BFloat16>(pairs.at[m]);
      run[2 * m] = fmaf(total.x, shrink_[m % 2], run[2 * m] * scale_);
      run[2 * m + 1] = fmaf(total.y, shrink_[m % 2], run[2 * m + 1] * scale_);
    }
  }

  float scale_ = 0;
  float shrink_[2] = {1, 1};
};

// Shared memory is slow to take the totals, so registers hold as many as they can.
template <int kWidth>
using Fp8Totals = std::conditional_t<kWidth == 256, RoundedTotals<kWidth / 2>,
                                     RunTotals<kWidth / 2, kWidth == 128 ? 64 : 16>>;

}  // namespace twinattn::attention::hopper
