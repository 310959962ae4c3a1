#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/ptx/sync.h"

namespace twinattn::sm90 {

inline constexpr int kSharedBytes = 227 * 1024;

// Every Hopper kernel uses programmatic dependent launch, and must call gpu::wait_for_previous_kernel().
template <auto kKernel, class... Arguments>
void launch_clusters(const Context& context, int64_t clusters, int size, int threads, int shared_bytes,
                     const Arguments&... arguments) {
  gpu::launch<kKernel>("launching a Hopper kernel",
                       {clusters, threads, shared_bytes, gpu::Start::early, size}, context, arguments...);
}

template <auto kKernel, class... Arguments>
void launch(const Context& context, int64_t blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  launch_clusters<kKernel>(context, blocks, 1, threads, shared_bytes, arguments...);
}

// The block's dynamic shared memory as one struct.
template <class Storage>
TWINATTN_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kSharedBytes);
  return *reinterpret_cast<Storage*>(aligned_shared());
}

}  // namespace twinattn::sm90
