#pragma once

#include "kernels/attention/hopper/matrix_map.h"
#include "kernels/attention/hopper/steps.h"

namespace twinattn::attention::hopper {

// Tiles of the bias in shared memory, one for each streamed tile in flight. Where the map is absent the ring
// stays empty, and ScoreTile reads the bias from global memory.
template <class T, Axis kHeld, int kHeldRows, int kStreamedRows, int kStages>
struct BiasRing {
  static constexpr bool kQueryRows = kHeld == Axis::queries;
  using Tile = sm90::Tile<T, kQueryRows ? kHeldRows : kStreamedRows, kQueryRows ? kStreamedRows : kHeldRows>;

  Tile tiles[kStages];

  static MatrixMap map_of(const Params& p) {
    const Pairs& bias = p.bias;
    if (!bias || bias.dtype != p.dtype) return {};
    return make_matrix_map({bias.data,
                            {p.kv_tokens, p.q_tokens, p.heads, p.batch},
                            {bias.key_stride, bias.query_stride, bias.head_stride, bias.batch_stride}},
                           Tile::kRows, Tile::kPanelWidth);
  }

  static TWINATTN_DEVICE int bytes(const MatrixMap& map) { return map ? Tile::kBytes : 0; }

  // Also brings the next tile into L2, since a bias is mostly read from DRAM. `done` expects bytes().
  TWINATTN_DEVICE void load(const MatrixMap& map, int stage, const Item& item, int h, Step step,
                            sm90::Barrier& done) {
    if (!map) return;
    auto at = [&](int streamed) {
      return kQueryRows ? map.at(item.b, h, item.first, streamed) : map.at(item.b, h, streamed, item.first);
    };
    map.load(tiles[stage], 0, at(step.first), done);
    if (!step.last) map.prefetch<Tile>(at(step.first + kStreamedRows));
  }

  // A warp's part, as ScoreTile::add_terms takes it.
  TWINATTN_DEVICE auto reader(const MatrixMap& map, int stage, int warp) const {
    return [&map, &tile = tiles[stage], warp](uint32_t (&pairs)[kStreamedRows / 4]) {
      if (!map) return false;
      if constexpr (kQueryRows) {
        sm90::load_rows(pairs, tile, 16 * warp);
      } else {
        sm90::load_columns(pairs, tile, 16 * warp);
      }
      return true;
    };
  }
};

// For the kernels that take no bias, or have no room for it.
template <class T, Axis kHeld, int kHeldRows, int kStreamedRows>
struct BiasRing<T, kHeld, kHeldRows, kStreamedRows, 0> {
  static MatrixMap map_of(const Params&) { return {}; }
  static TWINATTN_DEVICE int bytes(const MatrixMap&) { return 0; }
  TWINATTN_DEVICE void load(const MatrixMap&, int, const Item&, int, Step, sm90::Barrier&) {}
  TWINATTN_DEVICE auto reader(const MatrixMap&, int, int) const {
    return [](auto&) { return false; };
  }
};

}  // namespace twinattn::attention::hopper
