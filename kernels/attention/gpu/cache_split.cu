#include "kernels/attention/gpu/cache_split.h"

#include <algorithm>

#ifdef __NVCC__
#include "kernels/gpu/sm90/launch.h"
#include "kernels/gpu/sm90/sync.h"
#endif

namespace twinattn::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / gpu::kWarpSize;
constexpr int kMostAbreast = 8;
// Sizes the scratch for a GPU that is not known yet, and caps the grid on one that is.
constexpr int kMostMultiprocessors = 304;

// A block joins one row of a split unit. Its warps take the pieces in turn, many loads at a time.
TWINATTN_KERNEL(kThreads, 1)
void merge_rows(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT CacheSplit split,
                int rows) {
  constexpr int kOwn = kMaxHeadSize / gpu::kWarpSize;
  __shared__ float totals[kWarps][kMaxHeadSize + 2];

  const int block = blockIdx.x / rows, row = blockIdx.x % rows, lane = gpu::lane_index();
#if defined(__NVCC__) && __CUDA_ARCH__ >= 900
  sm90::wait_for_previous_kernel();
#endif
  const SplitUnit unit = split.split_units[block];
  if (unit.followers == 0) return;
  const CachePiece whole{unit.b, unit.kv_head, unit.first_row, 0, {}, -1, sequence_of(p, unit.b)};

  float maximum = -kInfinity, sum = 0, out[kOwn] = {};
#pragma unroll 4
  for (int piece = gpu::warp_index(); piece <= unit.followers; piece += kWarps) {
    const int64_t at = int64_t(2 * (block + piece * split.abreast) + (piece == 0)) * split.tile_rows + row;
    const float piece_maximum = split.partial_state[2 * at], joint = fmaxf(maximum, piece_maximum);
    const float kept = expf(maximum - finite_maximum(joint)),
                weight = expf(piece_maximum - finite_maximum(joint));
    maximum = joint;
    sum = sum * kept + split.partial_state[2 * at + 1] * weight;
#pragma unroll
    for (int e = 0; e < kOwn; ++e) {
      const int feature = e * gpu::kWarpSize + lane;
      out[e] = out[e] * kept +
               (feature < p.value_size ? split.partial_out[at * p.value_size + feature] : 0) * weight;
    }
  }
  float* own = totals[gpu::warp_index()];
  for (int e = 0; e < kOwn; ++e) own[e * gpu::kWarpSize + lane] = out[e];
  if (lane == 0) own[kMaxHeadSize] = maximum, own[kMaxHeadSize + 1] = sum;
  __syncthreads();
  if (unit.first_row + row >= CacheWalk<kThreads>::rows_of(p, whole.sequence)) return;

  float weights[kWarps];
  sum = 0;
  for (const float* other : totals) maximum = fmaxf(maximum, other[kMaxHeadSize]);
  for (int warp = 0; warp < kWarps; ++warp) {
    weights[warp] = expf(totals[warp][kMaxHeadSize] - finite_maximum(maximum));
    sum += totals[warp][kMaxHeadSize + 1] * weights[warp];
  }
  const CacheRowWriter write(p, split, whole, row, maximum, sum, threadIdx.x == 0);
  for (int feature = threadIdx.x; feature < p.value_size; feature += kThreads) {
    float value = 0;
    for (int warp = 0; warp < kWarps; ++warp) value += totals[warp][feature] * weights[warp];
    write(feature, value);
  }
}

}  // namespace

CacheSplit plan_cache_split(const Params& p, int tile_rows, int tile_keys, int blocks_per_multiprocessor,
                            Context& context) {
  const int64_t rows = int64_t(p.q_tokens) * p.group;
  require(rows * p.kv_heads <= 1 << 30, "q must have at most 2^30 tokens times heads a sequence, got ",
          rows * p.kv_heads);
  const int multiprocessors =
      context.device == Context::kAnyDevice
          ? kMostMultiprocessors
          : std::min(gpu::device_info(context.device).multiprocessors, kMostMultiprocessors);
  CacheSplit split{};
  split.tile_rows = tile_rows;
  split.tile_keys = tile_keys;
  for (split.abreast = kMostAbreast; p.kv_heads % split.abreast != 0;) --split.abreast;
  const double most_tiles = double(p.batch) * ceil_div(rows, tile_rows) * (p.kv_heads / split.abreast) *
                            std::max(ceil_div(p.kv_tokens, tile_keys), 1);
  split.shares = int(
      std::min<double>(std::max(multiprocessors * blocks_per_multiprocessor / split.abreast, 1), most_tiles));
  const size_t slot_rows = size_t(2) * split.blocks() * tile_rows;
  split.partial_out = context.scratch<float>(slot_rows * p.value_size);
  split.partial_state = context.scratch<float>(slot_rows * 2);
  split.split_units = context.scratch<SplitUnit>(split.blocks());
  return split;
}

void merge_partials(const Params& p, const CacheSplit& split, Context& context, [[maybe_unused]] bool early) {
  if (split.shares < 2) return;
  const int rows = int(std::min<int64_t>(split.tile_rows, int64_t(p.q_tokens) * p.group));
  // The last share has no followers.
  const gpu::Launch shape{int64_t(split.blocks() - split.abreast) * rows, kThreads};
#ifdef __NVCC__
  if (early)
    return sm90::launch<merge_rows>(context, sm90::Start::early, shape.blocks, kThreads, 0, p, split, rows);
#endif
  gpu::launch<merge_rows>("merging split caches", shape, context, p, split, rows);
}

}  // namespace twinattn::attention
