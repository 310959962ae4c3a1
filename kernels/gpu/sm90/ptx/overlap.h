#pragma once

#include "kernels/gpu/sm90/ptx/copy.h"

// The instructions with which a warp keeps more in flight than its registers could hold.
namespace twinattn::sm90 {

// Waits until all but the newest group of this thread's bulk stores have read their shared memory.
TWINATTN_DEVICE void bulk_wait_read_older() { asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory"); }

// Brings a sector of 32 bytes into L1, by copying a word of it to a `sink` in shared memory that nothing
// reads.
TWINATTN_DEVICE void prefetch_sector(const void* address, uint32_t& sink) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&sink)), "l"(address)
               : "memory");
}

TWINATTN_DEVICE float2 load_through_l1(const float2* address) {
  float2 pair;
  asm volatile("ld.global.ca.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "l"(address));
  return pair;
}

}  // namespace twinattn::sm90
