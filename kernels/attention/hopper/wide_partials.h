#pragma once

#include "kernels/attention/hopper/wide_summer.h"

// How the rows of a piece that is not a whole unit go through memory. Either kind has `features` floats for a
// row. The merge reads a Run of 8 features at a time, and does not touch it until it has read several.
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

}  // namespace twinattn::attention::hopper
