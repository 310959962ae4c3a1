#pragma once

#include "kernels/attention/hopper/forward_block.h"
#include "kernels/attention/hopper/fp8_operands.h"
#include "kernels/attention/hopper/fp8_totals.h"
#include "kernels/attention/hopper/tilings.h"

// What the producer and the consumers of the forward main loop share, when the products are in E4M3.
namespace twinattn::attention::hopper {

struct Fp8Arguments : ForwardArguments {
  TokenMap k;
  Fp8Operands operands;
};

// At head size 128, three warpgroups or q in registers would leave none for the totals. At 256, steps of 64
// keys lose 7 to 10%.
template <int kWidth>
using Fp8Tiling = ForwardTiling<kWidth, kWidth, kWidth == 64 ? 3 : 2, fp8::kBlockTokens,
                                kWidth == 64    ? 4
                                : kWidth == 128 ? 3
                                                : 2,
                                0>;

// T is the output's type.
template <class T, int kWidth>
struct Fp8Block {
  using Element = T;
  using Tiling = Fp8Tiling<kWidth>;
  static constexpr bool kGeneral = false;
  static constexpr int kWarpgroups = Tiling::kWarpgroups, kStages = Tiling::kStages;
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = Tiling::kKeys;
  static constexpr int kThreads = (kWarpgroups + 1) * sm90::kWarpgroupThreads;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 24 : 32,
                       kConsumerRegisters = kWarpgroups == 2 ? 240 : 160;
  static constexpr bool kStagesOutput = kWidth < fp8::kMostWidth;

  using QTile = sm90::Tile<sm90::Float8, 64, kWidth>;
  using KTile = sm90::Tile<sm90::Float8, kKeys, kWidth>;
  using VTile = Fp8ValueTile<kWidth>;
  using OutTile = sm90::Tile<T, 16, kWidth>;

  struct RowItem : Item {
    Slab slabs[kWarpgroups];
    Range seen;
    int kv_head;
    bool is_long;
    float score_scale, v_scale;  // the call's and the head's
    const float* q_scales;       // the head's, from the sequence's first query on; null if they are all 1
    int64_t first_block;         // of the head's keys

    TWINATTN_DEVICE float query_unit(const Params& p, int i) const {
      return q_scales && i < sequence.q_length ? score_scale * q_scales[int64_t(i) * p.heads] : score_scale;
    }
  };

  QTile q[kWarpgroups];
  KTile k[kStages];
  VTile v[kStages];
  std::conditional_t<kStagesOutput, OutTile, char> out[4 * kWarpgroups];
  typename Fp8Totals<kWidth>::Storage totals[4 * kWarpgroups];
  sm90::Pipe<1> q_pipe[kWarpgroups];
  sm90::Pipe<kStages> k_pipe, v_pipe;
  Fp8Step steps[kStages];
  ItemRing<RowItem> items;
};

// TMA moves the bytes of q and k in pairs, so their maps are those of a 16-bit type.
template <class Tile>
using PairTile = sm90::Tile<uint16_t, Tile::kRows, Tile::kColumns / 2>;

template <class Tile>
TWINATTN_DEVICE PairTile<Tile>& in_pairs(Tile& tile) {
  return reinterpret_cast<PairTile<Tile>&>(tile);
}

}  // namespace twinattn::attention::hopper
