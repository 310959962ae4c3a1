#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/ptx/sync.h"

namespace twinattn::sm90 {

inline constexpr int kSharedBytes = 227 * 1024;

// Every Hopper kernel uses programmatic dependent launch, and must call gpu::wait_for_previous_kernel().
template <auto kKernel, class... Arguments>
void launch(const Context& context, int64_t blocks, int threads, int shared_bytes,
            const Arguments&... arguments) {
  gpu::launch<kKernel>("launching a Hopper kernel", {blocks, threads, shared_bytes, gpu::Start::early},
                       context, arguments...);
}

// The block's dynamic shared memory as one struct.
template <class Storage>
TWINATTN_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kSharedBytes);
  return *reinterpret_cast<Storage*>(aligned_shared());
}

}  // namespace twinattn::sm90
