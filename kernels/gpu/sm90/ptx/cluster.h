#pragma once

#include "kernels/gpu/sm90/ptx/copy.h"

// The blocks of a cluster reach into each other's shared memory. An address there is given as the one in the
// caller's own.
namespace twinattn::sm90 {

inline constexpr bool kHasClusters = true;

// 0 in a block that is alone.
TWINATTN_DEVICE int cluster_rank() { return blockIdx.y; }

// By all of the cluster's threads that have not ended.
TWINATTN_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
// The same, but it does not wait for the thread's stores to land.
TWINATTN_DEVICE void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <class T>
TWINATTN_DEVICE T* pointer_in(int rank, T* pointer) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

TWINATTN_DEVICE uint32_t address_in(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

TWINATTN_DEVICE void arrive_in(int rank, Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, shared_address(&barrier)))
      : "memory");
}

// `done` expects the word's bytes.
TWINATTN_DEVICE void store_in(int rank, uint32_t to, uint32_t word, Barrier& done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address_in(rank, to)),
      "r"(word), "r"(address_in(rank, shared_address(&done)))
      : "memory");
}

// Multicast: one read fills both blocks' memory, and counts on both blocks' `done`.
TWINATTN_DEVICE void tensor_load_for_pair(uint32_t to, const CUtensorMap& map, Coordinates at, Barrier& done,
                                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(at.x[0]), "r"(at.x[1]), "r"(at.x[2]), "r"(at.x[3]), "r"(shared_address(&done)),
      "h"(uint16_t(3)), "l"(policy)
      : "memory");
}

}  // namespace twinattn::sm90
