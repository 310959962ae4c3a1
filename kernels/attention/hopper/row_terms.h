#pragma once

#include "kernels/attention/hopper/scores.h"

// What the backward kernels know of each query, and the float32 buffer in which they add up dq.
// Both are cut into tiles of queries, and each sequence starts a new tile.
namespace twinattn::attention::hopper {

// A weight is exp2((score - maximum) * log2(e) + offset). The maximum is folded into the offset, and left
// as 0, unless it is large. A padding query has an offset of -inf.
template <int kQueries>
struct alignas(16) RowTerms {
  float offset[kQueries], delta[kQueries], maximum[kQueries];
  int any_maximum;
};

struct QueryTiles {
  int queries;    // in a tile
  int features;   // of dq's buffer
  int64_t tiles;  // for one head
  float* terms;
  // A tile is in the order in which warps hold dq transposed: for each 16 features and 8 queries, four
  // numbers for each lane. Null unless dq is added up.
  float* dq;

  TWINATTN_DEVICE int64_t first_tile(const Params& p, int b, int q_start) const {
    return p.cu_seqlens_q ? q_start / queries + b : int64_t(b) * ceil_div(p.q_tokens, queries);
  }
  TWINATTN_DEVICE float* terms_of(int64_t tile) const { return terms + tile * (3 * queries + 4); }
  TWINATTN_DEVICE float* dq_of(int64_t tile) const { return dq + tile * (queries * features); }
};

// Takes the scratch and fills it. `dq_features` is 0 when dq is not added up.
QueryTiles prepare_query_tiles(const Params& p, const Gradients& g, int queries, int dq_features,
                               Context& context);

// Scales and rounds the sums into g.dq.
void finish_dq(const Params& p, const Gradients& g, const QueryTiles& tiles, Context& context);

// The terms of a thread's two rows, for a pass that holds queries.
struct HeldRowTerms {
  float offset[2], delta[2], maximum[2];
  bool any_maximum;

  HeldRowTerms() = default;
  TWINATTN_DEVICE HeldRowTerms(const Params& p, const QueryTiles& tiles, const Item& item, int h,
                               int first_row) {
    const int64_t first_tile = h * tiles.tiles + tiles.first_tile(p, item.b, item.sequence.q_start);
    for (int r = 0; r < 2; ++r) {
      const int i = first_row + sm90::lane_index() / 4 + 8 * r;
      const float* terms = tiles.terms_of(first_tile + i / tiles.queries) + i % tiles.queries;
      const bool real = i < item.sequence.q_length;
      offset[r] = real ? terms[0] : -kInfinity;
      delta[r] = real ? terms[tiles.queries] : 0;
      maximum[r] = real ? terms[2 * tiles.queries] : 0;
    }
    any_maximum = maximum[0] != 0 || maximum[1] != 0;
  }
  TWINATTN_DEVICE float offset_at(int e) const { return offset[row_of(e)]; }
  TWINATTN_DEVICE float delta_at(int e) const { return delta[row_of(e)]; }
  TWINATTN_DEVICE float maximum_at(int e) const { return maximum[row_of(e)]; }
};

// The terms of a tile's columns, for a pass that holds keys.
template <int kQueries>
struct StreamedRowTerms {
  const RowTerms<kQueries>& terms;
  bool any_maximum;

  TWINATTN_DEVICE explicit StreamedRowTerms(const RowTerms<kQueries>& tile)
      : terms(tile), any_maximum(tile.any_maximum) {}
  TWINATTN_DEVICE float offset_at(int e) const { return pick(terms.offset, e); }
  TWINATTN_DEVICE float delta_at(int e) const { return pick(terms.delta, e); }
  TWINATTN_DEVICE float maximum_at(int e) const { return pick(terms.maximum, e); }

 private:
  static TWINATTN_DEVICE float pick(const float* values, int e) {
    const float2 pair = reinterpret_cast<const float2*>(values)[e / 4 * 4 + sm90::lane_index() % 4];
    return e % 2 ? pair.y : pair.x;
  }
};

}  // namespace twinattn::attention::hopper
