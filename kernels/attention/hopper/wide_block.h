#pragma once

#include "kernels/attention/hopper/gathered_rows.h"
#include "kernels/attention/hopper/matrix_map.h"
#include "kernels/attention/hopper/steps.h"
#include "kernels/attention/hopper/wide_summer.h"
#include "kernels/attention/hopper/wide_walk.h"

// What the warpgroups of the wide forward kernel share. The latent kernel has the same arguments.
namespace twinattn::attention::hopper {

// The keys or the values.
struct WideSource {
  MatrixMap map;
  Rows rows;
  RowFormat format;
};

// Each has its own loop in the loader.
enum class WideLoading {
  whole_boxes,  // one TMA copy has all of a tile's rows
  full_rows,    // named by indices, and as wide as their chunks
  general,
};

struct WideArguments {
  WideSource sources[2];
  MatrixMap queries;  // by (feature, head, token, batch)
  int query_rows;     // in a box
  // Here a "KV head" is the query heads of one slab. `slabs_across` of them in a row read the same keys.
  Params p;
  gpu::Divisor slabs_across;
  bool shares_keys;
  CacheSplit shares;
  AlignedShares aligned;
  Schedule schedule;
  SplitKv split;
  TileMap tile_map;
  gpu::Divisor entry_keys;  // the places that an entry of the indices has in its query's list of keys
  WideLoading loading;
  gpu::Divisor page_tiles;
  bool staggers;  // memory is not the bound, so the second summer waits for a cue
  bool changes_every_tile;
  bool paired;     // two blocks take the same keys, and each loads half of them for both
  bool read_once;  // the keys need not stay in L2, as only blocks side by side read them
};

TWINATTN_DEVICE bool has_tail(const Params& p) { return p.head_size > kWideValueSize; }

// A bit for each key of a tile.
struct alignas(8) KeyBits {
  uint32_t words[2];

  TWINATTN_DEVICE bool any() const { return (words[0] | words[1]) != 0; }
  TWINATTN_DEVICE void set_sixteen(int index, uint16_t bits) {
    reinterpret_cast<uint16_t*>(words)[index] = bits;
  }
};

// A tile of keys. With indices, `first` counts places in the query's list. It is `partial` wherever more than
// the scale, the softcap and the ranges may change its scores.
struct WideStep : Step {
  KeyBits absent;
  KeyBits spoiled;  // by a bad page or index
};

template <class T>
struct WideBlock {
  using Element = T;
  using Half = WideHalf<T>;
  using Tail = sm90::Tile<T, kWideKeys, kWideHeadSize - kWideValueSize>;
  static constexpr int kLoaderRegisters = 80, kScorerRegisters = 112;
  static_assert(kLoaderRegisters + kScorerRegisters + 2 * kSummerRegisters == 512,
                "one block fills the registers");
  static_assert(kWideRows == kWideKeys, "queries, keys and values have one kind of buffer");

  // Each of the three chunks has its own barriers, so a product starts on the first while the others load.
  struct Buffer {
    Half halves[2];
    Tail tail;
  };

  Buffer q;
  // Loads alternate between the two: tiles of keys that hold the values, or else keys and values.
  Buffer buffers[2];
  sm90::Tile<T, kWideRows, kWideKeys> weight_tile;
  Weights weights;
  // The scorer has started the next tile's products, so one that starts now runs under their softmax.
  sm90::Barrier cue;
  sm90::Pipe<1> q_pipe;
  sm90::Pipe<2> chunk_pipes[3];
  // The loader may be two KV splits ahead of the scorer. One with no rows is the end.
  KvSplit kv_splits[4];
  WideStep steps[2];
  Scaling scaling;
  // What finding the next KV split needs, which the loader has no registers for.
  PairedItems items;
  WideWalk<false> walk;
};

}  // namespace twinattn::attention::hopper
