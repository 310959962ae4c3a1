#include "kernels/attention/hopper/row_terms.h"

#include "kernels/core/schedules.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kThreads = 256, kPreparingBlocks = 4, kRoundingBlocks = 2;  // on a multiprocessor
constexpr int kMostQueries = 128;

struct TileArguments {
  Params p;
  Gradients g;
  QueryTiles tiles;
};

// Heads run fastest, as they lie side by side in the usual layout.
struct BlockTile : DqTile {
  // Of all heads. Only the device knows it for a packed batch, whose blocks therefore take several.
  static TWINATTN_DEVICE int count(const Params& p, const QueryTiles& tiles) {
    return (tiles.tiles_before ? tiles.tiles_before[p.batch] : tiles.tiles) * p.heads;
  }

  TWINATTN_DEVICE BlockTile(const Params& p, const QueryTiles& tiles, uint32_t number) {
    const int tile = number / p.heads;
    h = number % p.heads;
    index = int64_t(h) * tiles.tiles + tile;
    if (tiles.tiles_before) {
      b = 0;
      for (int step = 1 << (31 - __clz(p.batch)); step > 0; step /= 2) {
        if (b + step < p.batch && tiles.tiles_before[b + step] <= tile) b += step;
      }
    } else {
      b = tile / tiles.sequence_tiles;
    }
    const Sequence s = sequence_of(p, b);
    const int first = (tile - tiles.first_tile(b)) * tiles.queries;
    token = s.q_start + first;
    rows = clamp<int>(s.q_length - first, 0, tiles.queries);
  }
};

template <class T>
TWINATTN_DEVICE void prepare_tile(const TileArguments& a, const BlockTile& tile) {
  constexpr int kRowThreads = 8, kPasses = kMostQueries * kRowThreads / kThreads;
  __shared__ float dots[kMostQueries];
  const Params& p = a.p;
  const int own = threadIdx.x;
  RowStats<float> stats{-kInfinity, 0};
  if (own < tile.rows) stats = load_stats<float>(p, tile.b, tile.token + own, tile.h);
  float sums[kPasses] = {};
  for (int feature = own % kRowThreads * 8; feature < p.value_size; feature += kRowThreads * 8) {
    uint4 out[kPasses] = {}, dout[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = (pass * kThreads + own) / kRowThreads;
      if (row >= tile.rows) continue;
      out[pass] = *reinterpret_cast<const uint4*>(p.out.row<T>(tile.b, tile.token + row, tile.h) + feature);
      dout[pass] =
          *reinterpret_cast<const uint4*>(a.g.dout.row<T>(tile.b, tile.token + row, tile.h) + feature);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sums[pass] += dot<T>(out[pass], dout[pass]);
  }
  if (a.tiles.dq && !a.tiles.progress) {
    float4* dq = reinterpret_cast<float4*>(a.tiles.dq_of(tile.index));
    for (int e = own; e < int(a.tiles.queries) * a.tiles.features / 4; e += kThreads) dq[e] = {0, 0, 0, 0};
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    dots[(pass * kThreads + own) / kRowThreads] = gpu::warp_sum<kRowThreads>(sums[pass]);

  __syncthreads();

  const int queries = a.tiles.queries;
  const QueryTerms query(stats,
                         row_delta(a.g, tile.b, tile.token + own, tile.h, stats, dots[own % kMostQueries]));
  const int any_maximum = __syncthreads_or(query.maximum != 0);
  if (own >= queries) return;
  float* terms = a.tiles.terms_of(tile.index);
  terms[own] = query.offset;
  terms[queries + own] = query.delta;
  terms[2 * queries + own] = query.maximum;
  if (own == 0) reinterpret_cast<int*>(terms)[3 * queries] = any_maximum;
}

template <class T>
__global__ void __launch_bounds__(kThreads, kPreparingBlocks)
    prepare_tiles(const __grid_constant__ TileArguments a) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  const DqProgress& progress = a.tiles.progress;
  if (const int64_t own = int64_t(blockIdx.x) * kThreads + threadIdx.x; own < progress.counters)
    progress.claimed[own] = 0;
  for (int number = blockIdx.x; number < BlockTile::count(a.p, a.tiles); number += gridDim.x) {
    const BlockTile tile(a.p, a.tiles, number);
    if (tile.rows > 0) prepare_tile<T>(a, tile);
  }
}

// A warp scales and rounds 8 queries of a tile, from its row `first`.
template <class T>
TWINATTN_DEVICE void round_queries(const TileArguments& a, const DqTile& tile, int first) {
  constexpr int kSteps = kWidestOnePass / 32;
  const Params& p = a.p;
  const int lane = sm90::lane_index(), queries = a.tiles.queries;
  const float2* const from =
      reinterpret_cast<const float2*>(a.tiles.dq_of(tile.index)) + 8 * first + first_pair_to_round(queries);
  float2 sums[kSteps][4] = {};
#pragma unroll
  for (int e = 0; e < 4 * kSteps; ++e) {
    if (e / 4 * 32 + (lane & 16) < p.head_size)
      sums[e / 4][e % 4] = __ldcg(from + e / 4 * 16 * queries + e % 4 * 16);
  }
  T* const to = a.g.dq.row<T>(tile.b, tile.token + first + lane / 4, tile.h) + lane % 4 * 8;
  const int room = first + lane / 4 < tile.rows ? p.head_size - lane % 4 * 8 : 0;
  const float scale = p.score_scale<float>();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 rounded = round_pairs<T>(sums[step], scale);
    if (32 * step < room) sm90::store_global(to + 32 * step, rounded);
  }
}

template <class T>
TWINATTN_DEVICE void round_tile(const TileArguments& a, const BlockTile& tile) {
  for (int first = threadIdx.x / 32 * 8; first < tile.rows; first += kThreads / 32 * 8)
    round_queries<T>(a, tile, first);
}

template <class T>
__global__ void __launch_bounds__(kThreads, kRoundingBlocks)
    round_dq(const __grid_constant__ TileArguments a) {
  // In this order, a kernel that starts beside this one may read dk and dv.
  gpu::wait_for_previous_kernel();
  gpu::let_next_kernel_start();
  // The tiles that were added to last are still in L2.
  const int heads = a.p.heads, last = BlockTile::count(a.p, a.tiles) - 1 - int(blockIdx.x);
  const int* const rounded = a.tiles.progress.rounded;
  for (int64_t first = last; first >= 0; first -= int64_t(32) * gridDim.x) {
    const int own = greater<int64_t>(first - int64_t(sm90::lane_index()) * gridDim.x, -1);
    const bool is_left = own >= 0 && !(rounded && rounded[own % heads * a.tiles.tiles + own / heads]);
    for (uint32_t lanes = __ballot_sync(sm90::kAllLanes, is_left); lanes; lanes &= lanes - 1)
      round_tile<T>(a, BlockTile(a.p, a.tiles, first - (__ffs(lanes) - 1) * gridDim.x));
  }
}

int64_t blocks_for(const Params& p, const QueryTiles& tiles, const Context& context) {
  constexpr int kPackedBlocksEach = 16;
  const int64_t most = int64_t(tiles.tiles) * p.heads;
  return tiles.tiles_before ? std::min<int64_t>(most, kPackedBlocksEach * gpu::multiprocessors(context))
                            : most;
}

DqProgress make_progress(const Params& p, const QueryTiles& tiles, DqKeeping keeping, Context& context) {
  record_schedule(ScheduleKind::kept_dq, context);
  const int groups = p.batch * p.kv_heads, counters = 1 + 2 * groups + tiles.tiles * p.heads;
  int* const first = context.scratch<int>(counters);
  return {first,
          first + 1,
          first + 1 + groups,
          first + 1 + 2 * groups,
          counters,
          keeping == DqKeeping::as_needed ? 0 : tiles.tiles * p.heads,
          uint32_t(p.heads),
          uint32_t(tiles.sequence_tiles),
          uint32_t(tiles.sequence_tiles * p.group)};
}

}  // namespace

QueryTiles prepare_query_tiles(const Params& p, const Gradients& g, const PassesPlan& plan, int queries,
                               int dq_features, Context& context) {
  const Tiles cover{Axis::queries, RowLayout::of_tokens(queries), plan.filter};
  QueryTiles tiles{uint32_t(queries), dq_features, cover.most(p, p.heads), ceil_div(p.q_tokens, queries)};
  if (p.cu_seqlens_q) tiles.tiles_before = count_tiles(p, cover, context);
  const int64_t count = int64_t(tiles.tiles) * p.heads;
  tiles.terms = context.scratch<float>(count * (3 * queries + 4));
  if (dq_features) tiles.dq = context.scratch<float>(count * queries * dq_features);
  if (plan.keeping != DqKeeping::by_kernels) tiles.progress = make_progress(p, tiles, plan.keeping, context);
  with_half_type(p.dtype, [&](auto zero) {
    sm90::launch<prepare_tiles<decltype(zero)>>(context, blocks_for(p, tiles, context), kThreads, 0,
                                                TileArguments{p, g, tiles});
  });
  return tiles;
}

void finish_dq(const Params& p, const Gradients& g, const QueryTiles& tiles, Context& context) {
  // Keepers leave few tiles, and a block for each of the others would take longer than those.
  const int64_t most = blocks_for(p, tiles, context),
                resident = kRoundingBlocks * gpu::multiprocessors(context);
  with_half_type(p.dtype, [&](auto zero) {
    sm90::launch<round_dq<decltype(zero)>>(context, tiles.progress ? std::min(most, resident) : most,
                                           kThreads, 0, TileArguments{p, g, tiles});
  });
}

}  // namespace twinattn::attention::hopper
