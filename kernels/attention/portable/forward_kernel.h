#pragma once

#include "kernels/attention/portable/attend.h"
#include "kernels/attention/portable/visible_keys.h"

namespace twinattn::attention::portable {

// attend()'s source for a tile of one head's queries.
template <class Tiling, class Visible = VisibleKeys<Tiling::kQueries, Tiling::kKeys, Tiling::kGeneral>>
struct DenseSource : Visible {
  using T = typename Tiling::T;
  using Scores = typename Tiling::Scores;
  using Visible::work;
  static constexpr int kThreads = Tiling::kThreads, kKeys = Tiling::kKeys;

  const Params& p;
  const Sequence& s;
  Matrix<T> k, v;

  TWINATTN_DEVICE DenseSource(const Params& p, const Sequence& s, const TileMap& map, const Assignment& work)
      : Visible(p, s, map, work),
        p(p),
        s(s),
        k(matrix_of<T>(p.k, work.b, s.k_start, work.h / p.group, this->keys, p.head_size)),
        v(matrix_of<T>(p.v, work.b, s.k_start, work.h / p.group, this->keys, p.value_size)) {}

  TWINATTN_DEVICE void start_queries() const {
    const Matrix<T> q = matrix_of<T>(p.q, work.b, s.q_start, work.h, {0, s.q_length}, p.head_size);
    start_load<kThreads>(Tiling::queries(), q, work.tile * Tiling::kQueries);
  }
  TWINATTN_DEVICE void start_keys(int tile) const { start_load<kThreads>(Tiling::keys(), k, tile * kKeys); }
  TWINATTN_DEVICE void start_values(int tile) const {
    start_load<kThreads>(Tiling::values(), v, tile * kKeys);
  }
  TWINATTN_DEVICE bool has_rows() const { return true; }

  TWINATTN_DEVICE Place<ConsecutiveQueries> place(int tile) const {
    const int first = work.tile * Tiling::kQueries + gpu::warp_index() * Tiling::kWarpRows;
    return {p, s, work.b, {first, work.h}, tile * kKeys};
  }

  TWINATTN_DEVICE void adjust(Scores& scores, int tile) const {
    if constexpr (Tiling::kGeneral) {
      apply_scale(scores, p);
      apply_features<T>(scores, place(tile), this->kind(tile), [](float, int, int) {});
    }
    if (!this->unmasked.covers(tile * kKeys, (tile + 1) * kKeys)) hide_out_of_range(scores, place(tile));
  }

  TWINATTN_DEVICE void drop([[maybe_unused]] Scores& weights, [[maybe_unused]] int tile) const {
    if constexpr (Tiling::kGeneral) {
      if (!p.dropout) return;
      const LaneBits<Scores> kept = kept_by_dropout<Scores>(place(tile));
      weights.for_each([&](float& weight, int y, int x) { weight = kept(y, x) ? weight : 0; });
    }
  }
};

// The plain variant leaves scores unscaled until the exponential, so it needs a positive scale.
template <class Tiling>
TWINATTN_KERNEL(Tiling::kThreads, Tiling::kBlocks)
void forward_kernel(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT Schedule schedule,
                    const TWINATTN_GRID_CONSTANT TileMap map) {
  using T = typename Tiling::T;
  using Output = typename Tiling::Output;
  const Assignment work = schedule.assignment();
  if (!work.exists) return;
  const Sequence s = sequence_of(p, work.b);
  const int first = work.tile * Tiling::kQueries, top = gpu::warp_index() * Tiling::kWarpRows;
  if (first >= s.q_length) return;

  const float unit = Tiling::kGeneral ? 1 : p.scale.narrow;
  RunningRows<Tiling> rows(unit);
  DenseSource<Tiling> source(p, s, map, work);
  attend(rows, source);

  float out_scale[Output::kRows];
#pragma unroll
  for (int y = 0; y < Output::kRows; ++y) {
    const float maximum = gpu::rounded_product(rows.maximum[y], unit);
    const FinishedRow<float> row = finish_row(p, work.b, work.h, maximum, row_sum(rows.sum[y]));
    out_scale[y] = row.out_scale;
    const int i = first + top + Output::row(y);
    if (i < s.q_length && Output::column(0) == 0) store_stats(p, work.b, s.q_start + i, work.h, row.stats);
  }
  rows.out.for_each([&](float& value, int y, int) { value *= out_scale[y]; });

  // The output passes through the queries' memory, to leave in whole lines.
  if (Tiling::kQueriesInRegisters) __syncthreads();
  rows.out.write(Tiling::queries(), top, 0);
  __syncthreads();
  const Matrix<T> out = matrix_of<T>(p.out, work.b, s.q_start, work.h, {0, s.q_length}, p.value_size);
  store<Tiling::kThreads>(Tiling::queries(), out, first);
}

template <class Tiling>
void launch_forward(const Params& p, Context& context) {
  const Schedule schedule = plan_schedule(p, Side::queries, Tiling::kQueries, context);
  const TileMap map = build_tile_map(p, Tiling::kQueries, Tiling::kKeys, context);
  gpu::launch<forward_kernel<Tiling>>("the portable forward kernel",
                                      {schedule.blocks(), Tiling::kThreads, Tiling::kSharedBytes}, context, p,
                                      schedule, map);
}

}  // namespace twinattn::attention::portable
