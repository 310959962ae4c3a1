// Attention over a KV cache: the forward loop, with the query heads of one KV head packed into a tile's rows.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {
namespace {

struct Vectorized {
  bool q, k, v;
};

// A warp's rows of a piece. One that is not in use repeats the last.
struct PackedQueries {
  const Params& p;
  const CachePiece& piece;
  int top;

  TWINATTN_DEVICE Query operator()(int row) const {
    row = lesser(top + row, piece.rows - 1);
    return {piece.query(p, row), piece.head(p, row)};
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

// attend()'s source for one piece. Its tiles count from the piece's first key.
template <class Tiling>
struct CacheSource {
  using Scores = typename Tiling::Scores;
  static constexpr int kThreads = Tiling::kThreads, kKeys = Tiling::kKeys;

  const Params& p;
  const CachePiece& piece;
  Vectorized vectorized;
  Sequence s;  // with only the piece's keys
  Range unmasked, tiles;

  TWINATTN_DEVICE CacheSource(const Params& p, const CachePiece& piece, Vectorized vectorized)
      : p(p), piece(piece), vectorized(vectorized), s(piece.sequence) {
    s.k_first = piece.keys.begin;
    s.k_length = piece.keys.end;
    unmasked = keys_of_all(p, s, piece.query(p, 0), piece.query(p, piece.rows - 1) + 1);
    tiles = {0, piece.keys.empty() ? 0 : ceil_div(piece.keys.end - piece.keys.begin, kKeys)};
  }

  TWINATTN_DEVICE int top() const { return gpu::warp_index() * Tiling::kWarpRows; }
  TWINATTN_DEVICE int first_key(int tile) const { return s.k_first + tile * kKeys; }
  TWINATTN_DEVICE int first_tile() const { return 0; }
  TWINATTN_DEVICE int next_tile(int tile) const { return tile + 1; }
  TWINATTN_DEVICE bool has_rows() const { return top() < piece.rows; }

  TWINATTN_DEVICE void start_queries() const {
    start_gather<kThreads>(Tiling::queries(), p.q, p.head_size, vectorized.q, [&](int row) {
      return SourceRow{p.q.offset(piece.b, s.q_start + piece.query(p, row), piece.head(p, row)),
                       row < piece.rows, false};
    });
  }

  TWINATTN_DEVICE SourceRow cache_row(const Rows& cache, int j, bool is_key) const {
    if (j >= s.k_length) return {};
    const Slot slot = slot_of(p, piece.b, j);
    return {cache.offset(slot.page, slot.token, piece.kv_head), slot.valid, is_key && !slot.valid};
  }
  TWINATTN_DEVICE void start_keys(int tile) const {
    start_gather<kThreads>(Tiling::keys(), p.k, p.head_size, vectorized.k,
                           [&](int row) { return cache_row(p.k, first_key(tile) + row, true); });
  }
  TWINATTN_DEVICE void start_values(int tile) const {
    start_gather<kThreads>(Tiling::values(), p.v, p.value_size, vectorized.v,
                           [&](int row) { return cache_row(p.v, first_key(tile) + row, false); });
  }

  TWINATTN_DEVICE void adjust(Scores& scores, int tile) const {
    const Place<PackedQueries> at{p, s, piece.b, {p, piece, top()}, first_key(tile)};
    apply_scale(scores, p);
    apply_softcap(scores, p, [](float, int, int) {});
    apply_alibi(scores, at);
    if (!unmasked.covers(first_key(tile), first_key(tile + 1))) hide_out_of_range(scores, at);
  }
  TWINATTN_DEVICE void drop(Scores&, int) const {}
};

template <class Tiling>
TWINATTN_KERNEL(Tiling::kThreads, Tiling::kBlocks)
void cached_kernel(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT CacheSplit split,
                   Vectorized vectorized) {
  using Output = typename Tiling::Output;
  using Walk = CacheWalk<Tiling::kThreads, Tiling::kQueries, Tiling::kKeys>;
  __shared__ typename Walk::Scratch scratch;
  Walk walk(p, split, scratch, threadIdx.x == 0, [] { __syncthreads(); });
  for (CachePiece piece; walk.next(p, split, piece); __syncthreads()) {
    CacheSource<Tiling> source(p, piece, vectorized);
    RunningRows<Tiling> rows(1);
    attend(rows, source);
#pragma unroll
    for (int y = 0; y < Output::kRows; ++y) {
      const float sum = row_sum(rows.sum[y]);
      const int row = source.top() + Output::row(y);
      if (row >= piece.rows) continue;
      const CacheRowWriter write(p, split, piece, row, rows.maximum[y], sum, Output::column(0) == 0);
      // The writer is too long to unroll, and a loop cannot index registers, so the row goes through the
      // stack.
      float values[Output::kColumns];
#pragma unroll
      for (int x = 0; x < Output::kColumns; ++x) values[x] = rows.out(y, x);
#pragma unroll 4
      for (int x = 0; x < Output::kColumns; ++x) {
        if (Output::column(x) < p.value_size) write(Output::column(x), values[x]);
      }
    }
  }
}

template <class Tiling>
void launch_cached(const Params& p, Context& context) {
  const int bytes = size_of(p.dtype);
  const Vectorized vectorized{gpu_steps::is_vectorized(p.q, p.head_size, bytes),
                              gpu_steps::is_vectorized(p.k, p.head_size, bytes),
                              gpu_steps::is_vectorized(p.v, p.value_size, bytes)};
  const CacheSplit split = plan_cache_split(p, Tiling::kQueries, Tiling::kKeys, Tiling::kBlocks, context);
  gpu::launch<cached_kernel<Tiling>>("the portable kernel for a cache",
                                     {split.blocks(), Tiling::kThreads, Tiling::kSharedBytes}, context, p,
                                     split, vectorized);
  merge_partials(p, split, context);
}

}  // namespace

void cached(const Params& p, Context& context) {
  with_type_and_width(p, GeneralWidths{}, [&](auto type, auto width) {
    launch_cached<decltype(short_forward_tiling<decltype(type), decltype(width)::value>())>(p, context);
  });
}

}  // namespace twinattn::attention::portable
