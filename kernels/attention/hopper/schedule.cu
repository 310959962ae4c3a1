#include "kernels/attention/hopper/schedule.h"

#include <algorithm>

namespace twinattn::attention::hopper {
namespace {

// Of the 50 MB of L2, each half caches its own copy of what its multiprocessors read.
constexpr int64_t kSectionBytes = 16 << 20;
// Up to this many rounds, a fixed order balances about as well as a counter, whose reset costs a launch.
constexpr int kZigzagRounds = 8;
// What the whole grid holds in this many rounds stays in L2.
constexpr int kNearItems = 4;
// The items that stream no more rows than this are all alike.
constexpr int kOneStep = 128;
constexpr int kScanThreads = 1024;

__global__ void __launch_bounds__(kScanThreads)
    prepare_schedule(const __grid_constant__ Params p, const Schedule schedule, int part_keys) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  if (threadIdx.x == 0 && schedule.counter) *schedule.counter = 0;
  if (!schedule.tiles_before) return;

  __shared__ int warp_totals[kScanThreads / 32], warp_keys[kScanThreads / 32];
  const int warp = threadIdx.x / 32, lane = sm90::lane_index();
  // Overlapping invalid boundaries could otherwise count more tiles than the host allowed for.
  const int most = schedule.most_tiles;
  if (threadIdx.x == 0) schedule.tiles_before[0] = 0;
  int64_t total = 0;
  int most_keys = 0;
  for (int first = 0; first < p.batch; first += blockDim.x) {
    const int b = first + threadIdx.x;
    int64_t tiles = 0;
    int keys = 0;
    if (b < p.batch) {
      const Sequence s = sequence_of(p, b);
      if (schedule.tiles.filter.takes(s))
        tiles = schedule.tiles.rows.tiles(schedule.tiles.axis == Axis::queries ? s.q_length : s.k_length);
      const Range seen = keys_of_any(p, s, 0, s.q_length);
      if (tiles > 0 && !seen.empty()) keys = seen.end - seen.begin;
    }
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t below = __shfl_up_sync(sm90::kAllLanes, tiles, distance);
      if (lane >= distance) tiles += below;
    }
    keys = gpu::warp_reduce(keys, [](int x, int y) { return greater(x, y); });
    if (lane == 31) warp_totals[warp] = lesser<int64_t>(tiles, most), warp_keys[warp] = keys;
    __syncthreads();
    for (int other = 0; other < blockDim.x / 32; ++other) {
      if (other == warp) tiles += total;
      total += warp_totals[other];
      most_keys = greater(most_keys, warp_keys[other]);
    }
    if (b < p.batch) schedule.tiles_before[b + 1] = lesser<int64_t>(tiles, most);
    __syncthreads();
  }
  if (threadIdx.x == 0 && schedule.parts_used) {
    const int room = schedule.blocks / greater(int(lesser<int64_t>(total, most)) * schedule.heads, 1);
    *schedule.parts_used = clamp(lesser(room, most_keys / part_keys), 1, schedule.parts);
  }
}

void prepare(const Params& p, const Schedule& schedule, int part_keys, const Context& context) {
  const int threads = schedule.tiles_before ? clamp(round_up(p.batch, 32), 32, kScanThreads) : 32;
  sm90::launch<prepare_schedule>(context, 1, threads, 0, p, schedule, part_keys);
}

}  // namespace

int Tiles::most(const Params& p, int heads) const {
  const int64_t tokens = axis == Axis::queries ? p.q_tokens : p.kv_tokens;
  int64_t tiles = rows.tiles(tokens) * p.batch;
  if (p.cu_seqlens_q && p.batch > 0) {
    int64_t sequences = std::min<int64_t>(p.batch, tokens);
    if (filter.most_queries >= 0) {
      const int64_t long_keys = p.cu_seqlens_k ? p.kv_tokens / (filter.most_keys + 1) : 0;
      sequences = std::min(sequences, p.q_tokens / (filter.most_queries + 1) + long_keys);
    }
    // Each may end in a part of a slab, and in a part of a tile.
    tiles = rows.tiles(tokens) + sequences * (rows.slabs_across == 1 ? 1 : 1 + rows.tiles(1));
  }
  require(tiles <= (1 << 30) / heads, "the Hopper kernels take at most 2^30 tiles, got ", tiles,
          " for each of ", heads, " heads");
  return int(tiles);
}

Schedule make_schedule(const Params& p, const Tiles& tiles, int heads, int parts, const Stream& stream,
                       Context& context) {
  Schedule schedule{tiles, heads, parts};
  schedule.most_tiles = tiles.most(p, heads * parts);
  const int items = schedule.most_tiles * heads * parts, multiprocessors = gpu::multiprocessors(context);
  schedule.blocks = std::min(items, multiprocessors);
  schedule.batch_inner = p.bias && p.bias.batch_stride == 0 && p.bias.head_stride != 0;
  schedule.inner = schedule.batch_inner ? p.batch : heads * parts;
  schedule.group = p.group;
  schedule.run = 1;
  const int head_tiles = schedule.most_tiles / std::max(p.batch, 1),
            sharers = head_tiles * stream.sharing_heads;
  const int streamed = std::max(tiles.axis == Axis::queries ? p.kv_tokens : p.q_tokens, 1);
  const bool masked = p.mask || p.q_segments || p.block_mask, uneven = is_banded(p) || masked;
  // Runs of one stream keep neighbouring heads side by side in time, unless that leaves blocks idle.
  const int even = ceil_div(items, multiprocessors);
  const bool whole_runs =
      sharers > 0 && 20 * int64_t(ceil_div(items / sharers, multiprocessors)) * sharers <= 21 * int64_t(even);
  // Heads that share lines of memory must meet in L2, which long runs along the tokens would prevent.
  const bool scatters = stream.splits_lines && std::min(head_tiles, even) > kNearItems &&
                        !(whole_runs && stream.sharing_heads == 1);
  // Runs of unequal items are balanced only if each is a whole head's.
  const bool has_runs = stream.stays && sharers > 1 && parts == 1 && !is_ragged(p) && !schedule.batch_inner &&
                        !scatters && (whole_runs || !is_banded(p) || streamed <= kOneStep);
  if (!has_runs && (uneven || schedule.batch_inner))
    schedule.section_rows = int(kSectionBytes / std::max(stream.row_bytes, 1));
  if (stream.is_short_lived)
    schedule.section_rows =
        int(std::min<int64_t>(schedule.section_rows, int64_t(multiprocessors / head_tiles) * streamed));

  if (is_ragged(p)) {
    schedule.tiles_before = context.scratch<int>(p.batch + 1);
    schedule.counter = context.scratch<int>(1);
    if (stream.least_part > 0 && parts > 1) schedule.parts_used = context.scratch<int>(1);
  } else {
    schedule.sections = {uint32_t(items / std::max(head_tiles, 1)), uint32_t(head_tiles),
                         uint32_t(schedule.section_rows / streamed)};
    if (has_runs) {
      schedule.run = whole_runs ? sharers : even;
      schedule.blocks = std::min(ceil_div(items, schedule.run), multiprocessors);
    } else if (uneven && items > multiprocessors) {
      const bool one_section = schedule.sections.width == schedule.sections.heads;
      schedule.zigzags = !masked && one_section && items <= kZigzagRounds * multiprocessors;
      if (!schedule.zigzags) schedule.counter = context.scratch<int>(1);
    }
  }
  if (schedule.counter && schedule.blocks > 0) prepare(p, schedule, stream.least_part, context);
  return schedule;
}

int* count_tiles(const Params& p, const Tiles& tiles, Context& context) {
  Schedule schedule{tiles};
  schedule.most_tiles = tiles.most(p, 1);
  schedule.tiles_before = context.scratch<int>(p.batch + 1);
  prepare(p, schedule, 0, context);
  return schedule.tiles_before;
}

}  // namespace twinattn::attention::hopper
