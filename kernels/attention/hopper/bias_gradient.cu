// The bias's gradient. A block owns one tile of it and recomputes every score tile that was broadcast from
// there, so the sum needs no atomics and no temporary, and is the same on every run.
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/score_gradient.h"
#include "kernels/attention/hopper/store.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kQueries = 128, kThreads = 2 * sm90::kWarpgroupThreads;

// The axes are (key tile, query tile, head, batch), the fastest first.
struct BiasArguments {
  TokenMap q, k, v, dout;
  Params p;
  Pairs dbias;
  QueryTiles query_tiles;
  TileMap tile_map;
  Scaling scaling;
  int sizes[4];
  bool summed[4];
  bool stores_directly;
};

template <int kHeadSize>
struct Storage {
  static constexpr int kKeys = kHeadSize == 256 ? 64 : 96, kStages = kHeadSize == 256 ? 1 : 2;
  using QueryTile = sm90::Tile<kQueries, kHeadSize>;
  using KeyTile = sm90::Tile<kKeys, kHeadSize>;

  struct Operands {
    QueryTile q, dout;
    KeyTile k, v;
  };
  union {
    Operands in[kStages];
    float sums[kQueries][kKeys + 1];
  };
  sm90::Pipe<kStages> pipe;
};

// Walks the score tiles that add to this block's tile, passing over those that are wholly hidden.
template <int kKeys>
struct Terms {
  int at[4];
  Item item;
  bool partial, done = false;

  TWINATTN_DEVICE explicit Terms(const BiasArguments& a) {
    uint32_t rest = blockIdx.x;
#pragma unroll
    for (int axis = 0; axis < 4; ++axis) {
      at[axis] = a.summed[axis] ? 0 : rest % a.sizes[axis];
      if (!a.summed[axis]) rest /= a.sizes[axis];
      done |= a.sizes[axis] == 0;
    }
    if (!done && !is_visible(a)) advance(a);
  }

  TWINATTN_DEVICE int first_key() const { return at[0] * kKeys; }

  TWINATTN_DEVICE void advance(const BiasArguments& a) {
    do {
      done = true;
#pragma unroll
      for (int axis = 0; axis < 4; ++axis) {
        if (!done || !a.summed[axis]) continue;
        done = ++at[axis] == a.sizes[axis];
        if (done) at[axis] = 0;
      }
    } while (!done && !is_visible(a));
  }

 private:
  TWINATTN_DEVICE bool is_visible(const BiasArguments& a) {
    item = {at[3], at[2], at[1] * kQueries, sequence_of(a.p, at[3])};
    const int stop = lesser(item.first + kQueries, item.sequence.q_length);
    const Range keys = keys_of_any(a.p, item.sequence, item.first, stop);
    if (stop <= item.first || greater(keys.begin, first_key()) >= lesser(keys.end, first_key() + kKeys))
      return false;
    const TileKind kind = a.tile_map ? a.tile_map(item.b, item.head, at[1], at[0]) : TileKind::visible;
    partial = kind == TileKind::partial;
    return kind != TileKind::hidden;
  }
};

template <int kKeys>
TWINATTN_DEVICE void write_sums(const BiasArguments& a, const int (&at)[4],
                                float (&sums)[kQueries][kKeys + 1]) {
  const int own = threadIdx.x;
  if (a.summed[0] && own < kQueries) {
    for (int j = 1; j < kKeys; ++j) sums[own][0] += sums[own][j];
  }
  __syncthreads();
  if (a.summed[1] && own < kKeys) {
    for (int i = 1; i < kQueries; ++i) sums[0][own] += sums[i][own];
  }
  __syncthreads();
  const int first_key = at[0] * kKeys, first_query = at[1] * kQueries;
  const int keys = a.summed[0] ? 1 : lesser(kKeys, a.p.kv_tokens - first_key);
  const int queries = a.summed[1] ? 1 : lesser(kQueries, a.p.q_tokens - first_query);
  for (int i = own / 32; i < queries; i += kThreads / 32) {
    const int64_t row = a.dbias.offset(at[3], at[2], first_query + i, first_key);
    for (int j = own % 32; j < keys; j += 32)
      gpu::store_float(a.dbias.data, a.dbias.dtype, row + j * a.dbias.key_stride, sums[i][j]);
  }
}

// One warp's view of the terms, which runs a whole ring ahead of the sum.
template <class Shared>
class OperandLoader {
 public:
  TWINATTN_DEVICE explicit OperandLoader(const BiasArguments& a) : next_(a) {}

  TWINATTN_DEVICE void load_next(const BiasArguments& a, Shared& shared) {
    if (__any_sync(sm90::kAllLanes, next_.done)) return;
    const Item& item = next_.item;
    auto& in = shared.in[at_.stage];
    sm90::Barrier& loaded = shared.pipe.acquire(at_);
    if (sm90::elect_one()) {
      loaded.arrive_expecting(sizeof(in));
      a.q.load(in.q, item.queries(item.head), item.first, loaded);
      a.k.load(in.k, item.keys(item.head / a.p.group), next_.first_key(), loaded);
      a.dout.load(in.dout, item.queries(item.head), item.first, loaded);
      a.v.load(in.v, item.keys(item.head / a.p.group), next_.first_key(), loaded);
    }
    at_.advance();
    next_.advance(a);
    __syncwarp();
  }

 private:
  Terms<Shared::kKeys> next_;
  sm90::Cursor<Shared::kStages> at_;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1) bias_gradient_kernel(const __grid_constant__ BiasArguments a) {
  using Shared = Storage<kHeadSize>;
  constexpr int kKeys = Shared::kKeys;
  // It is in the warpgroup whose turn comes second, so it seldom waits for a stage to be freed.
  constexpr int kLoadingWarp = 4;
  using Scores = ScoreTile<T, Axis::queries, kKeys>;
  auto& shared = sm90::shared_storage<Shared>();
  const Params& p = a.p;
  const int warp = sm90::uniform(threadIdx.x / 32), lane = sm90::lane_index();
  if (threadIdx.x == 0) {
    shared.pipe.init(1, kThreads / 32);
    sm90::fence_async_proxy();
  }
  __syncthreads();
  OperandLoader<Shared> loader(a);
  for (int stage = 0; warp == kLoadingWarp && stage < Shared::kStages; ++stage) loader.load_next(a, shared);

  // Terms that differ only in batch and head have the same bias.
  Terms<kKeys> tile(a);
  typename Scores::BiasPairs bias;
  const bool holds_bias = !a.summed[0] && !a.summed[1] && !__any_sync(sm90::kAllLanes, tile.done) &&
                          Scores(p, tile.item, tile.item.first + 16 * warp, tile.first_key())
                              .read_bias_pairs(bias, tile.item.head);
  auto fetch_bias = [&](typename Scores::BiasPairs& pairs) {
#pragma unroll
    for (int e = 0; e < kKeys / 4; ++e) pairs[e] = bias[e];
    return holds_bias;
  };

  const sm90::Turns<2> turns(warp / 4);
  float sums[kKeys / 2] = {};
  for (sm90::Cursor<Shared::kStages> at; !__any_sync(sm90::kAllLanes, tile.done);
       at.advance(), tile.advance(a)) {
    const int first_row = tile.item.first + 16 * warp;
    const HeldRowTerms row_terms(p, a.query_tiles, tile.item, tile.item.head, first_row);
    const HeadTerms head = head_terms(p, tile.item.b, tile.item.head);

    float scores[kKeys / 2], slopes[kKeys / 2];
    const auto& in = shared.in[at.stage];
    shared.pipe.wait(at);
    turns.take();
    sm90::start_product<T>(scores, sm90::rows_of(in.q, warp / 4 * 64), sm90::rows_of(in.k), false);
    sm90::start_product<T>(slopes, sm90::rows_of(in.dout, warp / 4 * 64), sm90::rows_of(in.v), false);
    turns.pass();
    sm90::finish_products<0>(scores, slopes);
    shared.pipe.release(at);
    if (warp == kLoadingWarp) loader.load_next(a, shared);

    const Scores view(p, tile.item, first_row, tile.first_key());
    const Range whole = Scores::wholly_visible(p, tile.item.sequence, first_row);
    const bool clipped = !whole.covers(tile.first_key(), tile.first_key() + kKeys);
    score_gradient(p, a.scaling, view, row_terms, clipped)
        .general(scores, slopes, head, tile.partial, true, fetch_bias);
    const int real_rows = tile.item.sequence.q_length - first_row - lane / 4;
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e) sums[e] += 8 * row_of(e) < real_rows ? slopes[e] : 0;
  }
  // Leaves no arrival behind for the next block.
  if (warp < 4) turns.take();

  if (a.stores_directly) {
    const Rows from_tile{static_cast<T*>(a.dbias.data) + tile.first_key(), a.dbias.batch_stride,
                         a.dbias.query_stride, a.dbias.head_stride, 1};
    return store_directly<T>(from_tile, {tile.at[3], tile.at[2], 0, p.q_tokens},
                             tile.at[1] * kQueries + 16 * warp, p.kv_tokens - tile.first_key(), sums, {1, 1});
  }
  __syncthreads();
#pragma unroll
  for (int e = 0; e < kKeys / 2; ++e)
    shared.sums[16 * warp + lane / 4 + 8 * row_of(e)][lane % 4 * 2 + column_of(e)] = sums[e];
  __syncthreads();
  write_sums<kKeys>(a, tile.at, shared.sums);
}

bool can_store_directly(const Params& p, const Pairs& dbias) {
  const Rows rows{dbias.data, dbias.batch_stride, dbias.query_stride, dbias.head_stride, dbias.key_stride};
  return dbias.dtype == p.dtype && dbias.query_stride != 0 && gpu_steps::is_vectorized(rows, p.kv_tokens, 2);
}

template <class T, int kHeadSize>
void launch_bias_gradient(const Params& p, const Gradients& g, const QueryTiles& query_tiles,
                          Context& context) {
  using Shared = Storage<kHeadSize>;
  const TileMap tile_map = build_tile_map(p, kQueries, Shared::kKeys, context);
  const int sizes[] = {ceil_div(p.kv_tokens, Shared::kKeys), ceil_div(p.q_tokens, kQueries), p.heads,
                       p.batch};
  const int64_t strides[] = {g.dbias.key_stride, g.dbias.query_stride, g.dbias.head_stride,
                             g.dbias.batch_stride};
  if (context.sizing) return;

  BiasArguments a{make_token_map<typename Shared::QueryTile>(p, Axis::queries, p.q, p.head_size),
                  make_token_map<typename Shared::KeyTile>(p, Axis::keys, p.k, p.head_size),
                  make_token_map<typename Shared::KeyTile>(p, Axis::keys, p.v, p.value_size),
                  make_token_map<typename Shared::QueryTile>(p, Axis::queries, g.dout, p.value_size),
                  p,
                  g.dbias,
                  query_tiles,
                  tile_map,
                  Scaling(p)};
  a.stores_directly = can_store_directly(p, g.dbias);
  int64_t blocks = 1;
  for (int axis = 0; axis < 4; ++axis) {
    a.sizes[axis] = sizes[axis];
    a.summed[axis] = strides[axis] == 0;
    if (!a.summed[axis]) blocks *= sizes[axis];
  }
  require(blocks <= INT_MAX, "bias must have at most 2^31 tiles to be differentiated, got ", blocks);
  sm90::launch<bias_gradient_kernel<T, kHeadSize>>(context, sm90::Start::in_order, blocks, kThreads,
                                                   sizeof(Shared), a);
}

}  // namespace

void write_bias_gradient(const Params& p, const Gradients& g, const QueryTiles& query_tiles,
                         Context& context) {
  with_half_type(p.dtype, [&](auto zero) {
    with_bucket<false>(
        p, [&](auto size) { launch_bias_gradient<decltype(zero), size.value>(p, g, query_tiles, context); });
  });
}

}  // namespace twinattn::attention::hopper
