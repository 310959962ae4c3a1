#include "kernels/attention/gpu/cache_split.h"

#include <algorithm>

#ifdef __NVCC__
#include "kernels/gpu/sm90/launch.h"
#endif

namespace twinattn::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / gpu::kWarpSize;
// Sizes the scratch for a GPU that is not known yet, and caps the grid on one that is.
constexpr int kMostMultiprocessors = 304;

// A row's state over some of its pieces, for four features.
struct Partial {
  gpu::Pack<float, 2> state;  // the maximum and the sum
  gpu::Pack<float, 4> out;
};

// Joins every kWarps-th piece. The loads go out together, since their latency is most of the kernel's time.
TWINATTN_DEVICE Partial join_own_pieces(const CacheSplit& split, int block, int followers, int row,
                                        int feature) {
  constexpr int kAtOnce = 8;
  const Partial nothing{{{-kInfinity, 0}}, {}};
  Partial total = nothing;
  for (int first = gpu::warp_index(); first <= followers; first += kWarps * kAtOnce) {
    Partial pieces[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int piece = first + n * kWarps;
      const int at = (2 * (block + piece * split.abreast) + (piece == 0)) * split.tile_rows + row;
      pieces[n] = nothing;
      if (piece <= followers)
        pieces[n].state = reinterpret_cast<const gpu::Pack<float, 2>*>(split.partial_state)[at];
      if (piece <= followers && feature < split.partial_stride) {
        pieces[n].out = *reinterpret_cast<const gpu::Pack<float, 4>*>(split.partial_out +
                                                                      (at * split.partial_stride + feature));
      }
    }
    float maximum = total.state.at[0];
#pragma unroll
    for (const Partial& piece : pieces) maximum = fmaxf(maximum, piece.state.at[0]);
    Partial joint{{{maximum, 0}}, {}};
    auto add = [&](const Partial& piece) {
      const float weight = expf(piece.state.at[0] - finite_maximum(maximum));
      joint.state.at[1] += piece.state.at[1] * weight;
      for (int e = 0; e < 4; ++e) joint.out.at[e] += piece.out.at[e] * weight;
    };
    add(total);
#pragma unroll
    for (const Partial& piece : pieces) add(piece);
    total = joint;
  }
  return total;
}

// A block joins one row of a split unit. Its warps take the pieces in turn.
TWINATTN_KERNEL(kThreads, 1)
void merge_rows(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT CacheSplit split,
                int rows) {
  __shared__ float totals[kWarps][kMaxHeadSize + 2];

  const int block = blockIdx.x / rows, row = blockIdx.x % rows, lane = gpu::lane_index();
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  const SplitUnit unit = split.split_units[block];
  if (unit.followers == 0 || row >= unit.rows) return;

  float* own = totals[gpu::warp_index()];
  float maximum = -kInfinity, sum = 0;
  for (int first = 0; first < p.value_size; first += 4 * gpu::kWarpSize) {
    const Partial total = join_own_pieces(split, block, unit.followers, row, first + 4 * lane);
    for (int e = 0; e < 4; ++e) own[first + 4 * lane + e] = total.out.at[e];
    maximum = total.state.at[0];
    sum = total.state.at[1];
  }
  if (lane == 0) own[kMaxHeadSize] = maximum, own[kMaxHeadSize + 1] = sum;
  __syncthreads();

  float weights[kWarps];
  sum = 0;
  for (const float* other : totals) maximum = fmaxf(maximum, other[kMaxHeadSize]);
  for (int warp = 0; warp < kWarps; ++warp) {
    weights[warp] = expf(totals[warp][kMaxHeadSize] - finite_maximum(maximum));
    sum += totals[warp][kMaxHeadSize + 1] * weights[warp];
  }
  CachePiece whole{unit.b, unit.kv_head, unit.first_row, unit.rows, {}, -1, {}};
  whole.sequence.q_start = unit.q_start;
  whole.sequence.valid = unit.valid;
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
  for (split.abreast = 8; p.kv_heads % split.abreast != 0;) --split.abreast;
  split.head_sets = p.kv_heads / split.abreast;
  const double most_tiles = double(p.batch) * ceil_div(rows, tile_rows) * split.head_sets *
                            std::max(ceil_div(p.kv_tokens, tile_keys), 1);
  split.shares = int(
      std::min<double>(std::max(multiprocessors * blocks_per_multiprocessor / split.abreast, 1), most_tiles));
  const size_t slot_rows = size_t(2) * split.blocks() * tile_rows;
  split.partial_stride = round_up(p.value_size, 4);
  split.partial_out = context.scratch<float>(slot_rows * split.partial_stride);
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
