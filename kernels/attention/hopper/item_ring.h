#pragma once

#include "kernels/attention/hopper/schedule.h"

// What the producer warps of a main loop share. One warp, the scheduler, works out each item well ahead and
// loads what it holds. That leaves the warps that stream little to do between two copies, which matters since
// they compete for issue slots with the consumers.
namespace twinattn::attention::hopper {

// An item is long if it has more steps than this.
inline constexpr int kFewSteps = 4;

// The scheduler may be three items ahead of a consumer that is still storing.
template <class Entry>
struct ItemRing {
  static constexpr uint32_t kSize = 4;

  Entry entries[kSize];
  sm90::Barrier published[kSize], ending;

  TWINATTN_DEVICE void init() {
    for (sm90::Barrier& barrier : published) barrier.init(1);
    ending.init(1);
  }
  TWINATTN_DEVICE Entry& operator[](uint32_t count) { return entries[count % kSize]; }
  TWINATTN_DEVICE void publish(uint32_t count) {
    published[count % kSize].arrive_warp();
    __syncwarp();
  }
  // Behind a long item, the scheduler takes the next only when the last tiles are about to be loaded. Any
  // sooner, and the blocks would share the work before they know who finishes first.
  TWINATTN_DEVICE void announce_end(const Entry& item) {
    if (item.is_long) ending.arrive_warp();
  }
  TWINATTN_DEVICE void await_end(uint32_t& parity) {
    ending.wait(parity);
    parity ^= 1;
  }
  // Returns false when the work has run out.
  TWINATTN_DEVICE bool wait(uint32_t count) {
    published[count % kSize].wait(count / kSize % 2);
    return sm90::uniform((*this)[count].first) >= 0;
  }
};

// The scheduler's loop. take(queue, item) describes the claimed item, or returns false when there is none.
// hold(item, count, exists) then loads what it holds, or tells the consumers that the work has run out.
template <class Entry, class Take, class Hold>
TWINATTN_DEVICE void schedule_items(const Schedule& schedule, ItemRing<Entry>& items, Take take, Hold hold) {
  ItemQueue queue(schedule);
  for (uint32_t count = 0, parity = 0;; ++count) {
    Entry& item = items[count];
    const bool exists = take(queue, item);
    items.publish(count);
    // A kernel may find its first item before it waits, if nothing on the device decides it.
    if (count == 0) gpu::wait_for_previous_kernel();
    const bool is_long = exists && __any_sync(sm90::kAllLanes, item.is_long);
    if (exists && !is_long) queue.claim(schedule);
    hold(item, count, exists);
    if (!exists) return;
    if (is_long) items.await_end(parity), queue.claim(schedule);
  }
}

// Remembers which tile each stage of a ring holds, one stage in each lane. Where all that a head streams fits
// the ring, the block's next items find it there, and L2 is spared the traffic.
class StageContents {
 public:
  // Returns whether the stage holds this tile already. If not, the caller loads it.
  TWINATTN_DEVICE bool has(int stage, int b, int head, int first) {
    const bool own = sm90::lane_index() == stage;
    const bool same = __any_sync(sm90::kAllLanes, own && b == b_ && head == head_ && first == first_);
    if (own) b_ = b, head_ = head, first_ = first;
    return same;
  }

 private:
  int b_ = -1, head_ = 0, first_ = 0;
};

}  // namespace twinattn::attention::hopper
