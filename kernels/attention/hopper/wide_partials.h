#pragma once

#include "kernels/attention/hopper/wide_summer.h"

// How the rows of a KV split that is not a whole unit go through memory. Either kind has `features` floats
// for a row. The merge reads a Run of 8 features at a time, and does not touch it until it has read several.
namespace twinattn::attention::hopper {

struct FloatPartials {
  using Run = gpu::Pack<float, 8>;

  static TWINATTN_DEVICE void store(WideSums& out, const RowEnds& ends, int half, int row, int features) {
    store_sums<float>(out, ends, half, row, features);
  }
  static TWINATTN_DEVICE Run load(const float* row, int feature, int) {
    return *reinterpret_cast<const Run*>(row + feature);
  }
  static TWINATTN_DEVICE void unpack(const Run& run, float* values) {
#pragma unroll
    for (int e = 0; e < 8; ++e) values[e] = run.at[e];
  }
};

// Float16 numbers, and after them a power of two for each summer's columns. They are half the bytes, and have
// three more bits than the bfloat16 weights that made them.
struct CompactPartials {
  struct Run {
    uint4 pairs;
    float factor;
  };

  static TWINATTN_DEVICE void store(WideSums& out, const RowEnds& ends, int half, int row, int features) {
    constexpr int kMantissaBits = 23, kBias = 127, kLargestExponent = 14;
    auto power_of_two = [](int exponent) { return __int_as_float((exponent + kBias) << kMantissaBits); };
    float largest[2] = {}, inverse[2];
#pragma unroll
    for (int e = 0; e < kSumColumns / 2; ++e)
      largest[row_of(e)] = fmaxf(largest[row_of(e)], fmaxf(fabsf(out[0][e]), fabsf(out[1][e])));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      largest[r] = fmaxf(largest[r], __shfl_xor_sync(sm90::kAllLanes, largest[r], 1));
      largest[r] = fmaxf(largest[r], __shfl_xor_sync(sm90::kAllLanes, largest[r], 2));
      const int exponent =
          greater((__float_as_int(largest[r]) >> kMantissaBits) - kBias - kLargestExponent, 1 - kBias);
      if (float* target = static_cast<float*>(ends.target[row + 8 * r]))
        target[features / 2 + half] = power_of_two(exponent);
      inverse[r] = power_of_two(-exponent);
    }
    scale_sums(out, {inverse[0], inverse[1]});
    store_sums<gpu::Half>(out, ends, half, row, features);
  }
  static TWINATTN_DEVICE Run load(const float* row, int feature, int features) {
    return {*reinterpret_cast<const uint4*>(row + feature / 2),
            row[features / 2 + feature / (2 * kSumColumns)]};
  }
  static TWINATTN_DEVICE void unpack(const Run& run, float* values) {
    const uint32_t pairs[4] = {run.pairs.x, run.pairs.y, run.pairs.z, run.pairs.w};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float2 pair = sm90::unpack<gpu::Half>(pairs[e]);
      values[2 * e] = pair.x * run.factor, values[2 * e + 1] = pair.y * run.factor;
    }
  }
};

// A float16 result would show a second rounding.
template <class T>
using LatentPartials = std::conditional_t<std::is_same_v<T, gpu::Half>, FloatPartials, CompactPartials>;

}  // namespace twinattn::attention::hopper
