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

// Joins every `step`th piece of the unit that starts in `block`. The loads go out together, since their
// latency is most of the kernel's time.
template <int kAtOnce>
TWINATTN_DEVICE Partial join_pieces(const CacheSplit& split, int block, int followers, int first, int step,
                                    int row, int feature) {
  const Partial nothing{{{-kInfinity, 0}}, {}};
  Partial total = nothing;
  for (; first <= followers; first += step * kAtOnce) {
    Partial pieces[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int piece = first + n * step;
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

// Each follower of a unit brings a warp for each of its rows. So where one warp would have many pieces to
// join, there are enough for a whole block to take each row.
template <int kAtOnce>
TWINATTN_KERNEL(kThreads, 1)
void merge_rows(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT CacheSplit split,
                int blocks_each) {
  __shared__ RowPart<kMaxHeadSize> parts[kWarps];

  const int follower = split.abreast + blockIdx.x / blocks_each, own_block = blockIdx.x % blocks_each;
  const int warp = gpu::warp_index(), lane = gpu::lane_index();
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  const SplitUnit unit = split.split_units[follower];
  if (unit.rank == 0) return;
  const bool together = unit.followers >= kWarps;
  const int place = (unit.rank - 1) * blocks_each + own_block, row = together ? place : place * kWarps + warp;

#pragma unroll 1
  for (int first = 0; row < unit.rows && first < p.value_size; first += 4 * gpu::kWarpSize) {
    const Partial total =
        join_pieces<kAtOnce>(split, follower - unit.rank * split.abreast, unit.followers, together ? warp : 0,
                             together ? kWarps : 1, row, first + 4 * lane);
    for (int e = 0; e < 4; ++e) parts[warp].out[first + 4 * lane + e] = total.out.at[e];
    if (lane == 0) parts[warp].maximum = total.state.at[0], parts[warp].sum = total.state.at[1];
  }
  __syncthreads();
  if (row >= unit.rows) return;

  CachePiece whole{unit.b, unit.kv_head, unit.first_row, unit.rows, {}, -1, {}};
  whole.sequence.q_start = unit.q_start;
  whole.sequence.valid = unit.valid;
  if (together) return write_joined<kWarps>(p, split, whole, row, parts, threadIdx.x, kThreads);
  write_joined<1>(p, split, whole, row, parts + warp, lane, gpu::kWarpSize);
}

template <int kAtOnce>
void launch_merge(const Params& p, const CacheSplit& split, Context& context, [[maybe_unused]] bool early) {
  const int rows = int(std::min<int64_t>(split.tile_rows, int64_t(p.q_tokens) * p.group));
  const int blocks_each = ceil_div(rows, kWarps);
  // The first share follows none.
  const gpu::Launch shape{int64_t(split.blocks() - split.abreast) * blocks_each, kThreads};
#ifdef __NVCC__
  if (early)
    return sm90::launch<merge_rows<kAtOnce>>(context, sm90::Start::early, shape.blocks, kThreads, 0, p, split,
                                             blocks_each);
#endif
  gpu::launch<merge_rows<kAtOnce>>("merging split caches", shape, context, p, split, blocks_each);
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

void merge_partials(const Params& p, const CacheSplit& split, Context& context, bool early) {
  if (split.shares < 2) return;
  if (split.shares <= 4 * kWarps) return launch_merge<4>(p, split, context, early);
  launch_merge<8>(p, split, context, early);
}

}  // namespace twinattn::attention
