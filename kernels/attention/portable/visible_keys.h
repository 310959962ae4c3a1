#pragma once

#include "kernels/attention/portable/schedule.h"
#include "kernels/attention/portable/scores.h"

namespace twinattn::attention::portable {

// The key tiles that a tile of queries sees, less those that the map hides.
template <int Queries, int Keys, bool General>
struct VisibleKeys {
  const TileMap& map;
  Assignment work;
  Range keys, unmasked, tiles;

  TWINATTN_DEVICE VisibleKeys(const Params& p, const Sequence& s, const TileMap& map, const Assignment& work)
      : map(map), work(work) {
    const int first = work.tile * Queries, stop = lesser(first + Queries, s.q_length);
    keys = keys_of_any(p, s, first, stop);
    unmasked = keys_of_all(p, s, first, stop);
    tiles = tiles_of(keys, Keys);
  }

  TWINATTN_DEVICE TileKind kind(int tile) const {
    return General ? kind_of(map, work.b, work.h, work.tile, tile) : TileKind::visible;
  }
  TWINATTN_DEVICE int first_tile() const { return next_tile(tiles.begin - 1); }
  TWINATTN_DEVICE int next_tile(int tile) const {
    ++tile;
    while (General && tile < tiles.end && kind(tile) == TileKind::hidden) ++tile;
    return tile;
  }
};

}  // namespace twinattn::attention::portable
