#pragma once

#include "kernels/attention/gpu/sequence_filter.h"
#include "kernels/attention/hopper/rows.h"
#include "kernels/attention/hopper/token_map.h"
#include "kernels/attention/mask.h"
#include "kernels/gpu/divisor.h"
#include "kernels/gpu/sm90/launch.h"

namespace twinattn::attention::hopper {

inline bool is_banded(const Params& p) { return p.bounded_left() || p.bounded_right(); }

// A tile of queries or keys that a block holds while the other axis, or one part of it, streams past.
struct Item {
  int b, head;
  int first;  // its first token within the sequence; negative when the work has run out
  int part;
  Sequence sequence;

  TWINATTN_DEVICE Span queries(int h) const { return {b, h, sequence.q_start, sequence.q_length}; }
  TWINATTN_DEVICE Span keys(int h) const { return {b, h, sequence.k_start, sequence.k_length}; }
};

// The tiles that cover one axis of the sequences that a kernel takes.
struct Tiles {
  Axis axis;
  RowLayout rows;
  SequenceFilter filter;

  // For one head, whatever the lengths. Throws if `heads` heads have too many to count.
  int most(const Params& p, int heads) const;
};

// The order of the items of equal heads. Heads go in sections whose streamed tensors fit in L2 together, and
// within a section the longest items go first, so that the grid ends on short ones.
template <class Divisor>
struct Sections {
  uint32_t heads, tiles;
  Divisor width, first_width, items;  // the first section has the heads that are left over

  Sections() = default;
  TWINATTN_HOST_DEVICE Sections(uint32_t all_heads, uint32_t head_tiles, uint32_t most_heads)
      : heads(all_heads), tiles(head_tiles) {
    const uint32_t section = clamp(most_heads, 1u, greater(heads, 1u));
    width = section, first_width = heads % section, items = section * tiles;
  }

  // Returns the item's head, and sets how many tiles are shorter than its own.
  TWINATTN_DEVICE uint32_t place(uint32_t index, uint32_t& shortness) const {
    // Counting from the end leaves the incomplete section first, where it cannot unbalance the tail.
    const uint32_t remaining = heads * tiles - 1 - index;
    const uint32_t later_heads = items.quotient(remaining) * width, within = remaining - later_heads * tiles;
    const Divisor own = later_heads + width > heads ? first_width : width;
    shortness = own.quotient(within);
    return heads - 1 - later_heads - (within - shortness * own);
  }
};

// How a persistent grid takes its items.
struct Schedule {
  Tiles tiles;
  int heads, parts;
  int section_rows;  // streamed rows that a section may hold
  bool batch_inner;  // neighbours share a head, and so a bias that is broadcast over the batch
  bool zigzags;      // every other round goes to the blocks in reverse, which evens out falling costs
  int run;           // the consecutive items that a block takes, since they stream the same tiles
  int blocks;
  int most_tiles;
  // For sequences of one length: all their heads, and what takes such a head apart.
  Sections<gpu::Divisor> sections;
  gpu::Divisor inner, group;
  int* counter;       // null when blocks take the items in rotation
  int* tiles_before;  // for each sequence and one past the last, when their lengths differ
  int* parts_used;    // where the lengths decide how many of `parts` the GPU has room for
};

// What streams past an item.
struct Stream {
  int row_bytes;
  bool stays = false;           // all of it fits the ring of stages, for the next item to find
  int sharing_heads = 1;        // the neighbouring heads that stream the same
  bool splits_lines = false;    // the held rows are short, and end inside lines of memory
  int least_part = 0;           // if set, the device may use fewer parts, of at least that many keys
  bool is_short_lived = false;  // it stays in L2 for little more than one round of items
};

inline bool splits_lines(int features) { return features % 64 != 0 && features < 256; }

// Whether an item's tiles leave the ring as the next item needs it.
inline bool fits_ring(int64_t tiles, int stages) { return tiles > 0 && stages % tiles == 0; }

// Takes scratch and launches the kernel that prepares it, where the schedule needs any.
Schedule make_schedule(const Params& p, const Tiles& tiles, int heads, int parts, const Stream& stream,
                       Context& context);

// Takes scratch and fills it with the tiles before each sequence, and one past the last.
int* count_tiles(const Params& p, const Tiles& tiles, Context& context);

// Walks a schedule. All lanes of one warp call it together.
class ItemQueue {
 public:
  TWINATTN_DEVICE explicit ItemQueue(const Schedule& schedule)
      : index_(blockIdx.x * schedule.run), turn_(schedule.zigzags ? 2 * blockIdx.x + 1 : schedule.run) {}

  // Moves on to the block's next item. It does not wait for the counter's answer.
  TWINATTN_DEVICE void claim(const Schedule& schedule) {
    if (schedule.counter) {
      if (sm90::lane_index() == 0) index_ = gridDim.x + atomicAdd(schedule.counter, 1);
    } else if (schedule.zigzags) {
      index_ += turn_ = 2 * gridDim.x - turn_;
    } else if (++index_; --turn_ == 0) {
      turn_ = schedule.run;
      index_ += (gridDim.x - 1) * schedule.run;
    }
  }

  // Sets all of the item but `first`, and returns its tile, or -1 when the work has run out.
  TWINATTN_DEVICE int describe(const Params& p, const Schedule& schedule, uint32_t parts, Item& item) {
    const uint32_t index = sm90::uniform(index_), heads = schedule.heads * parts;
    const bool queries = schedule.tiles.axis == Axis::queries;
    uint32_t head, tiles, shortness;
    if (schedule.tiles_before) {
      if (!find_sequence(p, schedule, index, heads)) return -1;
      item.b = b_;
      const Sequence& s = item.sequence = sequence_of(p, b_);
      tiles = schedule.tiles.rows.tiles<uint32_t>(queries ? s.q_length : s.k_length);
      const uint32_t streamed = greater(queries ? s.k_length : s.q_length, 1);
      head = Sections<gpu::PlainDivisor>(heads, tiles, schedule.section_rows / streamed)
                 .place(index - schedule.tiles_before[b_] * heads, shortness);
    } else {
      if (index >= schedule.most_tiles * heads) return -1;
      item.sequence = whole_sequence(p);
      tiles = schedule.sections.tiles;
      const uint32_t pair = schedule.sections.place(index, shortness);
      const uint32_t outer = schedule.inner.quotient(pair), inner = pair - outer * schedule.inner;
      item.b = schedule.batch_inner ? inner : outer;
      head = schedule.batch_inner ? outer : inner;
    }
    item.head = parts == 1 ? head : head / parts;
    item.part = head - item.head * parts;
    return queries ? shortness : tiles - 1 - shortness;
  }

 private:
  // A block's indices only grow, so the search goes on from the last sequence, 32 at a time.
  TWINATTN_DEVICE bool find_sequence(const Params& p, const Schedule& schedule, uint32_t index,
                                     uint32_t heads) {
    if (index >= schedule.tiles_before[p.batch] * heads) return false;
    for (int passed = 32; passed == 32; b_ += passed) {
      const int b = b_ + sm90::lane_index();
      passed = __popc(
          __ballot_sync(sm90::kAllLanes, b < p.batch && schedule.tiles_before[b + 1] * heads <= index));
    }
    return true;
  }

  uint32_t index_;
  uint32_t turn_;  // the last step of a zigzag, or what is left of a run
  int b_ = 0;
};

}  // namespace twinattn::attention::hopper
