#pragma once

#include "kernels/attention/hopper/plan.h"
#include "kernels/attention/hopper/scores.h"
#include "kernels/attention/online_softmax.h"

// What the backward kernels know of each query, and the float32 buffer in which they add up dq.
// Both are cut into tiles of queries, and each sequence starts a new tile.
namespace twinattn::attention::hopper {

// A weight is exp2((score - maximum) * log2(e) + offset). The maximum is folded into the offset, and left
// as 0, unless it is large. A padding query has an offset of -inf.
struct QueryTerms {
  float offset, delta, maximum;

  TWINATTN_DEVICE QueryTerms(RowStats<float> stats, float row_delta) : delta(row_delta) {
    const RowStats<float> safe = stats.for_weights();
    const bool large = fabsf(safe.maximum) > Scaling::kLargeMaximum;
    offset = -(large ? safe.log_sum : safe.lse()) * kLog2E;
    maximum = large ? safe.maximum : 0;
  }
};

// The sum of the products of eight 16-bit numbers.
template <class T>
TWINATTN_DEVICE float dot(uint4 left, uint4 right) {
  const uint32_t x[] = {left.x, left.y, left.z, left.w}, y[] = {right.x, right.y, right.z, right.w};
  float sum = 0;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const float2 a = sm90::unpack<T>(x[e]), b = sm90::unpack<T>(y[e]);
    sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
  }
  return sum;
}

template <int kQueries>
struct alignas(16) RowTerms {
  float offset[kQueries], delta[kQueries], maximum[kQueries];
  int any_maximum;
};

// How far the main loop has come with dq, where it keeps dq itself: see DqKeeper. A group is a KV head's
// query heads in one sequence.
struct DqProgress {
  int* claimed;  // the tiles that keepers have begun to clear; null where there are no keepers
  int* cleared;  // each group's tiles
  int* added;    // each group's items
  int* rounded;  // whether each tile is
  int counters;  // in all of these, which lie together
  int lead;      // the tiles that keepers clear beyond those that items need
  gpu::Divisor heads, head_tiles, group_tiles;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return claimed; }
};

struct QueryTiles {
  gpu::Divisor queries;     // in a tile
  int features;             // of dq's buffer
  int tiles;                // for one head
  int sequence_tiles;       // unless packed
  const int* tiles_before;  // each packed sequence, and one past the last
  float* terms;
  // A tile is in the order in which warps hold dq transposed: for each 16 features and 8 queries, four
  // numbers for each lane. Null unless dq is added up.
  float* dq;
  DqProgress progress;

  TWINATTN_DEVICE int first_tile(int b) const { return tiles_before ? tiles_before[b] : b * sequence_tiles; }
  // Packed sequences that overlap could count more tiles than there are.
  TWINATTN_DEVICE int64_t index(int h, int tile) const {
    return int64_t(h) * tiles + lesser(tile, tiles - 1);
  }
  TWINATTN_DEVICE float* terms_of(int64_t tile) const { return terms + tile * (3 * queries + 4); }
  TWINATTN_DEVICE float* dq_of(int64_t tile) const { return dq + tile * (queries * features); }
};

struct DqTile {
  int b, h, token, rows;
  int64_t index;
};

// A warp rounds 8 queries by 32 features at a time. Each lane reads four pairs, 16 pairs apart, which once
// transposed make 16 bytes of one row. This is its first, in a tile of that many queries.
TWINATTN_DEVICE int first_pair_to_round(int queries) {
  const int lane = sm90::lane_index();
  return lane / 16 * 8 * queries + lane % 8 * 2 + lane / 8 % 2;
}

template <class T>
TWINATTN_DEVICE uint4 round_pairs(const float2 (&sums)[4], float scale) {
  uint32_t pairs[4];
#pragma unroll
  for (int m = 0; m < 4; ++m)
    pairs[m] = sm90::transpose_matrix(sm90::pack<T>(sums[m].x * scale, sums[m].y * scale));
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Takes the scratch and fills it. `dq_features` is 0 when dq is not added up.
QueryTiles prepare_query_tiles(const Params& p, const Gradients& g, const PassesPlan& plan, int queries,
                               int dq_features, Context& context);

// Scales and rounds the sums into g.dq.
void finish_dq(const Params& p, const Gradients& g, const QueryTiles& tiles, Context& context);

// The terms of a thread's two rows, for a pass that holds queries.
struct HeldRowTerms {
  float offset[2], delta[2], maximum[2];
  bool any_maximum = false;

  HeldRowTerms() = default;
  TWINATTN_DEVICE void set(int r, QueryTerms terms) {
    offset[r] = terms.offset, delta[r] = terms.delta, maximum[r] = terms.maximum;
    any_maximum |= terms.maximum != 0;
  }
  TWINATTN_DEVICE HeldRowTerms(const QueryTiles& tiles, const Item& item, int first_tile, int first_row) {
    for (int r = 0; r < 2; ++r) {
      const int i = first_row + sm90::lane_index() / 4 + 8 * r;
      const int tile = tiles.queries.quotient(i);
      const float* terms =
          tiles.terms_of(tiles.index(item.head, first_tile + tile)) + (i - tile * tiles.queries);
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
