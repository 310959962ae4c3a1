#include "kernels/attention/portable/schedule.h"

namespace twinattn::attention::portable {
namespace {

constexpr int64_t kSectionBytes = 32 << 20;

// One warp scans the sequences. Only boundaries that are out of order can make more than `capacity` tiles.
TWINATTN_KERNEL(gpu::kWarpSize, 1)
void count_tiles(const TWINATTN_GRID_CONSTANT Params p, Side side, int tile_size, int capacity,
                 int* tiles_before) {
  const int lane = gpu::lane_index();
  if (lane == 0) tiles_before[0] = 0;
  int total = 0;
  for (int first = 0; first < p.batch; first += gpu::kWarpSize) {
    int count = lane == 0 ? total : 0;
    if (first + lane < p.batch) {
      const Sequence s = sequence_of(p, first + lane);
      count = lesser(count + ceil_div(side == Side::queries ? s.q_length : s.k_length, tile_size), capacity);
    }
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      const int before = gpu::shuffle(count, greater(lane - distance, 0));
      if (lane >= distance) count = lesser(count + before, capacity);
    }
    if (first + lane < p.batch) tiles_before[first + lane + 1] = count;
    total = gpu::shuffle(count, gpu::kWarpSize - 1);
  }
}

}  // namespace

Schedule plan_schedule(const Params& p, Side side, int tile_size, Context& context) {
  const bool queries = side == Side::queries;
  const int tokens = queries ? p.q_tokens : p.kv_tokens, heads = queries ? p.heads : p.kv_heads;
  Schedule schedule{nullptr, p.batch, heads, ceil_div(tokens, tile_size), int64_t(p.batch) * heads,
                    1,       queries};
  if (p.cu_seqlens_q && p.batch > 0) {
    int* tiles_before = context.scratch<int>(p.batch + 1);
    schedule.tiles_before = tiles_before;
    schedule.tiles = std::min(tokens / tile_size + p.batch, tokens);
    schedule.lines = heads;
    gpu::launch<count_tiles>("counting tiles", {1, gpu::kWarpSize}, context, p, side, tile_size,
                             schedule.tiles, tiles_before);
  }

  // A tile of queries streams K and V. A tile of keys streams its group's Q and dO, and adds to dQ in
  // float32.
  const int64_t row_bytes = (p.head_size + p.value_size) * size_of(p.dtype);
  const int64_t streamed = queries ? p.kv_tokens * row_bytes : p.q_tokens * (row_bytes + p.head_size * 4);
  const int64_t fitting = std::max<int64_t>(kSectionBytes / std::max<int64_t>(streamed, 1), 1);
  // assignment() counts a section's blocks in 32 bits.
  schedule.section =
      std::min<int64_t>(fitting * (queries ? p.group : 1), INT32_MAX / std::max(schedule.tiles, 1));
  return schedule;
}

}  // namespace twinattn::attention::portable
