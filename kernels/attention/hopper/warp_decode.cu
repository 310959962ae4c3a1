// Attention from few rows to keys that are too few or too narrow to fill the decoding kernel's pipeline. Each
// warp streams its own tiles of keys past the same 16 rows, and many warps hide each other's waits.
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/warp_decode_join.h"
#include "kernels/core/schedules.h"

namespace twinattn::attention::hopper {
namespace {

// Starts to load `count` rows that lie `stride` apart, with zeros for the rest and up to a multiple of 16
// features. kLanes share a row.
template <int kRows, int kLanes, class T>
TWINATTN_DEVICE void start_rows(PaddedRows<T> tile, const T* first, int64_t stride, int count, int features) {
  const int row = sm90::lane_index() / kLanes;
#pragma unroll 1
  for (int column = sm90::lane_index() % kLanes * 8; column < round_up(features, 16); column += 8 * kLanes) {
    const T* from = first + row * stride + column;
    uint32_t to = sm90::shared_address(tile.at(row, column));
    const int left = column < features ? count - row : 0;
#pragma unroll
    for (int down = 0; down < kRows; down += 32 / kLanes) {
      sm90::copy_or_zero(to, from, down < left);
      from += 32 / kLanes * stride, to += tile.skip(32 / kLanes, 0);
    }
  }
}

// A tile of a mask that all rows share, such as one for padding. Each lane reads a flag of every 32.
template <int kKeys>
class KeyFlags {
 public:
  TWINATTN_DEVICE void read(const Params& p, int b, int first, int end) {
    if (!p.mask || first >= end) return;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int j = lesser(first + 32 * word + sm90::lane_index(), end - 1);
      flags_[word] = static_cast<const uint8_t*>(p.mask.data)[p.mask.offset(b, 0, 0, j)];
    }
  }

  TWINATTN_DEVICE void hide(const Params& p, float (&scores)[kKeys / 2]) const {
    if (p.mask) hide_columns(scores, flags_);
  }

 private:
  static constexpr int kWords = ceil_div(kKeys, 32);

  uint32_t flags_[kWords] = {};
};

template <class T, int kKeys, int kCount>
TWINATTN_DEVICE void attend(const Params& p, const WarpDecodePlan& plan, const BlockRows& block, int warp,
                            PaddedRows<T> q, PaddedRows<T> k, PaddedRows<T> v, RunningSoftmax& softmax,
                            float (&out)[kCount]) {
  constexpr bool kWide = kCount > 16;
  const Sequence s = whole_sequence(p);
  const ShortSlab slab(p, s, block.kv_head, block.first_row);
  const RowRules<false> rules(p, block.b, s, slab);
  Range seen = keys_of_any(p, s, sm90::uniform(slab.i[0]), __shfl_sync(sm90::kAllLanes, slab.i[1], 31) + 1);
  seen = part_of_rows<kKeys>(seen.empty() ? Range{0, 0} : seen, block.split, plan.splits);
  auto start_tile = [&](PaddedRows<T> tile, const Rows& tensor, int features, int first) {
    if (first >= seen.end) return;
    start_rows<kKeys, kWide ? 8 : 4>(tile, tensor.row<T>(block.b, first, block.kv_head), tensor.token_stride,
                                     seen.end - first, features);
  };
  const RowPointers<T> queries = slab.in<T>(p.q, block.b, s);
  const int stride = plan.warps * kKeys;
  int first = seen.begin + warp * kKeys;

  gpu::wait_for_previous_kernel();
  if (warp == plan.warps - 1) q.start_load(queries, p.head_size, kWide);
  start_tile(k, p.k, p.head_size, first);
  start_tile(v, p.v, p.value_size, first);
  KeyFlags<kKeys> flags;
  flags.read(p, block.b, first, seen.end);
  const Scaling scaling(p);
  gpu::sm80::cp_async_wait_all();
  __syncthreads();

  for (; first < seen.end; first += stride) {
    float scores[kKeys / 2];
    multiply_rows(scores, q, k, kKeys, p.head_size);
    __syncwarp();
    start_tile(k, p.k, p.head_size, first + stride);
    const GroupedScores<T, kKeys / 2, false> view{p, slab, rules, first};
    if (view.template weigh<true>(scores, scaling, {}, softmax, [&] { flags.hide(p, scores); }))
      softmax.rescale(out);
    flags.read(p, block.b, first + stride, seen.end);
    uint32_t weights[kKeys / 4];
    sm90::pack<T>(weights, scores);
    const uint32_t values = v.down();
#pragma unroll
    for (int feature = 0; feature < 2 * kCount; feature += 16) {
      if (feature >= p.value_size) break;
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t columns[4];
        sm90::load_matrices<true>(columns, values + v.skip(key, feature));
        multiply_add<T>(out + feature / 2, weights + key / 4, columns);
      }
    }
    __syncwarp();
    start_tile(v, p.v, p.value_size, first + stride);
    gpu::sm80::cp_async_wait_all();
    __syncwarp();
  }
}

template <class T, class Tiling>
__global__ void __maxnreg__(Tiling::kRegisters)
    warp_decode_kernel(const __grid_constant__ Params p, const __grid_constant__ WarpDecodePlan plan,
                       const __grid_constant__ SplitKv split) {
  gpu::let_next_kernel_start();
  const int warp = sm90::uniform(threadIdx.x / 32);
  uint8_t* tiles = reinterpret_cast<uint8_t*>(gpu::dynamic_shared());
  const auto q = PaddedRows<T>::take(tiles, 16, p.head_size);
  uint8_t* own = tiles + warp * plan.warp_bytes;
  const auto k = PaddedRows<T>::take(own, Tiling::kKeys, p.head_size);
  const auto v = PaddedRows<T>::take(own, Tiling::kKeys, p.value_size);
  const ShortPlace place(p, plan.slabs * plan.merged_splits());
  const int own_split = uint32_t(place.part) / uint32_t(plan.slabs);
  const int first_row = 16 * (place.part - own_split * plan.slabs);
  const BlockRows block{place.first_sequence, place.kv_head, first_row,
                        lesser(p.q_tokens * p.group - first_row, 16), own_split + sm90::cluster_rank()};
  RunningSoftmax softmax;
  float out[Tiling::kValueSize / 2] = {};
  attend<T, Tiling::kKeys>(p, plan, block, warp, q, k, v, softmax, out);
  RowJoiner<T>{p, plan, split, block, tiles}.join(warp, softmax, out);
}

}  // namespace

void run_warp_decode(const Params& p, const WarpDecodePlan& plan, Context& context) {
  const SplitKv split = make_split_kv(p, plan.merged_splits(), context);
  const int64_t clusters = int64_t(p.batch) * p.kv_heads * plan.slabs * plan.merged_splits();
  if (plan.is_clustered) {
    record_schedule(ScheduleKind::split_kv, context);
    record_schedule(ScheduleKind::joined_splits, context);
  }
  with_half_type(p.dtype, [&](auto zero) {
    WarpDecodeTilings::with(plan.tiling, [&](auto tiling) {
      sm90::launch_clusters<warp_decode_kernel<decltype(zero), decltype(tiling)>>(
          context, clusters, plan.is_clustered ? plan.splits : 1, 32 * plan.warps, plan.shared_bytes, p, plan,
          split);
    });
  });
  merge_splits(p, split, context);
}

}  // namespace twinattn::attention::hopper
