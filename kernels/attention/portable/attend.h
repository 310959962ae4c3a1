#pragma once

#include "kernels/attention/online_softmax.h"
#include "kernels/attention/portable/key_tiles.h"
#include "kernels/attention/portable/query_block.h"

// The main loop: one tile of queries against a stream of key tiles. The forward and the cached kernel differ
// in its rows (rows.h) and its key source (key_sources.h).
namespace twinattn::attention::portable {

// Each warp owns WarpRows queries. When the queries move to registers, keys and values reuse their memory.
template <class Element, int Width, Features Served, int Warps, int WarpRows, int Keys,
          bool QueriesInRegisters, int Blocks>
struct ForwardTiling {
  using T = Element;
  static constexpr int kWidth = Width, kWarpRows = WarpRows, kQueries = Warps * WarpRows, kKeys = Keys;
  static constexpr int kThreads = Warps * gpu::kWarpSize, kBlocks = Blocks;
  static constexpr Features kServed = Served;
  static constexpr bool kQueriesInRegisters = QueriesInRegisters;

  using QueryTile = SharedTile<T, kQueries, Width>;
  using KeyTile = SharedTile<T, Keys, Width>;
  using Scores = WarpTile<WarpRows, Keys>;
  using Output = WarpTile<WarpRows, Width>;

  static constexpr int kKeyOffset = QueriesInRegisters ? 0 : sizeof(QueryTile);
  static constexpr int kSharedBytes = greater(sizeof(QueryTile), kKeyOffset + 2 * sizeof(KeyTile));
  static_assert(kSharedBytes <= gpu::kMaxSharedBytes);

  static TWINATTN_DEVICE int top() { return gpu::warp_index() * WarpRows; }
  static TWINATTN_DEVICE QueryTile& queries() { return *reinterpret_cast<QueryTile*>(gpu::dynamic_shared()); }
  static TWINATTN_DEVICE KeyTile& keys() {
    return *reinterpret_cast<KeyTile*>(gpu::dynamic_shared() + kKeyOffset);
  }
  static TWINATTN_DEVICE KeyTile& values() { return (&keys())[1]; }
};

// The online softmax and the output of a warp's rows.
template <class Tiling>
struct WarpSoftmax {
  using Scores = typename Tiling::Scores;
  // In log2. Float32 would lose bits to a larger logarithm, and AMD's lifted weights must stay within
  // float16.
  static constexpr float kSlack = sizeof(typename Tiling::T) == 4 ? 0 : TWINATTN_AMD ? 4 : 6;

  typename Tiling::Output out;
  RunningRow<float> rows[Scores::kRows];  // each sums this lane's columns only
  float scale;

  TWINATTN_DEVICE explicit WarpSoftmax(const Params& p) : scale(p.score_scale<float>()) {}

  // A plain 16-bit kernel leaves an ordinary positive scale to the exponential, which saves a product a
  // score.
  TWINATTN_DEVICE bool defers_scale() const {
    return Tiling::kServed == Features::plain && sizeof(typename Tiling::T) == 2 && scale > 1e-20f &&
           scale < 1e20f;
  }
  TWINATTN_DEVICE float unit() const { return defers_scale() ? scale : 1; }

  // A row's statistics so far, in natural units. The whole warp must ask.
  TWINATTN_DEVICE RunningRow<float> whole_row(int y) const {
    return {gpu::rounded_product(rows[y].maximum, unit()), row_sum(rows[y].sum)};
  }

  // Turns scores into weights.
  TWINATTN_DEVICE void absorb(Scores& scores) {
    const float to_log2 = unit() * kLog2E, slack = kSlack * gpu::fast_reciprocal(to_log2);
    const auto exp = [&](float difference) { return gpu::fast_exp2(difference * to_log2); };
    float largest[Scores::kRows] = {};
    scores.for_each(
        [&](float score, int y, int x) { largest[y] = x == 0 ? score : fmaxf(largest[y], score); });
    bool passed = false;
#pragma unroll
    for (int y = 0; y < Scores::kRows; ++y) passed |= rows[y].is_passed_by(largest[y], slack);
    if (gpu::warp_any(passed)) {
      float shrink[Scores::kRows];
#pragma unroll
      for (int y = 0; y < Scores::kRows; ++y) shrink[y] = rows[y].raise(row_max(largest[y]), slack, exp);
      out.for_each([&](float& value, int y, int) { value *= shrink[y]; });
    }
    scores.for_each([&](float& score, int y, int) { score = rows[y].add(score, exp); });
  }
};

template <class Scores, class QueryRows>
TWINATTN_DEVICE void drop(Scores& weights, const Place<QueryRows>& at) {
  if (!at.p.dropout) return;
  const LaneBits<Scores> kept = kept_by_dropout<Scores>(at);
  weights.for_each([&](float& weight, int y, int x) { weight = kept(y, x) ? weight : 0; });
}

template <class Tiling, class QueryRows, class KeySource>
TWINATTN_DEVICE void attend(WarpSoftmax<Tiling>& softmax, const QueryBlock<QueryRows>& block,
                            const KeyTiles<Tiling::kKeys>& walk, const KeySource& source,
                            bool q_vectorized = true) {
  using T = typename Tiling::T;
  using Scores = typename Tiling::Scores;
  constexpr Depth kAlong = Depth::along_rows;
  constexpr int kSteps = Tiling::kWidth / kAtom;
  const int top = Tiling::top();
  // A warp with no rows only helps to load. The plan gives the large tiles few of those.
  const bool has_rows = std::is_same_v<QueryRows, HeadRows> || block.has(top);
  const bool invariant = Tiling::kServed == Features::cached && block.p.batch_invariant;

  int tile = walk.first_tile();
  if (tile >= walk.tiles.end) return;
  start_gather<Tiling::kThreads>(Tiling::queries(), block.p.q, block.p.head_size, q_vectorized,
                                 [&](int row) { return block.locate(block.p.q, row); });
  [[maybe_unused]] Operand<T> queries[kSteps][Scores::kDown];
  if constexpr (Tiling::kQueriesInRegisters) {
    finish_loads();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int down = 0; down < Scores::kDown; ++down) {
        const T* corner = Tiling::queries().at(top + down * kAtom, step * kAtom);
        queries[step][down] = load_a<kAlong, kAlong>(corner, Tiling::QueryTile::kStride);
      }
    }
    __syncthreads();
  }
  source.start_keys(Tiling::keys(), walk.first_key(tile));

  // The values load under the first product, and the next keys under the second.
  while (tile < walk.tiles.end) {
    const Place<QueryRows> at = block.place(top, walk.first_key(tile));
    source.finish(Tiling::keys());
    source.start_values(Tiling::values(), at.first_key);
    Scores scores;
    if (has_rows) {
      if constexpr (Tiling::kQueriesInRegisters) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          multiply_step<kAlong>(
              scores, [&](int down) { return queries[step][down]; }, Tiling::keys(), 0, step * kAtom,
              invariant);
        }
      } else {
        multiply<kAlong, kAlong>(scores, Tiling::queries(), top, Tiling::keys(), 0, invariant);
      }
      const TileNeeds needs{softmax.scale, !softmax.defers_scale(), walk.kind(tile),
                            walk.crosses_range(tile)};
      finish_scores<T, Tiling::kServed>(scores, at, needs, [](float, int, int) {});
      if constexpr (Tiling::kServed == Features::cached) hide_drafts(scores, at);
    }
    tile = walk.next_tile(tile);

    source.finish(Tiling::values());
    if (tile < walk.tiles.end) source.start_keys(Tiling::keys(), walk.first_key(tile));
    if (has_rows) {
      softmax.absorb(scores);
      if constexpr (Tiling::kServed == Features::general) drop(scores, at);
#pragma unroll
      for (int step = 0; step < Scores::kAcross; ++step) {
        const auto weights = [&](int down) { return weights_operand<T>(scores.atoms[down][step]); };
        multiply_step<Depth::down_columns>(softmax.out, weights, Tiling::values(), 0, step * kAtom,
                                           invariant);
      }
    }
  }
  softmax.out.scale(1 / weight_lift<T>());
}

}  // namespace twinattn::attention::portable
