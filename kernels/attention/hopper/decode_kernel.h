#pragma once

#include "kernels/attention/hopper/decode_reader.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

// Attention from few rows to many keys, with split-KV. One warpgroup loads, and runs ahead from one KV split
// into the next. The other computes.
namespace twinattn::attention::hopper {

template <class Block>
constexpr int kResidentBlocks = sizeof(Block) <= sm90::kSharedBytes / 2 ? 2 : 1;

// Half of the registers stay free for a second block, or for the merges before and after a decoding step.
template <class Block>
constexpr bool kTakesHalf =
    kResidentBlocks<Block> == 2 || (Block::kDividesKeys && Block::Tile::kColumns <= 128);

// A decoding step is short enough to feel the wait for the kernel before it. So it first guesses its work
// from lengths that may be stale, and prefetches. Both rounds share their code, which the first one warms.
// Equal shares are found too quickly for that to pay.
template <class Block>
TWINATTN_DEVICE void load_kv_splits(const DecodeArguments& a, Block& shared, int warp) {
  auto sync = [] { sm90::named_barrier_wait(kLoaderBarrier, sm90::kWarpgroupThreads); };
  DecodeLoader<Block> loader(a, shared, warp);
#pragma unroll 1
  for (int guessing = Block::kDividesKeys && !a.split.unit_blocks; guessing >= 0; --guessing) {
    if (!guessing) {
      sync();
      gpu::wait_for_previous_kernel();
      sm90::forget_earlier_reads();
      gpu::let_next_kernel_start();
      if constexpr (Block::kDividesKeys) loader.look_up_guess();
    }
    typename Block::Walk walk(a.p, a.split, shared.walk, threadIdx.x == 0 && !guessing, sync);
    for (KvSplit kv_split; __all_sync(sm90::kAllLanes, walk.next(a.p, a.split, kv_split));) {
      if (guessing) {
        loader.prefetch(kv_split);
        break;
      }
      loader.load(kv_split);
    }
  }
  loader.finish();
}

template <class Block>
__global__ void __launch_bounds__(kDecodeThreads, kTakesHalf<Block> ? 2 : 1)
    decode_kernel(const __grid_constant__ DecodeArguments a) {
  constexpr int kLoaderRegisters = Block::kDividesKeys ? 96 : 80;
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (a.k && a.v) sm90::prefetch_tensor_map(a.k.map), sm90::prefetch_tensor_map(a.v.map);
    shared.q_pipe.init(4, 4);
    shared.pipe.init(4, 4);
    sm90::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    if constexpr (kTakesHalf<Block>) sm90::shrink_registers<kLoaderRegisters>();
    load_kv_splits(a, shared, warp);
  } else {
    if constexpr (kTakesHalf<Block>) sm90::grow_registers<256 - kLoaderRegisters>();
    gpu::wait_for_previous_kernel();
    gpu::let_next_kernel_start();
    for (DecodeReader<Block> reader(a, shared, warp - 4); reader.read_kv_split();) continue;
  }
}

template <class Tile>
MatrixMap map_of(const Params& p, const Rows& cache, int features) {
  constexpr int kPair = 2 / sizeof(typename Tile::Element);
  const int64_t steps = features | cache.token_stride | cache.head_stride | cache.batch_stride;
  if (steps % kPair != 0) return {};
  const bool paged = bool(p.page_table);
  return make_matrix_map(
      {cache.data,
       {features / kPair, paged ? p.page_size : p.kv_tokens, p.kv_heads, paged ? p.pages : p.batch},
       {cache.feature_stride, cache.token_stride / kPair, cache.head_stride / kPair,
        cache.batch_stride / kPair}},
      16, Tile::kRowBytes / 2);
}

template <class Block>
void launch_decode(const Params& p, const DecodePlan& plan, Context& context) {
  DecodeArguments a;
  // Fewer blocks than fit would be placed unevenly by programmatic dependent launch.
  a.split = plan_cache_split(p, Block::kRows, Block::kKeys, kResidentBlocks<Block>, context);
  a.split.filter = plan.filter;
  if (context.sizing || a.split.blocks() == 0) return;
  a.p = p;
  a.k = map_of<typename Block::Tile>(p, p.k, p.head_size);
  a.v = map_of<typename Block::Tile>(p, p.v, p.value_size);
  a.q_format = RowFormat::of(p.q, p.head_size, p.dtype);
  a.k_format = RowFormat::of(p.k, p.head_size, p.kv_dtype);
  a.v_format = RowFormat::of(p.v, p.value_size, p.kv_dtype);
  a.read_once = plan.filter.takes_small ||
                int64_t(p.q_tokens) * p.group <= 64 * (p.cu_seqlens_q ? int64_t(p.batch) : 1);
  sm90::launch<decode_kernel<Block>>(context, a.split.blocks(), kDecodeThreads, sizeof(Block), a);
  merge_partials(p, a.split, context);
}

void run_fp8_decode(const Params& p, const DecodePlan& plan, Context& context);

}  // namespace twinattn::attention::hopper
