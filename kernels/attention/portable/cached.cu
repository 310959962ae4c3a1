// Attention over a KV cache: the forward loop, with the query heads of one KV head packed into a tile's rows.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/schedule.h"
#include "kernels/attention/portable/split.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {
namespace {

struct Packing {
  int heads, tokens;  // in one tile
  int slices;         // tiles that one token's group needs
  bool q_vectorized, k_vectorized, v_vectorized;
};

// Heads count fastest. A row that is not in use stands for the query at `stop`.
struct PackedQueries {
  int first, stop, first_head, heads, top;

  TWINATTN_DEVICE Query operator()(int row) const {
    return {lesser(first + (top + row) / heads, stop), first_head + (top + row) % heads};
  }
};

// A row that is not there is zeros. A spoiled one is NaN, which reaches exactly the queries that see it.
struct SourceRow {
  int64_t offset;
  bool present, spoiled;
};

template <int Threads, class Tile, class Locate>
TWINATTN_DEVICE void start_gather(Tile& tile, const Rows& rows, int features, bool vectorized,
                                  Locate locate) {
  using T = typename Tile::Element;
  const T* data = static_cast<const T*>(rows.data);
  const T nan = gpu::from_float<T>(NAN);
  if (vectorized) {
    return for_each_vector<Threads, Tile>([&](int row) {
      const SourceRow source = locate(row);
      return [=, &tile](int column) {
        if (!source.spoiled)
          return copy_16(tile.at(row, column), data + source.offset + column,
                         source.present && column < features);
        for (int e = 0; e < Tile::kVector; ++e) *tile.at(row, column + e) = nan;
      };
    });
  }
#pragma unroll 1
  for (int row = gpu::warp_index(); row < Tile::kHeight; row += Threads / gpu::kWarpSize) {
    const SourceRow source = locate(row);
#pragma unroll
    for (int column = gpu::lane_index(); column < Tile::kWidth; column += gpu::kWarpSize) {
      const bool present = source.present && column < features;
      *tile.at(row, column) = source.spoiled ? nan
                              : present      ? data[source.offset + column * rows.feature_stride]
                                             : T{};
    }
  }
}

// attend()'s source for one part of a cache.
template <class Tiling>
struct CacheSource {
  using Scores = typename Tiling::Scores;
  static constexpr int kThreads = Tiling::kThreads, kKeys = Tiling::kKeys;

  const Params& p;
  const Sequence& s;
  const Packing& packing;
  int b, kv_head;
  PackedQueries queries;
  Range keys, unmasked, tiles;

  TWINATTN_DEVICE int first_tile() const { return tiles.begin; }
  TWINATTN_DEVICE int next_tile(int tile) const { return tile + 1; }
  TWINATTN_DEVICE bool has_rows() const {
    return queries.top < (queries.stop - queries.first) * queries.heads;
  }

  TWINATTN_DEVICE void start_queries() const {
    start_gather<kThreads>(Tiling::queries(), p.q, p.head_size, packing.q_vectorized, [&](int row) {
      const Query query = queries(row - queries.top);
      return SourceRow{p.q.offset(b, s.q_start + query.i, query.h), query.i < queries.stop, false};
    });
  }

  TWINATTN_DEVICE SourceRow cache_row(const Rows& cache, int j, bool is_key) const {
    if (!keys.contains(j)) return {};
    const Slot slot = slot_of(p, b, j);
    return {cache.offset(slot.page, slot.token, kv_head), slot.valid, is_key && !slot.valid};
  }
  TWINATTN_DEVICE void start_keys(int tile) const {
    start_gather<kThreads>(Tiling::keys(), p.k, p.head_size, packing.k_vectorized,
                           [&](int row) { return cache_row(p.k, tile * kKeys + row, true); });
  }
  TWINATTN_DEVICE void start_values(int tile) const {
    start_gather<kThreads>(Tiling::values(), p.v, p.value_size, packing.v_vectorized,
                           [&](int row) { return cache_row(p.v, tile * kKeys + row, false); });
  }

  TWINATTN_DEVICE void adjust(Scores& scores, int tile) const {
    const Place<PackedQueries> at{p, s, b, queries, tile * kKeys};
    apply_scale(scores, p);
    apply_softcap(scores, p, [](float, int, int) {});
    apply_alibi(scores, at);
    if (!unmasked.covers(tile * kKeys, (tile + 1) * kKeys)) hide_out_of_range(scores, at);
  }
  TWINATTN_DEVICE void drop(Scores&, int) const {}
};

template <class Output, class Write>
TWINATTN_DEVICE void for_each_feature(Output& out, int y, int features, Write write) {
#pragma unroll
  for (int x = 0; x < Output::kColumns; ++x) {
    if (Output::column(x) < features) write(Output::column(x), out(y, x));
  }
}

template <class Tiling>
TWINATTN_KERNEL(Tiling::kThreads, Tiling::kBlocks)
void cached_kernel(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT Packing packing,
                   const TWINATTN_GRID_CONSTANT Split split, const TWINATTN_GRID_CONSTANT Schedule schedule) {
  using T = typename Tiling::T;
  using Output = typename Tiling::Output;
  static_assert(Split::kKeyStep % Tiling::kKeys == 0);
  const Assignment work = schedule.assignment();
  if (!work.exists) return;
  const int b = work.b, kv_head = work.h % p.kv_heads, slice = work.h / p.kv_heads % packing.slices;
  const int part = work.h / p.kv_heads / packing.slices;
  const Sequence s = sequence_of(p, b);
  const Split::Parts parts = split.parts_of(p, s);
  // An invalid sequence has no keys, but still has its rows to mark.
  const int first = work.tile * packing.tokens, stop = lesser(first + packing.tokens, s.q_extent);
  if (first >= stop || part >= parts.count) return;

  const PackedQueries queries{first, stop, kv_head * p.group + slice * packing.heads,
                              lesser(packing.heads, p.group - slice * packing.heads),
                              gpu::warp_index() * Tiling::kWarpRows};
  const Range seen = keys_of_any(p, s, first, stop), own = parts.keys(part);
  const Range keys{greater(seen.begin, own.begin), lesser(seen.end, own.end)};
  CacheSource<Tiling> source{p,
                             s,
                             packing,
                             b,
                             kv_head,
                             queries,
                             keys,
                             keys_of_all(p, s, first, stop),
                             tiles_of(keys, Tiling::kKeys)};
  RunningRows<Tiling> rows(1);
  attend(rows, source);

#pragma unroll
  for (int y = 0; y < Output::kRows; ++y) {
    const float sum = row_sum(s.valid ? rows.sum[y] : NAN);
    const Query query = queries(Output::row(y));
    if (query.i >= stop) continue;
    const int token = s.q_start + query.i;
    const bool leads = Output::column(0) == 0;
    if (parts.count > 1) {
      float* partial = split.partial(p, b, token, query.h, part);
      for_each_feature(rows.out, y, p.value_size, [&](int column, float value) { partial[column] = value; });
      if (leads) partial[p.value_size] = rows.maximum[y], partial[p.value_size + 1] = sum;
    } else {
      const FinishedRow<float> row = finish_row(p, b, query.h, rows.maximum[y], sum);
      T* out = p.out.row<T>(b, token, query.h);
      for_each_feature(rows.out, y, p.value_size, [&](int column, float value) {
        out[column * p.out.feature_stride] = gpu::from_float<T>(value * row.out_scale);
      });
      if (leads) store_stats(p, b, token, query.h, row.stats);
    }
  }
}

template <class Tiling>
void launch_cached(const Params& p, Context& context) {
  const int heads = std::min(p.group, Tiling::kQueries), bytes = size_of(p.dtype);
  const Packing packing{heads,
                        Tiling::kQueries / heads,
                        ceil_div(p.group, heads),
                        gpu_steps::is_vectorized(p.q, p.head_size, bytes),
                        gpu_steps::is_vectorized(p.k, p.head_size, bytes),
                        gpu_steps::is_vectorized(p.v, p.value_size, bytes)};
  const int blocks_a_tile = p.kv_heads * packing.slices;
  const int64_t tiles = ceil_div(p.q_tokens, packing.tokens);
  const Split split = plan_split(
      p, (p.cu_seqlens_q ? std::max<int64_t>(tiles, p.batch) : tiles * p.batch) * blocks_a_tile, context);
  const Schedule schedule =
      plan_schedule(p, Side::queries, packing.tokens, blocks_a_tile * split.most_parts, context);
  gpu::launch<cached_kernel<Tiling>>("the portable kernel for a cache",
                                     {schedule.blocks(), Tiling::kThreads, Tiling::kSharedBytes}, context, p,
                                     packing, split, schedule);
  merge_parts(p, split, context);
}

}  // namespace

void cached(const Params& p, Context& context) {
  with_type_and_width(p, [&](auto type, auto width) {
    launch_cached<decltype(general_forward_tiling<decltype(type), decltype(width)::value>())>(p, context);
  });
}

}  // namespace twinattn::attention::portable
