#pragma once

#include <optional>

#include "kernels/attention/hopper/schedule.h"
#include "kernels/attention/hopper/tilings.h"

// Which kernels, tiles and splits a call gets. A plan follows from the call's shapes and the number of
// multiprocessors, and not from its strides, so that both frameworks get the same bits. It names two kernels
// only for a packed batch, which they share by the lengths on the device.
namespace twinattn::attention::hopper {

// A block mask whose sides are multiples of it keeps or hides each irregular tile whole.
inline constexpr int kWholeBlock = 128;

// The plain forward kernels have a softcap too, which there costs no registers.
inline bool is_general_beyond_mask(const Params& p) {
  const bool cuts_tiles = (p.block_mask.rows | p.block_mask.columns) % kWholeBlock != 0;
  return p.q_segments || p.dropout || p.bias || p.alibi_slopes || cuts_tiles;
}
inline bool needs_general_forward(const Params& p) { return p.mask || is_general_beyond_mask(p); }

// Up to these, a sequence has few keys, and a KV head has few rows.
inline constexpr int kShortKeys = 64, kDecodeRows = 64;

// The main loop, forward.
struct TilesPlan {
  ForwardKind kind;
  int tiling;  // in ForwardTilings
  Tiles tiles;
  int splits;
  bool aligns_keys;  // copies k and v into rows of whole sectors first
  bool gathers;      // TMA cannot read the cache
  double time;       // an estimate
};

// L2 moves sectors of 32 bytes, and rows that split them are slower to load and to store.
inline constexpr int kSectorFeatures = 16;

// The kernel for few rows, which shares the keys evenly among its blocks.
struct DecodePlan {
  int rows;  // in a tile: 16 or 64
  SequenceFilter filter;
};

// The kernel for few rows whose warps work alone. A block takes one slab of 16 rows and one split of the
// keys.
struct WarpDecodePlan {
  int tiling;  // in WarpDecodeTilings
  int warps, slabs, splits;
  bool is_clustered;  // the splits are a cluster, which joins them without a second kernel
  int warp_bytes, shared_bytes;
  double time;  // an estimate

  TWINATTN_HOST_DEVICE int merged_splits() const { return is_clustered ? 1 : splits; }

  // A row's sums, then its maximum and its total for a warp, and for the block. The rest keeps neighbouring
  // rows in other banks.
  static TWINATTN_HOST_DEVICE int floats_of_row(int value_size) { return round_up(value_size, 16) + 8; }
};

// The kernels for few keys. A block takes one KV head, one part of the rows, and every `sequence_step`th
// sequence. It goes through its rows in rounds of `slabs` slabs.
struct ShortPlan {
  static constexpr int kMostWarps = 8, kStepKeys = 32;

  SequenceFilter filter;
  int keys, warps, slabs, parts, sequence_step;
  int strip_blocks;  // backward: the blocks of 16 features that a warp sums of dk and of dv
  int shared_bytes;
  bool ragged;
  bool wide;         // forward: eight lanes move each row, and not four
  bool holds_terms;  // the bias and the mask are read once, for all of a block's sequences
  double time;       // forward: an estimate
};

// The registers that the kernels for few keys may take, which bound how many warps a multiprocessor holds.
constexpr int short_forward_registers(int keys, bool general) {
  return keys <= 32 && !general ? 64 : keys <= 64 && !general ? 80 : keys <= 64 || !general ? 128 : 232;
}
constexpr int short_backward_registers(int strip_blocks, bool general) {
  return strip_blocks <= 2 && !general                         ? 128
         : strip_blocks <= 4 && !(general && strip_blocks > 2) ? 168
                                                               : 255;
}

// How a backward pass shares one held tile among `parts` items: by the group's heads, and then by the rows
// that stream past.
struct BackwardSplit {
  int heads_per_item = 1, row_parts = 1, parts = 1;
};

// What clears and rounds the single pass's float32 dq: kernels before and after it, or DqKeeper. That clears
// all of it at once, or each group as its items begin, so that their additions find it in L2.
enum class DqKeeping { by_kernels, at_once, as_needed };

// The main loops, backward.
struct PassesPlan {
  SequenceFilter filter;
  bool one_pass;
  BackwardSplit key_pass, query_pass;
  int slice_groups = 0;  // unless 0, dS is stored, for that many groups at a time: see StoredDs
  DqKeeping keeping = DqKeeping::by_kernels;
  bool has_short_steps = false;  // the single pass takes its bucket's AllShort
};

struct ForwardPlan {
  std::optional<ShortPlan> short_keys;
  std::optional<DecodePlan> decode;
  std::optional<TilesPlan> tiles;
  std::optional<WarpDecodePlan> warp_decode;
};

struct BackwardPlan {
  std::optional<ShortPlan> short_keys;
  std::optional<PassesPlan> passes;
};

ForwardPlan plan_forward(const Params& p, int multiprocessors);
ForwardPlan plan_cached(const Params& p, int multiprocessors);
BackwardPlan plan_backward(const Params& p, const Gradients& g, int multiprocessors);

// A packed batch is judged by its mean length.
bool has_short_keys(const Params& p, int most_keys = kShortKeys);
// Whether estimates of time, and not suits_short_forward(), choose between the short kernel and the main
// loop.
bool may_go_either_way(const Params& p);
bool suits_short_forward(const Params& p);
ShortPlan plan_short_forward(const Params& p, int multiprocessors);
bool suits_warp_decode(const Params& p);
WarpDecodePlan plan_warp_decode(const Params& p, int multiprocessors);
std::optional<ShortPlan> plan_short_backward(const Params& p, const Gradients& g, int multiprocessors);

// Whether the backward pass should treat the heads of each group as more tokens of one head.
bool folds_groups(const Params& p, const Gradients& g, int multiprocessors);

// The parts that the sum behind each of `tiles` tiles of the bias's gradient is cut into.
int plan_bias_parts(int64_t tiles, int64_t terms, int tile_scores, int multiprocessors);

}  // namespace twinattn::attention::hopper
