#pragma once

#include "kernels/attention/hopper/schedule.h"
#include "kernels/gpu/sm90/ptx/cluster.h"

// A wide block has room for only 64 rows, and L2 cannot feed a whole grid of such blocks. So two of them hold
// a slab each of one tile, and each loads half of the keys and values, for both.
namespace twinattn::attention::hopper {

// Both blocks write to each other's buffers, so both must hear that one is free.
TWINATTN_DEVICE void release_in_pair(sm90::Pipe<2>& pipe, sm90::Cursor<2> at, bool paired) {
  __syncwarp();
  if (sm90::lane_index() == 0 && !paired) pipe.empty[at.stage].arrive();
  if (sm90::lane_index() < 2 && paired) sm90::arrive_in(sm90::lane_index(), pipe.empty[at.stage]);
}

// The blocks take turns at the boxes, which `index` counts. `done` expects the box in both.
TWINATTN_DEVICE void load_box(uint32_t to, const CUtensorMap& map, sm90::Coordinates at, sm90::Barrier& done,
                              uint64_t policy, int index, bool paired) {
  if (!paired) return sm90::tensor_load(to, map, at, done, policy);
  if (index % 2 == sm90::cluster_rank()) sm90::tensor_load_for_pair(to, map, at, done, policy);
}

// A block's latest items. The first block of a pair takes them from the schedule, and tells the second.
struct PairedItems {
  // Two buffers keep a loader within three items of any warp of its pair.
  Item items[4];
  sm90::Barrier told[4];

  TWINATTN_DEVICE void init() {
    for (sm90::Barrier& barrier : told) barrier.init(1);
  }
  TWINATTN_DEVICE Item& operator[](uint32_t count) { return items[count % 4]; }

  // By one warp. Returns the item's tile, as ItemQueue does.
  TWINATTN_DEVICE int take(ItemQueue& queue, uint32_t count, const Params& p, const Schedule& schedule,
                           int parts, bool paired) {
    static_assert(sizeof(Item) <= 32 * sizeof(uint32_t), "each lane sends a word");
    const int lane = sm90::lane_index();
    Item& item = (*this)[count];
    if (sm90::cluster_rank() == 0) {
      if (count > 0) queue.claim(schedule);
      const int tile = sm90::uniform(queue.describe(p, schedule, parts, item));
      if (lane == 0) item.first = tile;
      __syncwarp();
      if (paired && lane < int(sizeof(Item) / sizeof(uint32_t))) {
        const uint32_t* word = reinterpret_cast<const uint32_t*>(&item) + lane;
        sm90::store_in(1, sm90::shared_address(word), *word, told[count % 4]);
      }
    } else {
      if (lane == 0) told[count % 4].arrive_expecting(sizeof(Item));
      told[count % 4].wait(count / 4 % 2);
    }
    return sm90::uniform(item.first);
  }
};

// A schedule whose tiles have two slabs counts pairs as its blocks.
inline Schedule make_paired_schedule(const Params& p, Tiles tiles, int heads, int parts, const Stream& stream,
                                     bool paired, Context& context) {
  tiles.rows.tile_slabs = paired ? 2 : 1;
  Schedule schedule = make_schedule(p, tiles, heads, parts, stream, context);
  const int pairs = std::max(gpu::multiprocessors(context) / 2, 1);
  if (paired && schedule.blocks > pairs) {
    schedule.blocks = pairs;
    schedule.zigzags = !schedule.counter && is_banded(p);
  }
  return schedule;
}

}  // namespace twinattn::attention::hopper
