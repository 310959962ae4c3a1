#pragma once

// Stands in for kernels/gpu/sm90/ptx/overlap.h.
#include "kernels/gpu/sm90/ptx/copy.h"

namespace twinattn::sm90 {

inline void bulk_wait_read_older() { emulator::bulk_wait(1, true); }

inline void prefetch_sector(const void* address, uint32_t&) { emulator::expect_global(address, 4); }

inline float2 load_through_l1(const float2* address) {
  emulator::expect_global(address, sizeof(float2));
  return *address;
}

}  // namespace twinattn::sm90
