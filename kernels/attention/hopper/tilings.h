#pragma once

#include <tuple>

#include "kernels/attention/params.h"

// Every tile choice of the Hopper kernels. Registers and 227 KB of shared memory bound the sizes, and a
// comment gives what a choice gained.
namespace twinattn::attention::hopper {

// The forms of the forward main loop. The plain one has range masks, a softcap and sinks. The irregular one
// adds gathered keys, FP8 caches, draft masks, batch invariance and block masks that hide whole tiles. The
// general one adds all that changes or hides single scores.
enum class ForwardKind { plain, irregular, general };

// How a kernel orders its work.
enum Option : unsigned {
  kPingPong = 1,  // see sm90::PingPong; the forward kernels always do
  kFence = 2,     // see sm90::SchedulingFence; it would cost the forward kernels up to 8%
  // Spares shared memory's bandwidth. Forward that is q, and in the pass for dq it is q and dout.
  kHeldInRegisters = 4,
  // Pads a tile to whole panels of 128 bytes, which TMA fills with fewer requests than those of 64.
  kWidePanels = 8,
  kIrregular = 16,  // see ForwardKind; backward, it only skips the tiles that a block mask hides
  // Where dk and dv do not fit one warpgroup's registers, two hold the same 64 keys and compute one each.
  kPaired = 32,
  // See SinglePassConsumer. The general kernels and head size 32 gain nothing from it.
  kLateDq = 64,
  // An irregular kernel for drafts and batch invariance alone. With no code to gather, convert, softcap or
  // skip tiles, it has the plain kernels' registers, and is 6% faster.
  kLean = 128,
};

template <int kD, int kDv, unsigned kOptions = 0>
struct HeadSizes {
  static constexpr int kHeadSize = kD, kValueSize = kDv;

  static constexpr bool covers(const Params& p) { return p.head_size <= kD && p.value_size <= kDv; }
  static constexpr int panel(int columns) { return columns % 64 == 0 || kOptions & kWidePanels ? 64 : 32; }
};

template <int kD, int kDv, int kGroups, int kKeyCount, int kStageCount, unsigned kOptions>
struct ForwardTiling : HeadSizes<kD, kDv, kOptions> {
  static constexpr int kWarpgroups = kGroups;  // of 64 queries each
  static constexpr int kKeys = kKeyCount, kStages = kStageCount;
  static constexpr bool kQueriesInRegisters = kOptions & kHeldInRegisters,
                        kIsIrregular = kOptions & kIrregular, kIsLean = kOptions & kLean;
};

inline constexpr int kBackwardHeldRows = 128;

template <int kD, int kDv, int kRows, int kStageCount, unsigned kOptions>
struct BackwardTiling : HeadSizes<kD, kDv, kOptions> {
  static constexpr bool kIsPaired = kOptions & kPaired, kDelaysDq = kOptions & kLateDq;
  static constexpr int kHeld = kIsPaired ? 64 : kBackwardHeldRows, kStreamed = kRows, kStages = kStageCount;
  static constexpr bool kPingPongs = kOptions & kPingPong, kFences = kOptions & kFence;
  static constexpr bool kHoldsInRegisters = kOptions & kHeldInRegisters, kIsIrregular = kOptions & kIrregular;
};

template <int kD, int kKeyCount, int kRegisterCount>
struct WarpDecodeTiling : HeadSizes<kD, kD> {
  static constexpr int kKeys = kKeyCount, kRegisters = kRegisterCount;
};

// Entries with head sizes, from the narrowest up.
template <class... Entries>
struct Table {
  // Calls use(entry, index) until it returns true.
  template <class Use>
  static void find(Use use) {
    int index = 0;
    (void)(use(Entries{}, index++) || ...);
  }
  template <class Use>
  static void with(int wanted, Use use) {
    find([&](auto entry, int index) { return index == wanted && (use(entry), true); });
  }
  static int first_covering(const Params& p) {
    int first = 0;
    find([&](auto entry, int index) { return first = index, entry.covers(p); });
    return first;
  }
};

// clang-format off
using PlainForward = Table<
    ForwardTiling< 32,  32, 3, 128, 4, 0>,
    // Ping-pong: 9%. Two warpgroups on 192 keys lose 4%, and a polynomial exponential 2%.
    ForwardTiling< 64,  64, 3, 128, 4, 0>,
    ForwardTiling< 64,  64, 3,  96, 3, 0>,
    ForwardTiling< 64,  64, 2, 128, 4, kHeldInRegisters>,
    ForwardTiling< 80,  80, 3, 112, 2, kWidePanels>,
    ForwardTiling< 80,  80, 2, 128, 2, kHeldInRegisters | kWidePanels>,
    ForwardTiling< 96,  96, 3, 112, 3, 0>,
    ForwardTiling< 96,  96, 2, 128, 3, kHeldInRegisters>,
    ForwardTiling<112, 112, 2, 128, 2, kHeldInRegisters | kWidePanels>,
    // Tiles of 160 or 176 keys gain nothing.
    ForwardTiling<128, 128, 2, 128, 2, kHeldInRegisters>,
    ForwardTiling<192, 128, 2, 128, 2, 0>,
    ForwardTiling<160, 160, 2, 112, 2, kWidePanels>,  // 12% over narrow panels and 128 keys
    ForwardTiling<192, 192, 2, 112, 2, 0>,
    ForwardTiling<224, 224, 2,  80, 2, kWidePanels>,
    ForwardTiling<256, 256, 2,  80, 2, 0>>;

// The general kernels keep registers and shared memory for the bias.
using GeneralForward = Table<
    ForwardTiling< 64,  64, 2, 128, 3, 0>,
    ForwardTiling<128, 128, 2,  96, 2, 0>,
    ForwardTiling<256, 256, 2,  64, 2, 0>>;

// A head size has one count of keys in a tile, since a row's bits depend on it.
using IrregularForward = Table<
    ForwardTiling< 64,  64, 2, 128, 4, kIrregular | kHeldInRegisters>,
    ForwardTiling< 96,  96, 2, 128, 3, kIrregular>,
    ForwardTiling<128, 128, 2, 128, 2, kIrregular | kLean | kHeldInRegisters>,
    ForwardTiling<128, 128, 2, 128, 2, kIrregular>,  // q in registers would spill
    ForwardTiling<192, 128, 2, 128, 2, kIrregular>,
    ForwardTiling<256, 256, 2,  64, 2, kIrregular>>;

template <ForwardKind kKind>
using ForwardTilings = std::tuple_element_t<int(kKind), std::tuple<PlainForward, IrregularForward, GeneralForward>>;

// Backward, each name is a pass of `Computes`.
// Past this, dq's product no longer fits two warpgroups.
inline constexpr int kWidestOnePass = 128;

template <int kD, int kDv, bool kGeneral = false> struct Bucket;

template <> struct Bucket<32, 32> : HeadSizes<32, 32> {
  using All  = BackwardTiling<32, 32, 128, 2, kPingPong>;
  using DkDv = BackwardTiling<32, 32, 128, 4, kFence>;
  using Dq   = BackwardTiling<32, 32, 128, 4, kPingPong | kHeldInRegisters>;
};
template <> struct Bucket<64, 64> : HeadSizes<64, 64> {
  using All  = BackwardTiling<64, 64, 128, 2, kPingPong | kLateDq>;
  using DkDv = BackwardTiling<64, 64, 128, 4, kFence>;    // 2% over ping-pong
  using Dq   = BackwardTiling<64, 64, 128, 4, kPingPong | kHeldInRegisters>;
};
template <> struct Bucket<80, 80> : HeadSizes<80, 80> {
  using All  = BackwardTiling<80, 80,  80, 2, kPingPong | kLateDq | kWidePanels>;
  using AllShort = BackwardTiling<80, 80, 64, 2, kPingPong | kLateDq | kWidePanels>;
  using DkDv = BackwardTiling<80, 80,  96, 3, kPingPong | kWidePanels>;
  using Dq   = BackwardTiling<80, 80, 128, 2, kPingPong | kWidePanels>;
};
template <> struct Bucket<96, 96> : HeadSizes<96, 96> {
  using All  = BackwardTiling<96, 96,  80, 2, kPingPong | kLateDq | kWidePanels>;
  using AllShort = BackwardTiling<96, 96, 64, 2, kPingPong | kLateDq | kWidePanels>;
  using DkDv = BackwardTiling<96, 96,  96, 3, kPingPong | kWidePanels>;
  using Dq   = BackwardTiling<96, 96, 128, 2, kPingPong | kWidePanels>;
};
template <> struct Bucket<128, 128> : HeadSizes<128, 128> {
  using All  = BackwardTiling<128, 128,  80, 2, kPingPong | kLateDq>;  // starting dv before dS is known needs 64 rows, and loses 2%
  using AllShort = BackwardTiling<128, 128, 64, 2, kPingPong | kLateDq>;
  using DkDv = BackwardTiling<128, 128,  80, 3, kPingPong>;
  using Dq   = BackwardTiling<128, 128, 128, 2, kPingPong>;
};
template <> struct Bucket<192, 128> : HeadSizes<192, 128> {
  using DkDv = BackwardTiling<192, 128, 48, 4, kPingPong>;  // up to 6% over pairs
  using Dq   = BackwardTiling<192, 128, 96, 2, kPingPong>;
};
template <> struct Bucket<160, 160> : HeadSizes<160, 160> {
  using DkDv = BackwardTiling<160, 160, 48, 3, kPingPong | kWidePanels>;
  using Dq   = BackwardTiling<160, 160, 80, 2, kPingPong | kWidePanels>;
};
template <> struct Bucket<192, 192> : HeadSizes<192, 192> {
  using DkDv = BackwardTiling<192, 192, 64, 3, kPaired>;
  using Dq   = BackwardTiling<192, 192, 80, 2, kPingPong>;
};
template <> struct Bucket<224, 224> : HeadSizes<224, 224> {
  using DkDv = BackwardTiling<224, 224, 64, 2, kPaired | kWidePanels>;
  using Dq   = BackwardTiling<224, 224, 48, 2, kPingPong | kWidePanels>;
};
template <> struct Bucket<256, 256> : HeadSizes<256, 256> {
  using DkDv = BackwardTiling<256, 256, 64, 2, kPaired>;  // 5% over three stages of 48 rows
  using Dq   = BackwardTiling<256, 256, 48, 2, kPingPong>;
};

template <> struct Bucket<64, 64, true> : HeadSizes<64, 64> {
  using All  = BackwardTiling<64, 64, 96, 2, kPingPong>;
  using DkDv = BackwardTiling<64, 64, 96, 3, kPingPong>;
  using Dq   = BackwardTiling<64, 64, 96, 4, kPingPong>;
};
template <> struct Bucket<128, 128, true> : HeadSizes<128, 128> {
  using All  = BackwardTiling<128, 128, 64, 2, kPingPong>;
  using DkDv = BackwardTiling<128, 128, 64, 3, kPingPong>;
  using Dq   = BackwardTiling<128, 128, 96, 2, kPingPong>;
};

// Steps of 80 rows fit neither the usual lengths nor a diagonal, which costs a short sequence up to a sixth.
template <class Bucket, class = void> inline constexpr bool kHasShortSteps = false;
template <class Bucket> inline constexpr bool kHasShortSteps<Bucket, std::void_t<typename Bucket::AllShort>> = true;

// The one pass with the plain arithmetic, for a block mask that keeps or hides whole tiles.
using WholeBlocksAll = BackwardTiling<128, 128, 64, 2, kPingPong | kIrregular>;

template <bool kGeneral>
using BackwardBuckets = std::conditional_t<kGeneral,
    Table<Bucket<64, 64, true>, Bucket<128, 128, true>, Bucket<256, 256>>,
    Table<Bucket<32, 32>, Bucket<64, 64>, Bucket<80, 80>, Bucket<96, 96>, Bucket<128, 128>, Bucket<192, 128>,
          Bucket<160, 160>, Bucket<192, 192>, Bucket<224, 224>, Bucket<256, 256>>>;

// For the decoding kernel and the bias's gradient, which wait for memory more than for the tensor cores.
using CoarseSizes = Table<HeadSizes<64, 64>, HeadSizes<128, 128>, HeadSizes<256, 256>>;

// A warp's tiles of keys and values take up to 17 KB, so that a multiprocessor holds eight warps or more.
using WarpDecodeTilings = Table<
    WarpDecodeTiling< 32, 64, 128>,
    WarpDecodeTiling< 64, 32,  96>,
    WarpDecodeTiling<128, 32, 168>,
    WarpDecodeTiling<256, 16, 200>>;
// clang-format on

// The decoding kernel's stages. With 16 rows, more bytes in flight let the heads drift apart, and pages of 16
// then read up to 3% slower. With 64 rows at head size 128, one block of 4 reads 2% faster than two of 3.
constexpr int decoding_stages(int head_size, int rows) {
  return head_size == 64 ? 6 : (head_size == 128 ? 3 : 2) + (rows == 64);
}

// Up to head size 128 two blocks fit a multiprocessor, so that one converts while the other waits.
inline constexpr int kFp8DecodingStages = 4;
// At head size 64, tiles of 64 keys are bound by their instructions, and read 4% slower.
constexpr int fp8_decoding_keys(int head_size) { return head_size == 64 ? 128 : 64; }

}  // namespace twinattn::attention::hopper
