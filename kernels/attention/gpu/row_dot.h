#pragma once

#include "kernels/attention/params.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention::gpu_steps {

// Neighbouring lanes that share one row.
inline constexpr int kLanesPerRow = 8;

// dot(dout, out) of one row, in each of its lanes. The whole warp must call it; an inactive row gives 0.
template <class T>
TWINATTN_DEVICE float row_dot(const Params& p, const Gradients& g, int b, int token, int h, bool active) {
  constexpr int kWidth = 16 / sizeof(T);
  using Vector = gpu::Pack<T, kWidth>;
  float dot = 0;
  if (active) {
    const auto* out = reinterpret_cast<const Vector*>(p.out.row<T>(b, token, h));
    const auto* dout = reinterpret_cast<const Vector*>(g.dout.row<T>(b, token, h));
#pragma unroll 2
    for (int index = threadIdx.x % kLanesPerRow; index < p.value_size / kWidth; index += kLanesPerRow) {
      const Vector x = out[index], y = dout[index];
#pragma unroll
      for (int e = 0; e < kWidth; ++e) dot += gpu::to_float(x.at[e]) * gpu::to_float(y.at[e]);
    }
  }
  return gpu::warp_sum<kLanesPerRow>(dot);
}

}  // namespace twinattn::attention::gpu_steps
