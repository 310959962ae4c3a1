#pragma once

// Stands in for kernels/gpu/sm90/ptx/cluster.h. Blocks run one after another, so no plan has clusters.
#include "kernels/gpu/sm90/ptx/copy.h"

namespace twinattn::sm90 {

inline constexpr bool kHasClusters = false;

inline int cluster_rank() { return 0; }

inline void sync_cluster() { abort(); }
inline void sync_cluster_relaxed() { abort(); }
template <class T>
T* pointer_in(int, T*) {
  abort();
}
inline void arrive_in(int, Barrier&) { abort(); }
inline void store_in(int, uint32_t, uint32_t, Barrier&) { abort(); }
inline void tensor_load_for_pair(uint32_t, const CUtensorMap&, Coordinates, Barrier&, uint64_t) { abort(); }

}  // namespace twinattn::sm90
