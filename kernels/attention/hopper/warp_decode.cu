// Attention from few rows to keys that are too few or too narrow to fill the decoding kernel's pipeline. Each
// warp streams its own tiles of keys past the same 16 rows, and many warps hide each other's waits.
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/short_tiles.h"

namespace twinattn::attention::hopper {
namespace {

// A block's rows, and the split of their keys that it takes.
struct BlockRows {
  int b, kv_head, first_row, count, split;
};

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
  const Scaling scaling(p);
  gpu::sm80::cp_async_wait_all();
  __syncthreads();

  for (; first < seen.end; first += stride) {
    float scores[kKeys / 2];
    multiply_rows(scores, q, k, kKeys, p.head_size);
    __syncwarp();
    start_tile(k, p.k, p.head_size, first + stride);
    if (GroupedScores<T, kKeys / 2, false>{p, slab, rules, first}.template weigh<true>(scores, scaling, {},
                                                                                       softmax, [] {}))
      softmax.rescale(out);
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

// Joins the warps' rows, and writes them or their split. Each warp's sums pass through its own tiles.
template <class T, int kCount>
TWINATTN_DEVICE void join_and_write(const Params& p, const WarpDecodePlan& plan, const SplitKv& split,
                                    const BlockRows& block, int warp, uint8_t* tiles,
                                    const RunningSoftmax& softmax, const float (&out)[kCount]) {
  const int lane = sm90::lane_index(), stride = WarpDecodePlan::floats_of_row(p.value_size);
  auto row_of_warp = [&](int w, int row) {
    return reinterpret_cast<float*>(tiles + w * plan.warp_bytes) + row * stride;
  };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = softmax.row_sum(r);
    if (lane / 4 + 8 * r >= block.count) continue;
    float* row = row_of_warp(warp, lane / 4 + 8 * r);
#pragma unroll
    for (int e = 2 * r; e < kCount; e += 4) {
      if (column_of(e) < p.value_size)
        *reinterpret_cast<float2*>(row + lane % 4 * 2 + column_of(e)) = {out[e], out[e + 1]};
    }
    if (lane % 4 == 0) *reinterpret_cast<float2*>(row + p.value_size) = {softmax.reference(r), sum};
  }
  __syncthreads();

  // As many threads to a row as leave one pass over the rows, from 2 to 32.
  const int log_lanes = clamp(__clz(2 * block.count - 1) - __clz(blockDim.x), 1, 5), lanes = 1 << log_lanes;
  const int row = threadIdx.x >> log_lanes, own = 4 * (lane & (lanes - 1));
  if (row >= block.count) return;
  const int token = uint32_t(block.first_row + row) / uint32_t(p.group);
  const int h = (block.kv_head - token) * p.group + block.first_row + row;
  auto state = [&](int w) { return *reinterpret_cast<const float2*>(row_of_warp(w, row) + p.value_size); };
  float maximum = -kInfinity, sum = 0;
  for (int w = 0; w < plan.warps; ++w) maximum = fmaxf(maximum, state(w).x);
  auto weight = [&](int w) { return gpu::fast_exp2((state(w).x - finite_maximum(maximum)) * kLog2E); };
  for (int w = 0; w < plan.warps; ++w) sum += state(w).y * weight(w);
  auto write = [&](auto* to, float scale) {
    using Stored = std::remove_pointer_t<decltype(to)>;
    for (int feature = own; feature < p.value_size; feature += 4 * lanes) {
      float total[4] = {};
      for (int w = 0; w < plan.warps; ++w) {
        const auto part = *reinterpret_cast<const gpu::Pack<float, 4>*>(row_of_warp(w, row) + feature);
        for (int e = 0; e < 4; ++e) total[e] += part.at[e] * weight(w);
      }
      multiply(total, scale);
      *reinterpret_cast<gpu::Pack<Stored, 4>*>(to + feature) = gpu::pack_from_floats<Stored, 4>(total);
    }
  };
  if (plan.splits > 1) {
    const int64_t slot = split.slot(p, block.b, token, h, block.split);
    if (own == 0) split.store_state(slot, maximum, sum);
    return write(split.out(slot), 1);
  }
  const FinishedRow<float> finished = finish_row(p, block.b, h, maximum, sum);
  if (own == 0) store_stats(p, block.b, token, h, finished.stats);
  write(p.out.row<T>(block.b, token, h), finished.out_scale);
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
  const ShortPlace place(p, plan.slabs * plan.splits);
  const int own_split = uint32_t(place.part) / uint32_t(plan.slabs);
  const int first_row = 16 * (place.part - own_split * plan.slabs);
  const BlockRows block{place.first_sequence, place.kv_head, first_row,
                        lesser(p.q_tokens * p.group - first_row, 16), own_split};
  RunningSoftmax softmax;
  float out[Tiling::kValueSize / 2] = {};
  attend<T, Tiling::kKeys>(p, plan, block, warp, q, k, v, softmax, out);
  join_and_write<T>(p, plan, split, block, warp, tiles, softmax, out);
}

}  // namespace

void run_warp_decode(const Params& p, const WarpDecodePlan& plan, Context& context) {
  const SplitKv split = make_split_kv(p, plan.splits, context);
  const int64_t blocks = int64_t(p.batch) * p.kv_heads * plan.slabs * plan.splits;
  with_half_type(p.dtype, [&](auto zero) {
    WarpDecodeTilings::with(plan.tiling, [&](auto tiling) {
      sm90::launch<warp_decode_kernel<decltype(zero), decltype(tiling)>>(context, blocks, 32 * plan.warps,
                                                                         plan.shared_bytes, p, plan, split);
    });
  });
  merge_splits(p, split, context);
}

}  // namespace twinattn::attention::hopper
