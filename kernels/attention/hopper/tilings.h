#pragma once

#include "kernels/attention/params.h"

// Every tile choice of the Hopper kernels. A call runs in the smallest bucket that covers both head sizes.
namespace twinattn::attention::hopper {

template <int kD, int kDv, int kGroups, int kKeyCount, int kStageCount, bool kHoldsQueries,
          bool kRotates = true, bool kOverlaps = true>
struct ForwardTiling {
  static constexpr int kHeadSize = kD, kValueSize = kDv;
  static constexpr int kWarpgroups = kGroups;  // of 64 queries each
  static constexpr int kKeys = kKeyCount, kStages = kStageCount;
  // Spares shared memory's bandwidth and frees q's buffer early, where registers allow.
  static constexpr bool kQueriesInRegisters = kHoldsQueries;
  // See sm90::Turns and sm90::SchedulingFence.
  static constexpr bool kTakesTurns = kRotates, kFences = kOverlaps;
};

template <int kD, int kDv, int kRows, int kStageCount, int kHeld = 0, bool kRotates = true,
          bool kDqBeforeDk = false, bool kOverlaps = false>
struct BackwardTiling {
  static constexpr int kHeadSize = kD, kValueSize = kDv;
  static constexpr int kStreamed = kRows, kStages = kStageCount;
  // 1 keeps the held v or dout in registers, and 2 the held k or q as well.
  static constexpr int kHeldInRegisters = kHeld;
  static constexpr bool kTakesTurns = kRotates, kDqFirst = kDqBeforeDk, kFences = kOverlaps;
};

// Forward, Full serves calls with no window or causal mask, Banded the others, and Short any call for which
// their tiles would be mostly padding. Backward, each name is a pass of `Computes`. The sizes are bounded by
// registers and 227 KB of shared memory, and the general kernels keep registers spare for the bias. Within
// those bounds, the choices have not been timed against each other.
// clang-format off
template <int kHeadSize, bool kGeneral> struct Bucket;

template <> struct Bucket<64, false> {
  using Full   = ForwardTiling<64, 64, 3, 128, 4, false>;
  using Banded = Full;
  using Short  = ForwardTiling<64, 64, 2, 128, 4, true>;
  using All    = BackwardTiling<64, 64, 128, 2>;
  using DkDv   = BackwardTiling<64, 64, 128, 4>;
  using Dq     = BackwardTiling<64, 64, 128, 4, 2>;
};
template <> struct Bucket<96, false> {
  using Full   = ForwardTiling<96, 96, 2, 128, 3, true>;
  using Banded = Full;
  using Short  = ForwardTiling<96, 96, 2, 128, 3, true>;
  using All    = BackwardTiling<96, 96, 80, 2>;
};
template <> struct Bucket<128, false> {
  using Full   = ForwardTiling<128, 128, 2, 128, 2, true>;
  using Banded = Full;
  using Short  = ForwardTiling<128, 128, 2, 128, 2, true>;
  using All    = BackwardTiling<128, 128, 80, 2>;
  using DkDv   = BackwardTiling<128, 128, 80, 3>;
  using Dq     = BackwardTiling<128, 128, 128, 2>;
};
template <> struct Bucket<192, false> {
  using Full   = ForwardTiling<192, 128, 2, 128, 2, false>;
  using Banded = Full;
  using Short  = Full;
  using DkDv   = BackwardTiling<192, 128, 48, 4>;
  using Dq     = BackwardTiling<192, 128, 96, 2>;
};
template <> struct Bucket<256, false> {
  using Full   = ForwardTiling<256, 256, 2, 80, 2, false>;
  using Banded = Full;
  using Short  = Full;
  using Dk     = BackwardTiling<256, 256, 48, 2>;
  using Dv     = BackwardTiling<256, 256, 48, 3>;
  using Dq     = BackwardTiling<256, 256, 48, 2>;
};

template <> struct Bucket<64, true> {
  using Full   = ForwardTiling<64, 64, 2, 128, 4, false>;
  using Banded = Full;
  using Short  = Full;
  using All    = BackwardTiling<64, 64, 96, 3>;
  using DkDv   = BackwardTiling<64, 64, 96, 4>;
  using Dq     = BackwardTiling<64, 64, 96, 4>;
};
template <> struct Bucket<128, true> {
  using Full   = ForwardTiling<128, 128, 2, 96, 3, false>;
  using Banded = Full;
  using Short  = Full;
  using All    = BackwardTiling<128, 128, 64, 2>;
  using DkDv   = BackwardTiling<128, 128, 64, 4>;
  using Dq     = BackwardTiling<128, 128, 96, 3>;
};
template <> struct Bucket<256, true> {
  using Full   = ForwardTiling<256, 256, 2, 64, 2, false>;
  using Banded = Full;
  using Short  = Full;
  using Dk     = BackwardTiling<256, 256, 48, 2>;
  using Dv     = BackwardTiling<256, 256, 48, 3>;
  using Dq     = BackwardTiling<256, 256, 48, 2>;
};
// clang-format on

template <int kValue>
using HeadSize = std::integral_constant<int, kValue>;

// Calls run(HeadSize<N>{}). Only the common kernels are also built for the sizes in between.
template <bool kInBetween, class Run>
void with_bucket(const Params& p, Run run) {
  const int widest = greater(p.head_size, p.value_size);
  if constexpr (kInBetween) {
    if (widest > 64 && widest <= 96) return run(HeadSize<96>{});
    if (widest > 128 && p.head_size <= 192 && p.value_size <= 128) return run(HeadSize<192>{});
  }
  widest <= 64 ? run(HeadSize<64>{}) : widest <= 128 ? run(HeadSize<128>{}) : run(HeadSize<256>{});
}

}  // namespace twinattn::attention::hopper
