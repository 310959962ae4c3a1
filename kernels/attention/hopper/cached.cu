// Attention over a KV cache. One warpgroup loads, and runs ahead from one piece of work into the next. The
// other computes, with the query heads of a KV head packed into its 64 rows.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/cache_loader.h"
#include "kernels/attention/hopper/softmax.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {
namespace {

template <class T, int kHeadSize, class Storage>
class CacheReader {
  // That frees q's buffer for the next piece.
  static constexpr bool kQueriesInRegisters = kHeadSize <= 128;
  using Scores = float[kCacheRows / 2];

 public:
  TWINATTN_DEVICE CacheReader(const CachedArguments& a, Storage& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp) {}

  // Returns false when the pieces have run out.
  TWINATTN_DEVICE bool read_piece() {
    shared_.q_pipe.wait(q_at_);
    const CachePiece& piece = shared_.pieces[q_at_.parity];
    if (sm90::uniform(piece.rows) == 0) return false;
    start(piece);
    if constexpr (kQueriesInRegisters) {
      sm90::load_rows(queries_, shared_.q, 16 * warp_);
      sm90::pin(queries_);
      shared_.q_pipe.release(q_at_);
    }
    const bool has_rows = __any_sync(sm90::kAllLanes, row(0) < piece.rows);
    const int end = sm90::uniform(piece.keys.end);
    uint32_t bad_pages = 0;
    for (int first = sm90::uniform(piece.keys.begin); first < end; first += kCacheRows) {
      shared_.pipe.wait(at_);
      sm90::fence_async_proxy();
      bad_pages |= shared_.bad_pages[at_.stage];
      attend(first, has_rows);
      shared_.pipe.release(at_);
      at_.advance();
    }
    if constexpr (!kQueriesInRegisters) shared_.q_pipe.release(q_at_);
    q_at_.advance();
    if (has_rows) write(piece, bad_pages != 0);
    return true;
  }

 private:
  TWINATTN_DEVICE int row(int r) const { return 16 * warp_ + sm90::lane_index() / 4 + 8 * r; }

  TWINATTN_DEVICE void start(const CachePiece& piece) {
    softmax_ = RunningSoftmax();
#pragma unroll
    for (float& value : out_) value = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int real = lesser(row(r), piece.rows - 1), i = piece.query(p_, real);
      visible_[r] = keys_of_query(p_, piece.sequence, i);
      visible_[r].end = lesser(visible_[r].end, piece.keys.end);
      slope_[r] = p_.alibi_slopes ? p_.alibi_slopes.at<float>(piece.b, piece.head(p_, real)) : 0;
      position_[r] = i + piece.sequence.offset - sm90::lane_index() % 4 * 2;
    }
  }

  TWINATTN_DEVICE void attend(int first_key, bool has_rows) {
    Scores scores;
    uint32_t weights[kCacheRows / 4] = {};
    if constexpr (kQueriesInRegisters) {
      sm90::start_product<T>(scores, queries_, sm90::rows_of(shared_.k[at_.stage]), false);
    } else {
      sm90::start_product<T>(scores, sm90::rows_of(shared_.q), sm90::rows_of(shared_.k[at_.stage]), false);
    }
    sm90::finish_products<0>(scores);
    if (has_rows) {
      adjust(scores, first_key);
      if (softmax_.absorb<true>(scores, a_.scaling)) softmax_.rescale(out_);
      sm90::pack<T>(weights, scores);
    }
    sm90::pin(weights);
    sm90::start_product<T>(out_, weights, sm90::columns_of(shared_.v[at_.stage]), true);
    sm90::finish_products<0>(out_, weights);
  }

  TWINATTN_DEVICE void adjust(Scores& scores, int first_key) const {
    if (p_.softcap.narrow != 0) squash(scores, a_.scaling);
    if (a_.scaling.converts) convert(scores, a_.scaling);
    if (p_.alibi_slopes)
      add_alibi_tile(scores, slope_, {float(position_[0] - first_key), float(position_[1] - first_key)});
    const int stop = first_key + kCacheRows;
    if (__any_sync(sm90::kAllLanes,
                   !visible_[0].covers(first_key, stop) || !visible_[1].covers(first_key, stop)))
      hide_outside(scores, visible_, first_key);
  }

  TWINATTN_DEVICE void write(const CachePiece& piece, bool spoiled) const {
    const int first = sm90::lane_index() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = softmax_.row_sum(r);
      if (row(r) >= piece.rows) continue;
      const CacheRowWriter writer(p_, a_.split, piece, row(r), softmax_.reference(r), spoiled ? NAN : sum,
                                  first == 0);
      writer.write_all<T>([&](auto store) {
#pragma unroll
        for (int e = 0; e < kHeadSize / 2; ++e) {
          if (row_of(e) == r && first + column_of(e) < p_.value_size) store(first + column_of(e), out_[e]);
        }
      });
    }
  }

  const CachedArguments& a_;
  const Params& p_;
  Storage& shared_;
  const int warp_;
  sm90::Cursor<1> q_at_;
  sm90::Cursor<Storage::kStages> at_;
  Range visible_[2];
  float slope_[2];
  int position_[2];  // of the row, less the thread's first column
  RunningSoftmax softmax_;
  uint32_t queries_[kHeadSize / 4];
  float out_[kHeadSize / 2];
};

template <class Storage>
constexpr int kResidentBlocks = sizeof(Storage) <= sm90::kSharedBytes / 2 ? 2 : 1;

template <class T, int kHeadSize, int kStages, class Storage = CacheStorage<kHeadSize, kStages>>
__global__ void __launch_bounds__(kCacheThreads, kResidentBlocks<Storage>)
    cached_kernel(const __grid_constant__ CachedArguments a) {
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
    if constexpr (kResidentBlocks<Storage> == 2) sm90::shrink_registers<72>();
    gpu::wait_for_previous_kernel();
    gpu::let_next_kernel_start();
    WarpgroupWalk walk(a.p, a.split, shared.walk, threadIdx.x == 0,
                       [] { sm90::named_barrier_wait(1, sm90::kWarpgroupThreads); });
    CacheLoader<Storage> loader(a, shared, warp);
    for (CachePiece piece; __any_sync(sm90::kAllLanes, walk.next(a.p, a.split, piece));) loader.load(piece);
    loader.finish();
  } else {
    if constexpr (kResidentBlocks<Storage> == 2) sm90::grow_registers<184>();
    gpu::wait_for_previous_kernel();
    gpu::let_next_kernel_start();
    for (CacheReader<T, kHeadSize, Storage> reader(a, shared, warp - 4); reader.read_piece();) continue;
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

template <class T, int kHeadSize, int kStages>
void launch_cached(CachedArguments& a, Context& context) {
  using Storage = CacheStorage<kHeadSize, kStages>;
  const Params& p = a.p;
  // Fewer blocks than fit would be placed unevenly by an early start.
  a.split = plan_cache_split(p, kCacheRows, kCacheRows, kResidentBlocks<Storage>, context);
  if (context.sizing || a.split.blocks() == 0) return;
  a.k = map_of(p, p.k, p.head_size);
  a.v = map_of(p, p.v, p.value_size);
  sm90::launch<cached_kernel<T, kHeadSize, kStages>>(context, sm90::Start::early, a.split.blocks(),
                                                     kCacheThreads, sizeof(Storage), a);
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
  const bool few_rows = int64_t(p.q_tokens) * p.group <= kCacheRows * (p.cu_seqlens_q ? int64_t(p.batch) : 1);
  a.read_once = few_rows;
  with_half_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    with_bucket<false>(p, [&](auto size) {
      if (few_rows) return launch_cached<T, size.value, cache_stages(size.value, true)>(a, context);
      launch_cached<T, size.value, cache_stages(size.value, false)>(a, context);
    });
  });
}

}  // namespace twinattn::attention::hopper
