#pragma once

#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/portable/attend.h"
#include "kernels/attention/portable/key_sources.h"
#include "kernels/attention/portable/plan.h"
#include "kernels/attention/portable/schedule.h"
#include "kernels/core/schedules.h"

// The work of the forward kernels that serve calls with and without a cache. A KV split is a tile of rows
// with all of its keys, or with the part of them that falls in a block's even share.
namespace twinattn::attention::portable {

struct KvSplits {
  bool in_shares;  // of `split`; otherwise they are the tiles of `schedule`
  CacheSplit split;
  Schedule schedule;
  TileMap map;
  Vectorized vectorized;
};

struct TileSplit {
  int b;
  Sequence sequence;  // its keys are the KV split's
  GroupRows rows;
  int count;  // of the rows that must be written
  int slot;   // as in KvSplit

  TWINATTN_DEVICE int query(const Params&, int row) const { return rows(row).i; }
  TWINATTN_DEVICE int head(const Params&, int row) const { return rows(row).h; }
};

// Calls run(kv_split) in the whole block, from one place, so that both kinds of KV split meet the same code.
template <class Tiling, class Run>
TWINATTN_DEVICE void for_each_kv_split(const Params& p, const KvSplits& kv_splits, Run run) {
  using Shares =
      CacheWalk<Tiling::kThreads, Tiling::kQueries, Tiling::kKeys, Tiling::kServed == Features::cached>;
  __shared__ typename Shares::Scratch scratch;
  Shares shares(p, kv_splits.split, scratch, threadIdx.x == 0, [] { __syncthreads(); });
  const Schedule& schedule = kv_splits.schedule;
#pragma unroll 1
  for (int64_t index = gpu::block_index();; index += int64_t(gridDim.x) * gridDim.y) {
    TileSplit kv_split;
    if (kv_splits.in_shares) {
      KvSplit share;
      if (!shares.next(p, kv_splits.split, share)) return;
      kv_split = {share.b,
                  share.sequence,
                  {share.first_row, share.kv_head * p.group, p.group},
                  share.rows,
                  share.slot};
      kv_split.sequence.k_first = share.keys.begin;
      kv_split.sequence.k_length = share.keys.end;
    } else {
      if (index >= schedule.lines * schedule.tiles()) return;
      const Assignment work = schedule.assignment(index);
      const Sequence s = sequence_of(p, work.b);
      // Nothing else marks an invalid sequence of a cache that is not packed.
      const int queries = p.cu_seqlens_q || p.q_lengths ? s.q_length : s.q_extent;
      const int first = work.tile * Tiling::kQueries;
      const int count = lesser(queries * schedule.group - first, Tiling::kQueries);
      if (count <= 0) continue;
      kv_split = {work.b, s, {first, work.h, schedule.group}, count, -1};
    }
    run(kv_split);
    __syncthreads();
  }
}

template <class Tiling>
TWINATTN_DEVICE KeyTiles<Tiling::kKeys> key_tiles_of(const Params& p, const KvSplits& kv_splits,
                                                     const TileSplit& kv_split) {
  const GroupRows& rows = kv_split.rows;
  KeyTiles<Tiling::kKeys> tiles(p, kv_split.sequence, queries_in(rows, kv_split.count, kv_split.sequence));
  if (Tiling::kServed == Features::general && kv_splits.map) {
    tiles.use_map(kv_splits.map, kv_split.b, rows.first_head, rows.group,
                  rows.group > 1 ? 0 : rows.first / Tiling::kQueries);
  } else if (!p.batch_invariant) {
    tiles.start_at_first_key();
  }
  return tiles;
}

// Writes the warp's rows, whose columns start at `left`.
template <class Tiling>
TWINATTN_DEVICE void write_kv_split(WarpSoftmax<Tiling>& softmax, const Params& p, const KvSplits& kv_splits,
                                    const TileSplit& kv_split, int left) {
  using T = typename Tiling::T;
  using Output = typename Tiling::Output;
#pragma unroll
  for (int y = 0; y < Output::kRows; ++y) {
    const RunningRow<float> state = softmax.whole_row(y);
    const int row = Tiling::top() + Output::row(y);
    if (row >= kv_split.count) continue;
    const CacheRowWriter writer(p, kv_splits.split, kv_split, row, state.maximum, state.sum,
                                left + Output::column(0) == 0);
    if (kv_splits.vectorized.out) {
#pragma unroll
      for (int x = 0; x < Output::kColumns; x += kRun) {
        const int column = left + Output::column(x);
        if (column < p.value_size) writer.write_run<T, kRun>(column, &softmax.out(y, x));
      }
      continue;
    }
    // A loop cannot index registers, so the row goes through the stack.
    float values[Output::kColumns];
#pragma unroll
    for (int x = 0; x < Output::kColumns; ++x) values[x] = softmax.out(y, x);
#pragma unroll 4
    for (int x = 0; x < Output::kColumns; ++x) {
      const int column = left + Output::column(x);
      if (column < p.value_size) writer.write_run<T, 1>(column, values + x);
    }
  }
}

template <class Tiling, auto Kernel>
void launch_kv_splits(const char* action, const Params& p, bool on_cache, Context& context) {
  if (p.batch == 0 || p.q_tokens == 0) return;
  const TileShape shape{Tiling::kQueries, Tiling::kWidth, Tiling::kBlocks, Tiling::kKeys};
  const KvSplitPlan plan = plan_kv_splits(p, on_cache, shape, gpu::multiprocessors(context));
  record_schedule(ScheduleKind::tiles, context);
  if (plan.group > 1) record_schedule(ScheduleKind::grouped_rows, context);
  if (p.page_table) record_schedule(ScheduleKind::paged, context);

  KvSplits kv_splits{};
  kv_splits.in_shares = plan.in_shares;
  kv_splits.vectorized = {gpu_steps::is_vectorized(p.q, p.head_size, size_of(p.dtype)),
                          gpu_steps::is_vectorized(p.k, p.head_size, size_of(p.kv_dtype)),
                          gpu_steps::is_vectorized(p.v, p.value_size, size_of(p.kv_dtype)),
                          gpu_steps::is_vectorized(p.out, p.value_size, size_of(p.dtype))};
  kv_splits.map = build_rows_map(p, plan.group, Tiling::kQueries, Tiling::kKeys, context);
  if (plan.in_shares) {
    kv_splits.split = plan_cache_split(p, Tiling::kQueries, Tiling::kKeys, Tiling::kBlocks, context);
  } else {
    kv_splits.split.unit_blocks = 1;  // leaves nothing to share out or to merge
    kv_splits.schedule = schedule_tiles(p, {Side::queries, Tiling::kQueries, {}, plan.group}, context);
  }
  const int64_t blocks = plan.in_shares ? kv_splits.split.blocks() : kv_splits.schedule.blocks;
  gpu::launch<Kernel>(action, {blocks, Tiling::kThreads, Tiling::kSharedBytes}, context, p, kv_splits);
  merge_partials(p, kv_splits.split, context);
}

}  // namespace twinattn::attention::portable
