#pragma once

#include "kernels/attention/hopper/costs.h"
#include "kernels/attention/hopper/forward_consumer.h"
#include "kernels/attention/hopper/forward_producer.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

// The forward pass over tiles, with warp specialisation: one producer warpgroup, and a consumer warpgroup for
// each slab of queries.
namespace twinattn::attention::hopper {

template <class Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments a) {
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  gpu::let_next_kernel_start();
  if (threadIdx.x == 0) {
    if (!Block::kIsPlain || !a.gathers_queries) sm90::prefetch_tensor_map(a.q.map);
    if (!Block::Tiling::kIsIrregular || !a.gathered.always)
      sm90::prefetch_tensor_map(a.keys.k.map), sm90::prefetch_tensor_map(a.keys.v.map);
    shared.items.init();
    for (auto& pipe : shared.q_pipe) pipe.init(1, 4);
    shared.k_pipe.init(1, 4 * Block::kWarpgroups);
    shared.v_pipe.init(1, 4 * Block::kWarpgroups);
  }
  // No copy writes the rows past a slab, and stale ones would sway when their warp rescales.
  if (a.rows().slab_rows() < 64 || (Block::kIsPlain && a.gathers_queries)) {
    for (int at = threadIdx.x; at < int(sizeof(shared.q) / sizeof(uint4)); at += Block::kThreads)
      reinterpret_cast<uint4*>(shared.q)[at] = {};
  }
  sm90::fence_async_proxy();
  __syncthreads();
  if (!Block::kIsPlain || !a.plans_early) gpu::wait_for_previous_kernel();

  if (warp < 4) {
    sm90::shrink_registers<Block::kProducerRegisters>();
    if (warp == 0) ForwardScheduler<Block>(a, shared).run();
    if (warp == 1) stream_tiles<true>(a, shared, a.keys.k, shared.k, shared.k_pipe);
    if (warp == 2) stream_tiles<false>(a, shared, a.keys.v, shared.v, shared.v_pipe);
  } else {
    sm90::grow_registers<Block::kConsumerRegisters>();
    ForwardConsumer<Block>(a, shared, warp - 4).run();
  }
}

template <class Block>
void launch_forward(const Params& p, const TilesPlan& plan, Context& context) {
  constexpr int kLeastSplitTiles = 4;
  const RowLayout& rows = plan.tiles.rows;
  ForwardArguments a;
  a.tile_map = build_tile_map(p, Block::kQueries, Block::kKeys, context);
  const bool stays =
      !Block::Tiling::kIsIrregular && fits_ring(ceil_div(p.kv_tokens, Block::kKeys), Block::kStages);
  const int sharing_heads = p.group / rows.heads();
  const Stream stream{2 * (p.head_size + p.value_size) / sharing_heads / plan.splits, stays, sharing_heads,
                      splits_lines(std::min(rows.heads(), 256) * p.head_size),
                      kLeastSplitTiles * Block::kKeys};
  a.schedule = make_schedule(p, plan.tiles, p.heads / rows.heads(), plan.splits, stream, context);
  if (a.schedule.blocks == 0) return;
  a.split = make_split_kv(p, plan.splits, context);
  a.split.splits_used = a.schedule.parts_used;
  if (context.sizing) return;

  a.p = p;
  a.bias = Block::Bias::map_of(p);
  const int grain = plan.aligns_keys ? kSectorFeatures : 1;
  a.keys = plan.gathers ? KeySource{} : KeySource::of<typename Block::KTile, typename Block::VTile>(p, grain);
  const bool has_one_tile = rows.heads() == p.group && rows.tiles<int64_t>(Typical(p).queries) == 1;
  // Neighbouring heads each read a line that they share.
  a.read_once = has_one_tile && !splits_lines(p.head_size) && !splits_lines(p.value_size);
  a.gathered = GatheredKeys::of(p, plan.gathers);
  // Behind wide keys that all come from memory, a lone slab would wait long for its turn at TMA.
  const bool is_lone = has_one_tile && rows.slabs<int64_t>(Typical(p).queries) == 1 && p.head_size > 128;
  a.gathers_queries = Block::kIsPlain && (rows.is_exact() || is_lone);
  a.plans_early = !is_ragged(p) && !p.scale_array;
  if (!a.gathers_queries) {
    a.q = rows.slab_heads > 1 ? make_slab_map(p, rows, Block::QTile::kPanelWidth)
                              : make_token_map<typename Block::QTile>(p, Axis::queries, p.q, p.head_size);
  }
  if (Block::kStagesOutput && rows.slab_heads == 1)
    a.out = make_token_map<typename Block::OutTile>(p, Axis::queries, p.out, p.value_size);
  sm90::launch<forward_kernel<Block>>(context, a.schedule.blocks, Block::kThreads, sizeof(Block), a);
  merge_splits(p, a.split, context, plan.tiles.filter);
}

template <class T, ForwardKind kKind>
void run_forward(const Params& p, const TilesPlan& plan, Context& context) {
  ForwardTilings<kKind>::with(plan.tiling, [&](auto tiling) {
    launch_forward<ForwardBlock<T, decltype(tiling), kKind == ForwardKind::general>>(p, plan, context);
  });
}

}  // namespace twinattn::attention::hopper
