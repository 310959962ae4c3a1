#include "kernels/attention/gpu/cache_split.h"

#include <algorithm>

#include "kernels/attention/gpu/partial_row.h"

namespace twinattn::attention {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / gpu::kWarpSize;

// Joins every `step`th KV split of the unit that starts in `block`. The loads go out together, since their
// latency is most of the kernel's time.
template <int kAtOnce>
TWINATTN_DEVICE PartialRow<4> join_kv_splits(const CacheSplit& split, int block, int followers, int first,
                                             int step, int row, int feature) {
  PartialRow<4> total;
  feature = lesser(feature, split.partial_stride - 4);
  for (; first <= followers; first += step * kAtOnce) {
    PartialRow<4> kv_splits[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int kv_split = first + n * step;
      const int at = (2 * (block + kv_split * split.abreast) + (kv_split == 0)) * split.tile_rows + row;
      if (kv_split <= followers)
        kv_splits[n].load(split.partial_state + 2 * at,
                          split.partial_out + (at * split.partial_stride + feature));
    }
    total.join(kv_splits);
  }
  return total;
}

// Each follower of a unit brings a warp for each of its rows. So where one warp would have many KV splits to
// join, there are enough for a whole block to take each row.
template <int kAtOnce, int kFeatures>
TWINATTN_KERNEL(kThreads, 1)
void merge_rows(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT CacheSplit split,
                int blocks_each) {
  __shared__ RowPart<kFeatures> parts[kWarps];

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
    const PartialRow<4> total =
        join_kv_splits<kAtOnce>(split, follower - unit.rank * split.abreast, unit.followers,
                                together ? warp : 0, together ? kWarps : 1, row, first + 4 * lane);
    for (int e = 0; e < 4; ++e) parts[warp].out[first + 4 * lane + e] = total.out[e];
    if (lane == 0) parts[warp].maximum = total.maximum, parts[warp].sum = total.sum;
  }
  __syncthreads();
  if (row >= unit.rows) return;

  KvSplit whole{unit.b, unit.kv_head, unit.first_row, unit.rows, {}, -1, {}};
  whole.sequence.q_start = unit.q_start;
  whole.sequence.valid = unit.valid;
  if (together) return write_joined<kWarps>(p, split, whole, row, parts, threadIdx.x, kThreads);
  write_joined<1>(p, split, whole, row, parts + warp, lane, gpu::kWarpSize);
}

template <int kAtOnce, int kFeatures = kMaxNarrowHeadSize>
void launch_merge(const Params& p, const CacheSplit& split, Context& context) {
  const int rows = int(std::min<int64_t>(split.tile_rows, int64_t(p.q_tokens) * p.group));
  const int blocks_each = ceil_div(rows, kWarps);
  // The first share follows none.
  const gpu::Launch shape{int64_t(split.blocks() - split.abreast) * blocks_each, kThreads, 0,
                          gpu::Start::early};
  gpu::launch<merge_rows<kAtOnce, kFeatures>>("merging split caches", shape, context, p, split, blocks_each);
}

}  // namespace

CacheSplit plan_cache_split(const Params& p, int tile_rows, int tile_keys, int blocks_per_multiprocessor,
                            Context& context) {
  const int64_t rows = int64_t(p.q_tokens) * p.group;
  require(rows * p.kv_heads <= 1 << 30, "q must have at most 2^30 tokens times heads a sequence, got ",
          rows * p.kv_heads);
  const int multiprocessors = gpu::multiprocessors(context);
  CacheSplit split{};
  split.tile_rows = tile_rows;
  // As many heads as leave few of the blocks that fit unused.
  const int slots = multiprocessors * blocks_per_multiprocessor;
  for (split.abreast = 32; p.kv_heads % split.abreast != 0 || 16 * (slots % split.abreast) > slots;)
    --split.abreast;
  split.head_sets = p.kv_heads / split.abreast;
  const double most_tiles = double(p.batch) * ceil_div(rows, tile_rows) * split.head_sets *
                            std::max(ceil_div(p.kv_tokens, tile_keys), 1);
  split.shares = int(std::min<double>(slots / split.abreast, most_tiles));
  constexpr double kLittleWork = 32 << 20, kSmallUnit = 256 << 10;
  const int64_t units = int64_t(p.batch) * p.kv_heads;
  const int features = p.head_size + (p.values_in_keys ? 0 : p.value_size);
  const double bytes = double(units) * p.kv_tokens * features * size_of(p.kv_dtype);
  // One sequence may be far shorter than its cache.
  const bool few = (bytes <= kLittleWork || (p.batch == 1 && p.kv_lengths)) && 8 * units <= slots;
  // A block reads such a unit in less time than the shares and their merge would take.
  const bool small = units <= slots && bytes <= units * kSmallUnit && !p.kv_lengths;
  if ((few || small) && !p.cu_seqlens_q && rows > 0 && rows <= tile_rows && units > 0) {
    // The fewest blocks that leave none of them more tiles.
    const int tiles = std::max(ceil_div(p.kv_tokens, tile_keys), 1);
    split.unit_blocks = few ? ceil_div(tiles, ceil_div(tiles, int(slots / units))) : 1;
    split.abreast = 1;
    split.shares = int(units) * split.unit_blocks;
  }
  const size_t slot_rows = size_t(2) * split.blocks() * tile_rows;
  split.partial_stride = round_up(p.value_size, 4);
  split.partial_out = context.scratch<float>(slot_rows * split.partial_stride);
  split.partial_state = context.scratch<float>(slot_rows * 2);
  split.split_units = context.scratch<SplitUnit>(split.blocks());
  return split;
}

void merge_partials(const Params& p, const CacheSplit& split, Context& context) {
  const int most_kv_splits = split.unit_blocks ? split.unit_blocks : split.shares;
  if (most_kv_splits < 2) return;
  if (p.value_size > kMaxNarrowHeadSize) return launch_merge<8, kMaxHeadSize>(p, split, context);
  if (most_kv_splits <= 4 * kWarps) return launch_merge<4>(p, split, context);
  launch_merge<8>(p, split, context);
}

}  // namespace twinattn::attention
