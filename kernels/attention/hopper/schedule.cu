#include "kernels/attention/hopper/schedule.h"

#include <algorithm>

#include "kernels/gpu/runtime.h"

namespace twinattn::attention::hopper {
namespace {

// Of the 50 MB of L2, each half caches its own copy of what its multiprocessors read.
constexpr int64_t kSectionBytes = 16 << 20;
constexpr int kScanThreads = 1024;

__global__ void __launch_bounds__(kScanThreads)
    prepare_schedule(const __grid_constant__ Params p, const Schedule schedule) {
  gpu::let_next_kernel_start();
  if (threadIdx.x == 0) *schedule.counter = 0;
  if (!schedule.tiles_before) return;

  __shared__ int warp_totals[kScanThreads / 32];
  const int warp = threadIdx.x / 32, lane = sm90::lane_index();
  // Overlapping invalid boundaries could otherwise count more tiles than the host allowed for.
  const int most = schedule.items / schedule.heads;
  if (threadIdx.x == 0) schedule.tiles_before[0] = 0;
  int64_t total = 0;
  for (int first = 0; first < p.batch; first += blockDim.x) {
    const int b = first + threadIdx.x;
    int64_t tiles = 0;
    if (b < p.batch) {
      const Sequence s = sequence_of(p, b);
      tiles = ceil_div(schedule.axis == Axis::queries ? s.q_length : s.k_length, schedule.tile_rows);
    }
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t below = __shfl_up_sync(sm90::kAllLanes, tiles, distance);
      if (lane >= distance) tiles += below;
    }
    if (lane == 31) warp_totals[warp] = lesser<int64_t>(tiles, most);
    __syncthreads();
    for (int other = 0; other < blockDim.x / 32; ++other) {
      if (other == warp) tiles += total;
      total += warp_totals[other];
    }
    if (b < p.batch) schedule.tiles_before[b + 1] = lesser<int64_t>(tiles, most);
    __syncthreads();
  }
}

}  // namespace

int64_t most_tiles(const Params& p, Axis axis, int tile_rows, int heads) {
  const int64_t tokens = axis == Axis::queries ? p.q_tokens : p.kv_tokens;
  const int64_t tiles = p.cu_seqlens_q ? tokens / tile_rows + p.batch : ceil_div(tokens, tile_rows) * p.batch;
  require(tiles <= (1 << 30) / heads, "the Hopper kernels take at most 2^30 tiles of ", tile_rows,
          " tokens, got ", tiles, " for each of ", heads, " heads");
  return p.batch ? tiles : 0;
}

Schedule make_schedule(const Params& p, Axis axis, int tile_rows, int heads, int streamed_row_bytes,
                       Context& context) {
  Schedule schedule{axis, tile_rows, heads};
  schedule.items = int(most_tiles(p, axis, tile_rows, heads) * heads);
  schedule.batch_inner = p.bias && p.bias.batch_stride == 0 && p.bias.head_stride != 0;
  const bool uneven = is_banded(p) || p.mask || p.q_segments;
  schedule.section_rows =
      uneven || schedule.batch_inner ? int(kSectionBytes / std::max(streamed_row_bytes, 1)) : 0;
  const int multiprocessors =
      context.device == Context::kAnyDevice ? 0 : gpu::device_info(context.device).multiprocessors;
  schedule.blocks = std::min(schedule.items, multiprocessors);
  if (is_ragged(p)) schedule.tiles_before = context.scratch<int>(p.batch + 1);
  if (is_ragged(p) || (uneven && schedule.items > multiprocessors))
    schedule.counter = context.scratch<int>(1);

  if (schedule.counter && schedule.blocks > 0 && !context.sizing) {
    const int threads = schedule.tiles_before ? std::min(round_up(p.batch, 32), kScanThreads) : 32;
    sm90::launch<prepare_schedule>(context, sm90::Start::in_order, 1, threads, 0, p, schedule);
  }
  return schedule;
}

}  // namespace twinattn::attention::hopper
