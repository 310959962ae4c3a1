// Attention over a KV cache. A block is one warpgroup, whose 64 rows pack the query heads of a KV head.
// It gathers rows with cp.async, since a page may be as small as one token.
#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/softmax.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kRows = 64, kThreads = sm90::kWarpgroupThreads, kStages = 3;
using Walk = CacheWalk<kThreads>;

struct CachedArguments {
  Params p;
  CacheSplit split;
  Scaling scaling;
  bool q_vectorized, cache_vectorized;
};

template <int kHeadSize>
struct Storage {
  using Tile = sm90::Tile<kRows, kHeadSize>;
  Tile q, k[kStages], v[kStages];
  Walk::Scratch walk;
};

// Copies a warp's 16 rows. Lane `first_lane` + r knows where row r is, or holds null for a row of zeros.
template <class Tile>
TWINATTN_DEVICE void gather(Tile& tile, const uint16_t* own_row, int first_lane, int features, int64_t stride,
                            bool vectorized) {
  constexpr int kChunks = Tile::kColumns / 8, kRowsAtOnce = 32 / kChunks;
  const int lane = sm90::lane_index(), first_row = threadIdx.x / 32 * 16;
  auto row_from = [&](int row) {
    return reinterpret_cast<const uint16_t*>(
        __shfl_sync(sm90::kAllLanes, reinterpret_cast<uintptr_t>(own_row), first_lane + row));
  };
  if (vectorized) {
    const int column = lane % kChunks * 8;
#pragma unroll
    for (int pass = 0; pass < 16; pass += kRowsAtOnce) {
      const uint16_t* row = row_from(pass + lane / kChunks);
      sm90::copy_or_zero(tile.address(first_row + pass + lane / kChunks, column), row + column,
                         row && column < features);
    }
    return;
  }
#pragma unroll 1
  for (int r = 0; r < 16; ++r) {
    const uint16_t* row = row_from(r);
    for (int column = lane; column < Tile::kColumns; column += 32) {
      *reinterpret_cast<uint16_t*>(tile.bytes + Tile::offset(first_row + r, column)) =
          row && column < features ? row[column * stride] : 0;
    }
  }
}

template <class T, int kHeadSize>
class PieceReader {
 public:
  TWINATTN_DEVICE PieceReader(const CachedArguments& a, Storage<kHeadSize>& shared, const CachePiece& piece)
      : a_(a), p_(a.p), shared_(shared), piece_(piece) {}

  TWINATTN_DEVICE void run() {
    const int own = threadIdx.x / 32 * 16 + sm90::lane_index() % 16;
    const uint16_t* query =
        p_.q.row<uint16_t>(piece_.b, piece_.sequence.q_start + piece_.query(p_, own), piece_.head(p_, own));
    Slot slots[kStages];
    for (int stage = 0; stage < kStages; ++stage) slots[stage] = look_up(stage);
    gather(shared_.q, own < piece_.rows ? query : nullptr, 0, p_.head_size, p_.q.feature_stride,
           a_.q_vectorized);
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) load(stage, slots[stage]);

    Slot ahead = slots[kStages - 1];
    const int tiles =
        sm90::uniform(piece_.keys.empty() ? 0 : ceil_div(piece_.keys.end - piece_.keys.begin, kRows));
    for (int tile = 0; tile < tiles; ++tile) {
      sm90::copy_wait<kStages - 2>();
      sm90::fence_async_proxy();
      __syncthreads();
      load(tile + kStages - 1, ahead);
      ahead = look_up(tile + kStages);
      attend(tile);
    }
    sm90::copy_wait<0>();
    write(__syncthreads_or(saw_bad_page_));
  }

 private:
  TWINATTN_DEVICE int row(int r) const { return threadIdx.x / 32 * 16 + sm90::lane_index() / 4 + 8 * r; }
  TWINATTN_DEVICE int own_key(int tile) const {
    return piece_.keys.begin + tile * kRows + threadIdx.x / 32 * 16 + sm90::lane_index() % 16;
  }

  // Done a tile early, to hide the page table's latency.
  TWINATTN_DEVICE Slot look_up(int tile) const {
    return own_key(tile) < piece_.keys.end ? slot_of(p_, piece_.b, own_key(tile)) : Slot{0, 0, false};
  }

  TWINATTN_DEVICE void load(int tile, Slot slot) {
    if (piece_.keys.begin + tile * kRows < piece_.keys.end) {
      saw_bad_page_ |= !slot.valid && own_key(tile) < piece_.keys.end;
      const Rows& cache = sm90::lane_index() < 16 ? p_.k : p_.v;
      const uint16_t* own = slot.valid ? cache.row<uint16_t>(slot.page, slot.token, piece_.kv_head) : nullptr;
      gather(shared_.k[tile % kStages], own, 0, p_.head_size, p_.k.feature_stride, a_.cache_vectorized);
      gather(shared_.v[tile % kStages], own, 16, p_.value_size, p_.v.feature_stride, a_.cache_vectorized);
    }
    sm90::copy_commit();
  }

  TWINATTN_DEVICE void attend(int tile) {
    float scores[kRows / 2];
    uint32_t weights[kRows / 4] = {};
    sm90::start_product<T>(scores, sm90::rows_of(shared_.q), sm90::rows_of(shared_.k[tile % kStages]), false);
    sm90::finish_products<0>(scores);
    if (__any_sync(sm90::kAllLanes, row(0) < piece_.rows)) {
      score(scores, piece_.keys.begin + tile * kRows);
      if (softmax_.absorb<true>(scores, a_.scaling)) softmax_.rescale(out_);
      sm90::pack<T>(weights, scores);
    }
    sm90::pin(weights);
    sm90::start_product<T>(out_, weights, sm90::columns_of(shared_.v[tile % kStages]), true);
    sm90::finish_products<0>(out_, weights);
  }

  TWINATTN_DEVICE void score(float (&scores)[kRows / 2], int first_key) const {
    if (p_.softcap.narrow != 0) squash(scores, a_.scaling);
    if (a_.scaling.converts) convert(scores, a_.scaling);
    Range visible[2];
    float slope[2], distance[2];
    for (int r = 0; r < 2; ++r) {
      const int real = lesser(row(r), piece_.rows - 1), i = piece_.query(p_, real);
      visible[r] = keys_of_query(p_, piece_.sequence, i);
      visible[r].end = lesser(visible[r].end, piece_.keys.end);
      slope[r] = p_.alibi_slopes ? p_.alibi_slopes.at<float>(piece_.b, piece_.head(p_, real)) : 0;
      distance[r] = i + piece_.sequence.offset - first_key - sm90::lane_index() % 4 * 2;
    }
    if (p_.alibi_slopes) add_alibi_tile(scores, slope, distance);
    hide_outside(scores, visible, first_key);
  }

  TWINATTN_DEVICE void write(bool spoiled) const {
    const int first = sm90::lane_index() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = softmax_.row_sum(r);
      if (row(r) >= piece_.rows) continue;
      const CacheRowWriter writer(p_, a_.split, piece_, row(r), softmax_.reference(r), spoiled ? NAN : sum,
                                  first == 0);
#pragma unroll
      for (int e = 0; e < kHeadSize / 2; ++e) {
        if (row_of(e) == r && first + column_of(e) < p_.value_size) writer(first + column_of(e), out_[e]);
      }
    }
  }

  const CachedArguments& a_;
  const Params& p_;
  Storage<kHeadSize>& shared_;
  const CachePiece& piece_;
  bool saw_bad_page_ = false;
  RunningSoftmax softmax_;
  float out_[kHeadSize / 2] = {};
};

template <int kHeadSize>
constexpr int kBlocksPerMultiprocessor = kHeadSize == 256   ? 1
                                         : kHeadSize == 128 ? 2
                                                            : 3;

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kHeadSize>)
    cached_kernel(const __grid_constant__ CachedArguments a) {
  auto& shared = sm90::shared_storage<Storage<kHeadSize>>();
  sm90::let_next_kernel_start();
  Walk walk(a.p, a.split, shared.walk);
  for (CachePiece piece; __any_sync(sm90::kAllLanes, walk.next(a.p, a.split, threadIdx.x == 0, piece));) {
    PieceReader<T, kHeadSize>(a, shared, piece).run();
  }
}

// The training kernel is faster once there are queries enough to fill the GPU without splitting the cache.
bool suits_forward_kernel(const Params& p, bool cache_vectorized) {
  // Its general form starts key tiles on a grid, and would read the left padding.
  if (p.page_table || p.cu_seqlens_q || !cache_vectorized || (p.kv_starts && needs_general_kernel(p)))
    return false;
  return p.q_tokens >= 96 && int64_t(p.batch) * p.heads * ceil_div(p.q_tokens, 128) >= 96;
}

}  // namespace

void cached(const Params& p, Context& context) {
  auto in_place = [&](const Rows& rows, int features) { return gpu_steps::is_vectorized(rows, features, 2); };
  CachedArguments a{p,
                    {},
                    Scaling(p),
                    in_place(p.q, p.head_size),
                    in_place(p.k, p.head_size) && in_place(p.v, p.value_size)};
  if (suits_forward_kernel(p, a.cache_vectorized)) return gpu_steps::forward(forward, p, context);
  with_half_type(p.dtype, [&](auto zero) {
    with_bucket<false>(p, [&](auto size) {
      a.split = plan_cache_split(p, kRows, kRows, kBlocksPerMultiprocessor<size.value>, context);
      if (context.sizing || a.split.blocks() == 0) return;
      sm90::launch<cached_kernel<decltype(zero), size.value>>(
          context, sm90::Start::in_order, a.split.blocks(), kThreads, sizeof(Storage<size.value>), a);
      merge_partials(p, a.split, context, true);
    });
  });
}

}  // namespace twinattn::attention::hopper
