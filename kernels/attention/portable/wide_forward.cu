// The forward pass of wide heads, with or without a cache. The two warps of a strip each compute half of its
// scores, exchange them, run the same softmax, and keep half of the output's slice.
#include "kernels/attention/portable/kv_splits.h"
#include "kernels/attention/portable/passes.h"
#include "kernels/attention/portable/wide_tiling.h"

namespace twinattn::attention::portable {
namespace {

template <class T>
struct WideForward : WideTiling<T> {
  using Base = WideTiling<T>;
  static constexpr Features kServed = Features::general;
  using Scores = WarpTile<kAtom, Base::kKeys>;
  using Output = WarpTile<kAtom, Base::kWidth / 2>;

  struct Shared {
    typename Base::Stage stages[2];
    // By strip, atom, vector and lane.
    gpu::Pack<float, 4> scores[Base::kQueries / kAtom][Scores::kAcross][kLaneRows][gpu::kWarpSize];
  };
  static constexpr int kSharedBytes = sizeof(Shared);
  static_assert(kSharedBytes <= gpu::kMaxSharedBytes);

  // Calls visit(value in registers, value in shared memory) for a tile that starts at the strip's atom
  // `first`.
  template <class Tile, class Visit>
  static TWINATTN_DEVICE void exchange(Tile& tile, int first, Visit visit) {
    auto& strip = reinterpret_cast<Shared*>(gpu::dynamic_shared())->scores[Base::top() / kAtom];
    tile.for_each([&](float& value, int y, int x) {
      visit(value, strip[first + x / 4][y][gpu::lane_index()].at[x % 4]);
    });
  }
};

// Sums the slice of the output that starts at column `slice`.
template <class Tiling>
TWINATTN_DEVICE void attend_slice(WarpSoftmax<Tiling>& softmax, const QueryBlock<GroupRows>& block,
                                  const KeyTiles<Tiling::kKeys>& walk, const CachedKeys<Tiling>& source,
                                  int slice) {
  using T = typename Tiling::T;
  using OwnScores = typename Tiling::OwnScores;
  using Scores = typename Tiling::Scores;
  constexpr int kStepAtoms = Tiling::kStep / kAtom;
  const Params& p = block.p;
  const int top = Tiling::top(), own_keys = Tiling::side() * OwnScores::kWidth;
  const int left = Tiling::side() * Tiling::Output::kWidth;
  const bool has_rows = block.has(top), has_output = has_rows && slice + left < p.value_size;

  typename Tiling::Stages stages;
  const auto start_chunk = [&](int first_key, int feature) {
    auto& chunk = stages.loading().chunk;
    source.start_keys(chunk.keys, first_key, feature);
    start_gather<Tiling::kThreads>(chunk.queries, from_feature<T>(p.q, feature), p.head_size - feature,
                                   source.vectorized.q, [&](int row) { return block.locate(p.q, row); });
  };

  int tile = walk.first_tile();
  if (tile >= walk.tiles.end) return;
  start_chunk(walk.first_key(tile), 0);
  while (tile < walk.tiles.end) {
    const int first_key = walk.first_key(tile);
    OwnScores own;
#pragma unroll 1
    for (int next = Tiling::kChunk; next < p.head_size + Tiling::kChunk; next += Tiling::kChunk) {
      source.finish(stages.loading().chunk.keys);
      const auto& chunk = stages.turn().chunk;
      if (next < p.head_size) {
        start_chunk(first_key, next);
      } else {
        source.start_values(stages.loading().step, first_key, slice);
      }
      if (!has_rows) continue;
      multiply<Depth::along_rows, Depth::along_rows>(own, chunk.queries, top, chunk.keys, own_keys,
                                                     p.batch_invariant);
    }
    if (has_rows) {
      const Place<GroupRows> at = block.place(top, first_key + own_keys);
      const TileNeeds needs{softmax.scale, true, walk.kind(tile), walk.crosses_range(tile)};
      finish_scores<T, Features::general>(own, at, needs, [](float, int, int) {});
      hide_drafts(own, at);
      Tiling::exchange(own, own_keys / kAtom, [](float value, float& shared) { shared = value; });
    }
    tile = walk.next_tile(tile);

    Scores weights;
#pragma unroll 1
    for (int next = Tiling::kStep; next <= Tiling::kKeys; next += Tiling::kStep) {
      source.finish(stages.loading().step);
      const auto& values = stages.turn().step;
      if (next < Tiling::kKeys) {
        source.start_values(stages.loading().step, first_key + next, slice);
      } else if (tile < walk.tiles.end) {
        start_chunk(walk.first_key(tile), 0);
      }
      if (!has_output) continue;
      if (next == Tiling::kStep) {
        Tiling::exchange(weights, 0, [](float& value, float shared) { value = shared; });
        softmax.absorb(weights);
        drop(weights, block.place(top, first_key));
      }
#pragma unroll
      for (int atom = 0; atom < kStepAtoms; ++atom) {
        multiply_step<Depth::down_columns>(
            softmax.out, [&](int) { return weights_operand<T>(weights.atoms[0][atom]); }, values, left,
            atom * kAtom, p.batch_invariant);
      }
      // A loop cannot index registers, so the next step's weights move to the front.
#pragma unroll
      for (int atom = kStepAtoms; atom < Scores::kAcross; ++atom)
        weights.atoms[0][atom - kStepAtoms] = weights.atoms[0][atom];
    }
  }
}

template <class Tiling>
TWINATTN_KERNEL(Tiling::kThreads, Tiling::kBlocks)
void wide_forward_kernel(const TWINATTN_GRID_CONSTANT Params p,
                         const TWINATTN_GRID_CONSTANT KvSplits kv_splits) {
  for_each_kv_split<Tiling>(p, kv_splits, [&](const TileSplit& kv_split) {
    const QueryBlock<GroupRows> block{p, kv_split.sequence, kv_split.b, kv_split.rows};
    const KeyTiles<Tiling::kKeys> tiles = key_tiles_of<Tiling>(p, kv_splits, kv_split);
    const CachedKeys<Tiling> source(block, tiles.keys, kv_splits.vectorized);
#pragma unroll 1
    for (int slice = 0; slice < p.value_size; slice += Tiling::kWidth) {
      if (slice > 0) __syncthreads();
      WarpSoftmax<Tiling> softmax(p);
      softmax.scale *= source.key_scale();
      attend_slice(softmax, block, tiles, source, slice);
      softmax.out.scale(source.value_scale() / weight_lift<typename Tiling::T>());
      write_kv_split(softmax, p, kv_splits, kv_split, slice + Tiling::side() * Tiling::Output::kWidth);
    }
  });
}

}  // namespace

void wide_forward(const Params& p, bool on_cache, Context& context) {
  gpu::with_float_type(p.dtype, [&](auto type) {
    using Tiling = WideForward<decltype(type)>;
    launch_kv_splits<Tiling, wide_forward_kernel<Tiling>>("the portable forward kernel for wide heads", p,
                                                          on_cache, context);
  });
}

}  // namespace twinattn::attention::portable
