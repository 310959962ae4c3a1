#pragma once

#include "kernels/attention/hopper/bias_ring.h"
#include "kernels/attention/hopper/item_ring.h"
#include "kernels/attention/hopper/row_terms.h"
#include "kernels/attention/hopper/stored_ds.h"
#include "kernels/attention/hopper/tilings.h"

// What the producer and the consumers of a backward pass share. A block holds a tile of one side, (k, v) or
// (q, dout), and keeps their gradients in registers while the other side streams past.
namespace twinattn::attention::hopper {

// The gradients that a pass computes. `all` holds keys and adds its share of dq to global memory, in an order
// that varies. The others own what they write, so they are deterministic.
enum class Computes { all, dk_dv, dq };

struct BackwardArguments {
  TokenMap q, k, v, dout;
  TokenMap dk, dv;  // where TMA stores them
  Params p;
  Gradients g;  // with a head for each part of an item
  Schedule schedule;
  TileMap tile_map;
  QueryTiles query_tiles;
  BackwardSplit split;
  MatrixMap bias;
  StoredDs stored_ds;

  TWINATTN_DEVICE int group_of(const Item& item) const { return item.b * p.kv_heads + item.head; }
};

// Goes with a warpgroup's share of dq to the warp that adds it up.
struct DqNote {
  static constexpr int kGoesOn = -1, kStop = -2;

  float* tile;  // null past the sequence's end
  int ends;     // the item's group, with the last of all its shares; else one of the above
};

template <class T, class TilingType, Computes kComputes, bool kIsGeneral>
struct BackwardBlock {
  using Element = T;
  using Tiling = TilingType;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kHoldsKeys = kComputes != Computes::dq, kAddsDq = kComputes == Computes::all;
  static constexpr bool kMayStoreDs = kComputes == Computes::dk_dv, kPaired = Tiling::kIsPaired;
  static constexpr bool kMayKeepDq = kAddsDq && !kGeneral;
  static constexpr Axis kHeld = kHoldsKeys ? Axis::keys : Axis::queries;
  static constexpr int kHeadSize = Tiling::kHeadSize, kValueSize = Tiling::kValueSize;
  static constexpr int kHeldRows = Tiling::kHeld, kStreamedRows = Tiling::kStreamed,
                       kStages = Tiling::kStages;
  static constexpr int kQueries = kHoldsKeys ? kStreamedRows : kHeldRows,
                       kKeys = kHoldsKeys ? kHeldRows : kStreamedRows;
  static constexpr int kQueryStages = kHoldsKeys ? kStages : 1, kKeyStages = kHoldsKeys ? 1 : kStages;
  static constexpr int kConsumerWarps = 8, kThreads = 3 * sm90::kWarpgroupThreads;
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  // The warpgroups split dq transposed by features, or by queries when there are at most 64 features.
  static constexpr int kDqQueries = kHeadSize <= 64 ? kQueries / 2 : kQueries;
  static_assert(!kAddsDq || kHeadSize <= 128, "each warpgroup's product for dq covers 64 features");
  static_assert(!kAddsDq || kDqQueries % 16 == 0, "a warpgroup's share of dS starts on a swizzle pattern");
  static_assert(kStreamedRows % sm90::kProductDepth<T> == 0,
                "the streamed rows are summed in whole instructions");

  // The product for dq reads 64 features of the keys, however few there are.
  static constexpr int kKeyPanel = kAddsDq && kHeadSize < 64 ? 64 : Tiling::panel(kHeadSize);
  using QTile = sm90::Tile<T, kQueries, kHeadSize, Tiling::panel(kHeadSize)>;
  using DoutTile = sm90::Tile<T, kQueries, kValueSize, Tiling::panel(kValueSize)>;
  using KTile = sm90::Tile<T, kKeys, kHeadSize, kKeyPanel>;
  using VTile = sm90::Tile<T, kKeys, kValueSize, Tiling::panel(kValueSize)>;
  using DsTile = sm90::Tile<T, kQueries, kKeys>;
  using GradientTile = sm90::Tile<T, 16, kHeadSize, Tiling::panel(kHeadSize)>;  // a warp's dk or dv
  using DqShare = float4[kDqQueries / 8][32];                                   // a warp's
  // The plain kernels store dk and dv by TMA. Where they have room, that is through tiles of their own.
  static constexpr int kSmallMembers = 3072;  // bytes, for all that is not a tile
  static constexpr int kRoom = sm90::kSharedBytes - kSmallMembers -
                               kStages * (QTile::kBytes + DoutTile::kBytes) - KTile::kBytes - VTile::kBytes -
                               (kAddsDq ? 2 * DsTile::kBytes + kConsumerWarps * int(sizeof(DqShare)) : 0);
  static constexpr bool kHasRoom = kRoom >= kConsumerWarps * GradientTile::kBytes;
  static constexpr bool kStoresByTma =
      kHoldsKeys && !kGeneral && kHeadSize == kValueSize && kHeadSize <= 128 && (kAddsDq || kHasRoom);
  // The single pass borrows memory the size of a share of dq, and if that is too little, a stage too.
  static constexpr bool kSharesHoldBoth = kAddsDq && sizeof(DqShare) >= 2 * sizeof(GradientTile);
  static constexpr bool kOwnsStaging = kStoresByTma && kHasRoom && !kSharesHoldBoth;
  static constexpr bool kBorrowsStage = kStoresByTma && !kHasRoom && !kSharesHoldBoth;
  using Scores = ScoreTile<T, kHeld, kStreamedRows>;
  using Bias = BiasRing<T, kHeld, kHeldRows, kStreamedRows, kGeneral && kHeadSize <= 128 ? kStages : 0>;
  template <bool kPresent, class Member>
  using Optional = std::conditional_t<kPresent, Member, char>;

  struct PassItem : Item {
    Range seen, heads;  // the rows and the query heads that stream past
    int kv_head;
    bool is_long;
    int first_tile;  // of its sequence, in QueryTiles
    Optional<kMayStoreDs, StoredDs::Strip> strips[kHeldRows / StoredDs::kStripKeys];
  };

  struct StepNote {
    Step step;
    HeadTerms head;
    union {
      float* dq;
      StoredDs::Chunk* ds;  // of the head
    };
  };

  QTile q[kQueryStages];
  DoutTile dout[kQueryStages];
  KTile k[kKeyStages];
  VTile v[kKeyStages];
  Optional<kAddsDq, DsTile> ds[2];
  Optional<kAddsDq, DqShare> dq[kConsumerWarps];
  union {
    Bias bias;
    Optional<kOwnsStaging, GradientTile> staging[kConsumerWarps];
  };
  Optional<kPaired, float4[kQueries / 8][32]> factors[kConsumerWarps / 2];  // from DvConsumer to DkConsumer
  Optional<kHoldsKeys, RowTerms<kStreamedRows>> terms[kStages];
  sm90::Pipe<1> held_pipe, factor_pipe;
  sm90::Pipe<1> v_pipe;  // the single pass is done with v long before k, which then has `held_pipe` to itself
  // For the operands of the scores and of dP. Unless dq is late, the first releases both.
  sm90::Pipe<kStages> pipe, dp_pipe;
  sm90::Barrier ds_stored[2];
  sm90::Pipe<1> cleared_pipe;  // tells the warp that adds up dq that an item's is clear
  StepNote notes[kStages];
  sm90::Pipe<2> dq_pipe;  // a stage for each warpgroup
  DqNote dq_notes[2];
  sm90::SchedulingFence fence;
  ItemRing<PassItem> items;
  HeadTerms streamed_head;
  Scaling scaling;
  Optional<kMayKeepDq, uint32_t[32]> sink;  // for sm90::prefetch_sector
  int wanted_tiles;                         // of dq, which keepers should now clear
  int ending;                               // the block has no further item
};

}  // namespace twinattn::attention::hopper
