#pragma once

#include <cfloat>

#include "kernels/gpu/numeric.h"
#include "kernels/softmax/portable/plan.h"

namespace twinattn::softmax {

// What some elements of a row come to. Going forward, `sum` adds exp2((score - peak) * rate); going backward
// it is a plain sum. The peak of no elements is finite, so that -inf minus it is not NaN.
struct alignas(8) Summary {
  float peak, sum;
};

inline constexpr float kNoPeak = -FLT_MAX;

// The summaries of a row that is read twice.
struct Published {
  Summary* parts;
  Summary* rows;
};

template <bool HasPeak>
struct Merger {
  float rate;

  // What turns weights relative to one peak into weights relative to a higher one.
  TWINATTN_DEVICE float decay(float from, float to) const {
    return HasPeak ? gpu::fast_exp2((from - to) * rate) : 1;
  }

  // Over aligned groups of `lanes`, a power of two or at least a warp.
  TWINATTN_DEVICE Summary across_lanes(Summary own, int lanes) const {
    Summary all = own;
#pragma unroll
    for (int distance = 1; HasPeak && distance < gpu::kWarpSize; distance *= 2) {
      if (distance < lanes) all.peak = fmaxf(all.peak, gpu::shuffle_xor(all.peak, distance));
    }
    all.sum *= decay(own.peak, all.peak);
#pragma unroll
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      if (distance < lanes) all.sum += gpu::shuffle_xor(all.sum, distance);
    }
    return all;
  }

  // By a whole warp.
  TWINATTN_DEVICE Summary across_list(const Summary* list, int count) const {
    Summary own{kNoPeak, 0};
#pragma unroll 1
    for (int i = gpu::lane_index(); i < count; i += gpu::kWarpSize) {
      const Summary next = list[i];
      const float peak = fmaxf(own.peak, next.peak);
      own = {peak, own.sum * decay(own.peak, peak) + next.sum * decay(next.peak, peak)};
    }
    return across_lanes(own, gpu::kWarpSize);
  }

  // Over the block or the cluster, as the plan says.
  TWINATTN_DEVICE Summary across_threads(Summary own, const Plan& plan, int part,
                                         cluster::Mailbox& mailbox) const {
    __shared__ Summary of_warps[cluster::kMaxBlocks * kMaxThreads / gpu::kWarpSize];
    if (plan.exchange == Exchange::warp) return across_lanes(own, plan.lanes);

    const Summary of_warp = across_lanes(own, gpu::kWarpSize);
    int warps = unsigned(plan.lanes) / gpu::kWarpSize;
    if (plan.exchange == Exchange::cluster) {
      Summary* slot = of_warps + part * warps + gpu::warp_index();
      warps *= plan.parts;
      mailbox.exchange(slot, of_warp.peak, of_warp.sum, plan.parts, warps);
    } else {
      if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = of_warp;
      __syncthreads();
    }
    return across_list(of_warps, warps);
  }
};

}  // namespace twinattn::softmax
