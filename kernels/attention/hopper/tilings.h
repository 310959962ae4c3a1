#pragma once

#include "kernels/attention/params.h"

// Every tile choice of the Hopper kernels. A call runs in the smallest bucket that covers both head sizes.
namespace twinattn::attention::hopper {

// How a kernel orders its work.
enum Option : unsigned {
  kTurns = 1,  // see sm90::Turns; the forward kernels always take them
  kFence = 2,  // see sm90::SchedulingFence; it would cost the forward kernels up to 8%
  // Spares shared memory's bandwidth. Forward that is q, and in the pass for dq it is q and dout.
  kHeldInRegisters = 4,
  // dq's product goes before dk's, and is added to global memory from registers while dk's runs.
  kEarlyDq = 8,
};

template <int kD, int kDv, int kGroups, int kKeyCount, int kStageCount, unsigned kOptions>
struct ForwardTiling {
  static constexpr int kHeadSize = kD, kValueSize = kDv;
  static constexpr int kWarpgroups = kGroups;  // of 64 queries each
  static constexpr int kKeys = kKeyCount, kStages = kStageCount;
  static constexpr bool kQueriesInRegisters = kOptions & kHeldInRegisters;
};

template <int kD, int kDv, int kRows, int kStageCount, unsigned kOptions>
struct BackwardTiling {
  static constexpr int kHeadSize = kD, kValueSize = kDv;
  static constexpr int kStreamed = kRows, kStages = kStageCount;
  static constexpr bool kTakesTurns = kOptions & kTurns, kFences = kOptions & kFence;
  static constexpr bool kHoldsInRegisters = kOptions & kHeldInRegisters, kDqFirst = kOptions & kEarlyDq;
};

// Forward, Short serves the calls for which Long's tiles would be mostly padding. Backward, each name is a
// pass of `Computes`. Registers and 227 KB of shared memory bound the sizes. A comment gives what a choice
// gained on an H200.
// clang-format off
template <int kHeadSize, bool kGeneral> struct Bucket;

template <> struct Bucket<64, false> {
  // Turns: 9%. Two warpgroups on 192 keys lose 4%, and a polynomial exponential 2%.
  using Long  = ForwardTiling<64, 64, 3, 128, 4, 0>;
  using Short = ForwardTiling<64, 64, 2, 128, 4, kHeldInRegisters>;
  using All   = BackwardTiling<64, 64, 128, 2, kEarlyDq>;  // 2% over turns and a staged dq
  using DkDv  = BackwardTiling<64, 64, 128, 4, kFence>;    // 2% over turns
  using Dq    = BackwardTiling<64, 64, 128, 4, kTurns | kHeldInRegisters>;
};
template <> struct Bucket<96, false> {
  using Long  = ForwardTiling<96, 96, 2, 128, 3, kHeldInRegisters>;
  using Short = Long;
  using All   = BackwardTiling<96, 96, 80, 2, 0>;
};
template <> struct Bucket<128, false> {
  // Tiles of 160 or 176 keys gain nothing.
  using Long  = ForwardTiling<128, 128, 2, 128, 2, kHeldInRegisters>;
  using Short = Long;
  using All   = BackwardTiling<128, 128, 80, 2, kEarlyDq>;  // 2% over turns and a staged dq
  using DkDv  = BackwardTiling<128, 128, 80, 3, kTurns>;
  using Dq    = BackwardTiling<128, 128, 128, 2, kTurns>;
};
template <> struct Bucket<192, false> {
  using Long  = ForwardTiling<192, 128, 2, 128, 2, 0>;
  using Short = Long;
  using DkDv  = BackwardTiling<192, 128, 48, 4, kTurns>;
  using Dq    = BackwardTiling<192, 128, 96, 2, kTurns>;
};
template <> struct Bucket<256, false> {
  using Long  = ForwardTiling<256, 256, 2, 80, 2, 0>;
  using Short = Long;
  using Dk    = BackwardTiling<256, 256, 48, 2, kTurns>;
  using Dv    = BackwardTiling<256, 256, 48, 3, kTurns>;
  using Dq    = BackwardTiling<256, 256, 48, 2, kTurns>;
};

// The general kernels keep registers and shared memory for the bias.
template <> struct Bucket<64, true> {
  using Long  = ForwardTiling<64, 64, 2, 128, 3, 0>;
  using Short = Long;
  using All   = BackwardTiling<64, 64, 96, 2, kTurns>;
  using DkDv  = BackwardTiling<64, 64, 96, 3, kTurns>;
  using Dq    = BackwardTiling<64, 64, 96, 4, kTurns>;
};
template <> struct Bucket<128, true> {
  using Long  = ForwardTiling<128, 128, 2, 96, 2, 0>;
  using Short = Long;
  using All   = BackwardTiling<128, 128, 64, 2, kTurns>;
  using DkDv  = BackwardTiling<128, 128, 64, 3, kTurns>;
  using Dq    = BackwardTiling<128, 128, 96, 2, kTurns>;
};
template <> struct Bucket<256, true> {
  using Long  = ForwardTiling<256, 256, 2, 64, 2, 0>;
  using Short = Long;
  using Dk    = BackwardTiling<256, 256, 48, 2, kTurns>;
  using Dv    = BackwardTiling<256, 256, 48, 3, kTurns>;
  using Dq    = BackwardTiling<256, 256, 48, 2, kTurns>;
};
// clang-format on

// Up to this many keys, clearing and rounding a float32 dq costs more than computing the scores twice.
// Two passes gain about 20% at head size 128, and up to 20% at 64.
inline constexpr int kFewKeys = 384;

// The cached kernel's stages with 16 rows. More bytes in flight let the heads drift apart, and on an H100
// pages of 16 then read up to 3% slower.
constexpr int decoding_stages(int head_size) { return head_size == 64 ? 6 : head_size == 128 ? 3 : 2; }

// With 64 rows. At head size 128, one block of 4 reads a cache 2% faster than two blocks of 3,
// but with many rows the second block hides the softmax.
constexpr int cache_stages(int head_size, bool few_rows) {
  return head_size == 64 ? 6 : head_size == 128 && few_rows ? 4 : 3;
}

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
