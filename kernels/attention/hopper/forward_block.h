#pragma once

#include "kernels/attention/hopper/bias_ring.h"
#include "kernels/attention/hopper/item_ring.h"
#include "kernels/attention/hopper/key_source.h"
#include "kernels/attention/hopper/scaling.h"

// What the producer and the consumers of the forward main loop share.
namespace twinattn::attention::hopper {

struct ForwardArguments {
  TokenMap q, out;
  KeySource keys;
  Params p;
  Schedule schedule;
  TileMap tile_map;
  SplitKv split;
  MatrixMap bias;
  GatheredKeys gathered;
  bool read_once;  // so that the keys need not stay in L2, which reads 10% faster
  // These two are the plain kernels'.
  bool gathers_queries;  // row by row, and not by TMA
  bool plans_early;      // nothing on the device decides the first item, so it is found before the wait

  TWINATTN_HOST_DEVICE const RowLayout& rows() const { return schedule.tiles.rows; }
};

template <class T, class TilingType, bool kIsGeneral>
struct ForwardBlock {
  using Element = T;
  using Tiling = TilingType;
  static constexpr bool kGeneral = kIsGeneral, kIsPlain = !kGeneral && !Tiling::kIsIrregular;
  static constexpr int kWarpgroups = Tiling::kWarpgroups, kStages = Tiling::kStages;
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = Tiling::kKeys;
  static constexpr int kThreads = (kWarpgroups + 1) * sm90::kWarpgroupThreads;
  static constexpr bool kGathersKeys = Tiling::kIsIrregular && !Tiling::kIsLean;
  static constexpr int kProducerRegisters = kGathersKeys       ? 56
                                            : kWarpgroups == 2 ? 40
                                                               : 32,
                       kConsumerRegisters = kGathersKeys       ? 224
                                            : kWarpgroups == 2 ? 232
                                                               : 160;
  static_assert(kProducerRegisters + kWarpgroups * kConsumerRegisters <= 512,
                "one block fills the registers");
  static_assert(kStages >= 2, "a step reads one tile's keys and the tile before's values");
  static_assert(kKeys % sm90::kProductDepth<T> == 0, "the weights are summed in whole instructions");

  using QTile = sm90::Tile<T, 64, Tiling::kHeadSize, Tiling::panel(Tiling::kHeadSize)>;
  using KTile = sm90::Tile<T, kKeys, Tiling::kHeadSize, QTile::kPanelWidth>;
  using VTile = sm90::Tile<T, kKeys, Tiling::kValueSize, Tiling::panel(Tiling::kValueSize)>;
  using OutTile = sm90::Tile<T, 16, Tiling::kValueSize, VTile::kPanelWidth>;
  using Bias = BiasRing<T, Axis::queries, kQueries, kKeys, kGeneral ? kStages : 0>;

  static constexpr int kInputBytes = kWarpgroups * QTile::kBytes + kStages * (KTile::kBytes + VTile::kBytes);
  static constexpr bool kStagesOutput =
      kInputBytes + 4 * kWarpgroups * OutTile::kBytes + 2048 <= sm90::kSharedBytes;

  // A bad page clears its sequence's `valid`. `part` is negative where the keys are not split.
  struct RowItem : Item {
    Slab slabs[kWarpgroups];
    Range seen;
    int first_seen;  // an irregular item's tiles start before it
    int kv_head;
    bool is_long;
    HeadTerms terms;
    float k_scale, v_scale;  // of an FP8 cache
  };

  QTile q[kWarpgroups];
  KTile k[kStages];
  VTile v[kStages];
  std::conditional_t<kStagesOutput, OutTile, char> out[4 * kWarpgroups];
  Bias bias;
  sm90::Pipe<1> q_pipe[kWarpgroups];
  sm90::Pipe<kStages> k_pipe, v_pipe;
  Step steps[kStages];
  ItemRing<RowItem> items;
  Scaling scaling;
};

}  // namespace twinattn::attention::hopper
