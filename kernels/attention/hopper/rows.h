#pragma once

#include "kernels/attention/sequence.h"
#include "kernels/gpu/divisor.h"

// Which rows share a tile of the main loop.
namespace twinattn::attention::hopper {

// A warpgroup's rows, from this token and head on.
struct Slab {
  int token, head;
  int skipped = 0;  // that token's heads which belong to the slab before
};

// A slab is a box of tokens by heads, with the heads innermost. A tile takes consecutive slabs, which run
// through the heads before the tokens. With one head that is simply a run of tokens. With a KV head's group
// (GQA) few tokens still fill a tile, and the group reads its keys once.
//
// A group that does not divide 64 leaves a box's last rows empty. An exact layout cuts the rows into runs of
// 64 instead, which start in the middle of a token, so that TMA cannot load them.
struct RowLayout {
  int slab_tokens, slab_heads;
  gpu::Divisor slabs_across;  // the heads that share tiles, in slabs
  int tile_slabs;
  int reciprocal;  // of slab_heads, in units of 2^-16

  RowLayout() = default;
  RowLayout(int tokens, int heads, int across, int slabs)
      : slab_tokens(tokens),
        slab_heads(heads),
        slabs_across(across),
        tile_slabs(slabs),
        reciprocal(65536 / heads + 1) {}
  static RowLayout of_tokens(int tokens) { return {tokens, 1, 1, 1}; }
  static RowLayout exact(int group, int slabs) { return {64 / group + 1, group, 1, slabs}; }

  TWINATTN_HOST_DEVICE bool is_exact() const { return slab_heads > 1 && slab_tokens * slab_heads > 64; }
  TWINATTN_HOST_DEVICE int heads() const { return slab_heads * slabs_across; }
  TWINATTN_HOST_DEVICE int slab_rows() const { return lesser(slab_tokens * slab_heads, 64); }
  template <class Count>
  TWINATTN_HOST_DEVICE Count slabs(Count tokens) const {
    if (is_exact()) return ceil_div(tokens * Count(slab_heads), Count(64));
    return ceil_div(tokens, Count(slab_tokens)) * Count(slabs_across);
  }
  template <class Count>
  TWINATTN_HOST_DEVICE Count tiles(Count tokens) const {
    return ceil_div(slabs(tokens), Count(tile_slabs));
  }
  // Its head counts from the first of those that share tiles.
  TWINATTN_HOST_DEVICE Slab slab(uint32_t number) const {
    const uint32_t down = slabs_across.quotient(number);
    return {int(down * slab_tokens), int((number - down * slabs_across) * slab_heads)};
  }
  TWINATTN_HOST_DEVICE Slab slab(uint32_t tile, int index) const { return slab(tile * tile_slabs + index); }
  TWINATTN_HOST_DEVICE Slab exact_slab(uint32_t number) const {
    const uint32_t token = 64 * number / uint32_t(slab_heads);
    return {int(token), 0, int(64 * number - token * slab_heads)};
  }
  TWINATTN_HOST_DEVICE int token(Slab slab, int row) const {
    return slab.token + ((slab.skipped + row) * reciprocal >> 16);
  }
  TWINATTN_HOST_DEVICE int head(Slab slab, int row) const {
    return slab.head + slab.skipped + row - (token(slab, row) - slab.token) * slab_heads;
  }
};

}  // namespace twinattn::attention::hopper
