#pragma once

#include "kernels/attention/hopper/backward_consumers.h"
#include "kernels/attention/hopper/backward_producer.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

// The backward passes over tiles, with warp specialisation: one producer and two consumer warpgroups.
namespace twinattn::attention::hopper {

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments a) {
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  gpu::let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (const TokenMap* map : {&a.q, &a.k, &a.v, &a.dout}) sm90::prefetch_tensor_map(map->map);
    shared.items.init();
    shared.held_pipe.init(1, Block::kConsumerWarps);
    shared.v_pipe.init(1, Block::kConsumerWarps);
    shared.factor_pipe.init(Block::kConsumerWarps / 2, Block::kConsumerWarps / 2);
    shared.pipe.init(1, Block::kConsumerWarps);
    shared.dp_pipe.init(1, Block::kConsumerWarps);
    for (sm90::Barrier& barrier : shared.ds_stored) barrier.init(Block::kConsumerWarps);
    shared.dq_pipe.init(Block::kConsumerWarps / 2, 1);
    shared.cleared_pipe.init(1, 1);
    shared.fence.init();
    shared.wanted_tiles = 0;
    shared.ending = false;
    sm90::fence_async_proxy();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();

  if (warp < 4) {
    sm90::shrink_registers<Block::kProducerRegisters>();
    if (warp == 0) return BackwardScheduler<Block>(a, shared).run();
    if (warp == 1) return BackwardStreamer<Block>(a, shared).run();
    if constexpr (Block::kAddsDq) {
      if (warp == 2) return add_up_dq(a, shared);
    }
    if constexpr (Block::kMayKeepDq) {
      if (DqKeeper<Block>::is_active(a)) DqKeeper<Block>(a).run(shared);
    }
  } else {
    sm90::grow_registers<Block::kConsumerRegisters>();
    if constexpr (Block::kPaired) {
      warp < 8 ? DvConsumer<Block>(a, shared, warp - 4).run() : DkConsumer<Block>(a, shared, warp - 4).run();
    } else if constexpr (Block::kAddsDq) {
      SinglePassConsumer<Block>(a, shared, warp - 4).run();
    } else if constexpr (Block::kHoldsKeys) {
      KeyConsumer<Block>(a, shared, warp - 4).run();
    } else {
      QueryConsumer<Block>(a, shared, warp - 4).run();
    }
  }
}

// `a` comes with its Params, Gradients and QueryTiles.
template <class T, class Tiling, Computes kComputes, bool kGeneral>
void launch_backward(BackwardArguments& a, const PassesPlan& plan, Context& context) {
  using Block = BackwardBlock<T, Tiling, kComputes, kGeneral>;
  const Params& p = a.p;
  constexpr bool kHoldsKeys = Block::kHoldsKeys;
  const int row_bytes = 2 * (p.head_size + p.value_size) + (Block::kAddsDq ? 4 * p.head_size : 0);
  a.split = kHoldsKeys ? plan.key_pass : plan.query_pass;
  a.tile_map = build_tile_map(p, Block::kQueries, Block::kKeys, context);
  const int64_t streamed_tiles = kHoldsKeys ? int64_t(p.group) * ceil_div(p.q_tokens, Block::kQueries)
                                            : ceil_div(p.kv_tokens, Block::kKeys);
  Stream stream{(kHoldsKeys ? row_bytes : row_bytes / p.group) / a.split.row_parts,
                !Block::kBorrowsStage && fits_ring(streamed_tiles, Block::kStages), kHoldsKeys ? 1 : p.group,
                splits_lines(p.head_size)};
  stream.is_short_lived = plan.keeping == DqKeeping::as_needed;
  const Params sizes = a.stored_ds.data ? slice_sizes(p, a.stored_ds.groups) : p;
  a.schedule = make_schedule(sizes, {Block::kHeld, RowLayout::of_tokens(Block::kHeldRows), plan.filter},
                             kHoldsKeys ? sizes.kv_heads : sizes.heads, a.split.parts, stream, context);
  if (context.sizing || a.schedule.blocks == 0) return;

  a.bias = Block::Bias::map_of(p);
  a.q = make_token_map<typename Block::QTile>(p, Axis::queries, p.q, p.head_size);
  a.dout = make_token_map<typename Block::DoutTile>(p, Axis::queries, a.g.dout, p.value_size);
  a.k = make_token_map<typename Block::KTile>(p, Axis::keys, p.k, p.head_size);
  a.v = make_token_map<typename Block::VTile>(p, Axis::keys, p.v, p.value_size);
  if (Block::kStoresByTma && a.split.parts == 1) {
    a.dk = make_token_map<typename Block::GradientTile>(p, Axis::keys, a.g.dk, p.head_size);
    a.dv = make_token_map<typename Block::GradientTile>(p, Axis::keys, a.g.dv, p.value_size);
  }
  sm90::launch<backward_kernel<Block>>(context, a.schedule.blocks, Block::kThreads, sizeof(Block), a);
}

// Each slice's dq is computed before the next slice overwrites its dS.
template <class T, class Tiling, bool kGeneral>
void launch_slices(BackwardArguments& a, const PassesPlan& plan, Context& context) {
  const Params& p = a.p;
  StoredDs& ds = a.stored_ds = StoredDs(p);
  ds.data = context.scratch<StoredDs::Chunk>(ds.head_chunks() * plan.slice_groups * p.group);
  for (const int groups = p.batch * p.kv_heads; ds.first_group < groups; ds.first_group += ds.groups) {
    ds.groups = std::min(plan.slice_groups, groups - ds.first_group);
    launch_backward<T, Tiling, Computes::dk_dv, kGeneral>(a, plan, context);
    multiply_stored_ds(p, a.g, ds, context);
  }
}

template <class T, class Tiling, bool kGeneral>
void launch_single_pass(BackwardArguments& a, const PassesPlan& plan, Context& context) {
  a.query_tiles = prepare_query_tiles(a.p, a.g, plan, Tiling::kStreamed, Tiling::kHeadSize, context);
  launch_backward<T, Tiling, Computes::all, kGeneral>(a, plan, context);
  finish_dq(a.p, a.g, a.query_tiles, context);
}

template <class T, class Bucket, bool kGeneral>
void launch_passes(BackwardArguments& a, const PassesPlan& plan, Context& context) {
  if constexpr (kHasShortSteps<Bucket>) {
    if (plan.has_short_steps)
      return launch_single_pass<T, typename Bucket::AllShort, false>(a, plan, context);
  }
  if constexpr (kGeneral && Bucket::kHeadSize == WholeBlocksAll::kHeadSize) {
    if (plan.one_pass && !needs_general_forward(a.p) && a.p.softcap.narrow == 0)
      return launch_single_pass<T, WholeBlocksAll, false>(a, plan, context);
  }
  if constexpr (Bucket::kHeadSize <= kWidestOnePass) {
    if (plan.one_pass) return launch_single_pass<T, typename Bucket::All, kGeneral>(a, plan, context);
  }
  a.query_tiles = prepare_query_tiles(a.p, a.g, plan, Bucket::DkDv::kStreamed, 0, context);
  if (plan.slice_groups) return launch_slices<T, typename Bucket::DkDv, kGeneral>(a, plan, context);
  launch_backward<T, typename Bucket::DkDv, Computes::dk_dv, kGeneral>(a, plan, context);
  launch_backward<T, typename Bucket::Dq, Computes::dq, kGeneral>(a, plan, context);
}

template <class T, bool kGeneral>
QueryTiles run_backward(const Params& p, const Gradients& g, const PassesPlan& plan, Context& context) {
  BackwardArguments a{};
  a.p = p;
  a.g = g;
  using Buckets = BackwardBuckets<kGeneral>;
  Buckets::with(Buckets::first_covering(p),
                [&](auto bucket) { launch_passes<T, decltype(bucket), kGeneral>(a, plan, context); });
  return a.query_tiles;
}

}  // namespace twinattn::attention::hopper
