#pragma once

#include <cstdint>

#include "kernels/gpu/vendor.h"

// How the warps of a block and its copy engine wait for each other.
namespace twinattn::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr unsigned kAllLanes = 0xffffffff;

TWINATTN_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
TWINATTN_DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that all lanes agree, so that the value may live in a uniform register.
TWINATTN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// True in the same single lane of a converged warp every time.
TWINATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

// An mbarrier in shared memory.
struct Barrier {
  uint64_t state;

  TWINATTN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  TWINATTN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // One arrival for the whole warp.
  TWINATTN_DEVICE void arrive_warp() {
    __syncwarp();
    if (elect_one()) arrive();
  }
  // Arrives, and holds the phase open until bulk copies have delivered that many bytes.
  TWINATTN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Holds the phase open until this thread's cp.async copies so far have landed. It is not an arrival.
  TWINATTN_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  TWINATTN_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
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
};

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
TWINATTN_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps later loads from being served what L1 cached before this point.
TWINATTN_DEVICE void forget_earlier_reads() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

// Barrier 0 is __syncthreads().
TWINATTN_DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TWINATTN_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes warpgroups issue their matrix work in rotation, so that one's softmax runs under another's products.
template <int kWarpgroups, bool kEnabled = true>
class Turns {
 public:
  TWINATTN_DEVICE explicit Turns(int warpgroup)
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

template <int kCount>
TWINATTN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
TWINATTN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace twinattn::sm90
