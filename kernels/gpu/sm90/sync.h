#pragma once

#include "kernels/gpu/sm80.h"
#include "kernels/gpu/sm90/ptx/sync.h"

// How the warps of a block and TMA wait for each other.
namespace twinattn::sm90 {

using gpu::sm80::shared_address;

TWINATTN_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree, so that the value may live in a uniform register.
TWINATTN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
TWINATTN_DEVICE float uniform_float(float value) { return __shfl_sync(kAllLanes, value, 0); }

// An mbarrier in shared memory.
struct Barrier {
  uint64_t state;

  TWINATTN_DEVICE void init(int arrivals) { mbarrier_init(shared_address(this), arrivals); }
  TWINATTN_DEVICE void arrive() { mbarrier_arrive(shared_address(this)); }
  // One arrival for the whole warp.
  TWINATTN_DEVICE void arrive_warp() {
    __syncwarp();
    if (elect_one()) arrive();
  }
  // Unlike an `if` round arrive_warp(), this takes no jump.
  TWINATTN_DEVICE void arrive_warp_if(bool wanted) {
    __syncwarp();
    if (elect_one() & wanted) arrive();
  }
  // Arrives, and holds the phase open until bulk copies have delivered that many bytes.
  TWINATTN_DEVICE void arrive_expecting(int bytes) { mbarrier_arrive_expecting(shared_address(this), bytes); }
  // Holds the phase open until this thread's cp.async copies so far have landed. It is not an arrival.
  TWINATTN_DEVICE void expect_copies() { mbarrier_expect_copies(shared_address(this)); }
  TWINATTN_DEVICE void wait(uint32_t parity) { mbarrier_wait(shared_address(this), parity); }
};

// ptxas moves a wait for the tensor cores above any arithmetic in its basic block, which undoes their
// overlap. Waiting on a barrier that never blocks ends the block.
struct SchedulingFence {
  Barrier never_used;

  TWINATTN_DEVICE void init() { never_used.init(1); }
  TWINATTN_DEVICE void operator()() { never_used.wait(1); }
};

// A position in a ring of buffers.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, parity = 0;

  TWINATTN_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The barriers of a ring of buffers between a producer and its consumers.
template <int kStages>
struct Pipe {
  Barrier full[kStages], empty[kStages];

  TWINATTN_DEVICE void init(int producers, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumer_warps);
    }
  }
  // Waits for a free buffer, and returns the barrier that announces its contents.
  TWINATTN_DEVICE Barrier& acquire(Cursor<kStages> at) {
    empty[at.stage].wait(at.parity ^ 1);
    return full[at.stage];
  }
  TWINATTN_DEVICE void wait(Cursor<kStages> at) { full[at.stage].wait(at.parity); }
  TWINATTN_DEVICE void release(Cursor<kStages> at) { empty[at.stage].arrive_warp(); }
  TWINATTN_DEVICE void release_if(bool wanted, Cursor<kStages> at = {}) {
    empty[at.stage].arrive_warp_if(wanted);
  }
};

// Makes warpgroups issue their matrix work in rotation, so that one's softmax runs under another's products.
template <int kWarpgroups, bool kEnabled = true>
class PingPong {
 public:
  TWINATTN_DEVICE explicit PingPong(int warpgroup)
      : own_(1 + warpgroup), next_(1 + (warpgroup + 1) % kWarpgroups) {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  TWINATTN_DEVICE void take() const {
    if constexpr (kEnabled) named_barrier_wait(own_, 2 * kWarpgroupThreads);
  }
  TWINATTN_DEVICE void pass() const {
    if constexpr (kEnabled) named_barrier_arrive(next_, 2 * kWarpgroupThreads);
  }

 private:
  int own_, next_;
};

}  // namespace twinattn::sm90
