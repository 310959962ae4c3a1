// Attention over a KV cache. One warpgroup loads, and runs ahead from one piece of work into the next. The
// other computes.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/cache_reader.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {
namespace {

template <class Storage>
constexpr int kResidentBlocks = sizeof(Storage) <= sm90::kSharedBytes / 2 ? 2 : 1;

// Half of the registers stay free for a second block, or for the merges before and after a decoding step.
template <class Storage>
constexpr bool kTakesHalf =
    kResidentBlocks<Storage> == 2 || (Storage::kDividesKeys && Storage::Tile::kColumns <= 128);

// A decoding step is short enough to feel the wait for the kernel before it. So it first guesses its work
// from lengths that may be stale, and prefetches. Both rounds share their code, which the first one warms.
template <class Storage>
TWINATTN_DEVICE void load_pieces(const CachedArguments& a, Storage& shared, int warp) {
  auto sync = [] { sm90::named_barrier_wait(kLoaderBarrier, sm90::kWarpgroupThreads); };
  CacheLoader<Storage> loader(a, shared, warp);
#pragma unroll 1
  for (int guessing = Storage::kDividesKeys; guessing >= 0; --guessing) {
    if (!guessing) {
      sync();
      gpu::wait_for_previous_kernel();
      sm90::forget_earlier_reads();
      gpu::let_next_kernel_start();
      if constexpr (Storage::kDividesKeys) loader.look_up_guess();
    }
    typename Storage::Walk walk(a.p, a.split, shared.walk, threadIdx.x == 0 && !guessing, sync);
    for (CachePiece piece; __all_sync(sm90::kAllLanes, walk.next(a.p, a.split, piece));) {
      if (guessing) {
        loader.prefetch(piece);
        break;
      }
      loader.load(piece);
    }
  }
  loader.finish();
}

template <class T, class Storage>
__global__ void __launch_bounds__(kCacheThreads, kTakesHalf<Storage> ? 2 : 1)
    cached_kernel(const __grid_constant__ CachedArguments a) {
  constexpr int kLoaderRegisters = Storage::kDividesKeys ? 96 : 80;
  auto& shared = sm90::shared_storage<Storage>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    if (a.k && a.v) sm90::prefetch_tensor_map(a.k.map), sm90::prefetch_tensor_map(a.v.map);
    shared.q_pipe.init(4, 4);
    shared.pipe.init(4, 4);
    sm90::fence_async_proxy();
  }
  __syncthreads();

  if (warp < 4) {
    if constexpr (kTakesHalf<Storage>) sm90::shrink_registers<kLoaderRegisters>();
    load_pieces(a, shared, warp);
  } else {
    if constexpr (kTakesHalf<Storage>) sm90::grow_registers<256 - kLoaderRegisters>();
    gpu::wait_for_previous_kernel();
    gpu::let_next_kernel_start();
    for (CacheReader<T, Storage> reader(a, shared, warp - 4); reader.read_piece();) continue;
  }
}

// The training kernel is faster once there are queries enough to fill the GPU without splitting the cache.
bool suits_forward_kernel(const Params& p, bool cache_vectorized) {
  // Its general form starts key tiles on a grid, and would read the left padding.
  if (p.page_table || p.cu_seqlens_q || !cache_vectorized || (p.kv_starts && needs_general_forward(p)))
    return false;
  return p.q_tokens >= 96 && int64_t(p.batch) * p.heads * ceil_div(p.q_tokens, 128) >= 96;
}

MatrixMap map_of(const Params& p, const Rows& cache, int features) {
  const bool paged = bool(p.page_table);
  return make_matrix_map(
      {cache.data,
       {features, paged ? p.page_size : p.kv_tokens, p.kv_heads, paged ? p.pages : p.batch},
       {cache.feature_stride, cache.token_stride, cache.head_stride, cache.batch_stride}},
      16, 64);
}

template <class T, class Storage>
void launch_cached(CachedArguments& a, Context& context) {
  const Params& p = a.p;
  // Fewer blocks than fit would be placed unevenly by an early start.
  a.split = plan_cache_split(p, Storage::kRows, kCacheKeys, kResidentBlocks<Storage>, context);
  if (context.sizing || a.split.blocks() == 0) return;
  a.k = map_of(p, p.k, p.head_size);
  a.v = map_of(p, p.v, p.value_size);
  sm90::launch<cached_kernel<T, Storage>>(context, sm90::Start::early, a.split.blocks(), kCacheThreads,
                                          sizeof(Storage), a);
  merge_partials(p, a.split, context, true);
}

}  // namespace

void cached(const Params& p, Context& context) {
  auto in_place = [&](const Rows& rows, int features) { return gpu_steps::is_vectorized(rows, features, 2); };
  CachedArguments a;
  a.p = p;
  a.scaling = Scaling(p);
  a.q_vectorized = in_place(p.q, p.head_size);
  a.cache_vectorized = in_place(p.k, p.head_size) && in_place(p.v, p.value_size);
  if (suits_forward_kernel(p, a.cache_vectorized)) return gpu_steps::forward(forward, p, context);
  const bool few_rows = int64_t(p.q_tokens) * p.group <= 64 * (p.cu_seqlens_q ? int64_t(p.batch) : 1);
  a.read_once = few_rows;
  // Packed lengths are on the device. With at most a token a sequence on average, a prefill is short or
  // absent.
  const bool decodes =
      int64_t(p.q_tokens) * p.group <= 16 || (p.cu_seqlens_q && p.q_tokens <= p.batch && p.group <= 16);
  with_half_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_bucket<false>(p, [&](auto size) {
      if (decodes)
        return launch_cached<T, CacheStorage<size.value, 16, decoding_stages(size.value)>>(a, context);
      if (few_rows)
        return launch_cached<T, CacheStorage<size.value, 64, cache_stages(size.value, true)>>(a, context);
      launch_cached<T, CacheStorage<size.value, 64, cache_stages(size.value, false)>>(a, context);
    });
  });
}

}  // namespace twinattn::attention::hopper
