#pragma once

#include <atomic>
#include <mutex>

#include "kernels/gpu/runtime.h"
#include "kernels/gpu/vendor.h"

namespace twinattn::gpu {

// HIP counts an axis in threads, with 32 bits, so a longer grid is folded into rows of this many blocks.
inline constexpr int64_t kGridRowBlocks = TWINATTN_AMD ? 1 << 21 : INT32_MAX;

// Programmatic dependent launch: a kernel that starts early may begin while the one before it drains, and
// must call wait_for_previous_kernel(). Only compute capability 9.0 does so.
enum class Start { in_order, early };

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  Start start = Start::in_order;
  int cluster = 1;  // with an early start, each of `blocks` may be a cluster of this many, along the grid's y
};

inline int multiprocessors(const Context& context) {
  return context.device == Context::kAnyDevice
             ? context.assumed_multiprocessors
             : lesser(device_info(context.device).multiprocessors, Context::kMostMultiprocessors);
}

// Starts the kernel on the context's stream, or throws "<action> failed: <why>". Does nothing in the sizing
// pass or for no blocks. A folded grid has spare blocks, so the kernel must bound block_index() itself.
template <auto Kernel, class... Arguments>
void launch(const char* action, Launch shape, const Context& context, const Arguments&... arguments) {
  if (context.sizing || shape.blocks == 0) return;
  if (shape.shared_bytes > 32 * 1024) {
    // A kernel gets 48 KB, its static arrays included, without asking.
    static std::atomic<int> allowed[kMaxDevices];
    static std::mutex raising;
    std::atomic<int>& limit = allowed[context.device];
    if (limit.load() < shape.shared_bytes) {
      const std::lock_guard<std::mutex> lock(raising);
      const int bytes = std::max(limit.load(), shape.shared_bytes);
      check(allow_shared_bytes(reinterpret_cast<const void*>(Kernel), bytes), action);
      limit.store(bytes);
    }
  }
  const int64_t rows = ceil_div(shape.blocks, kGridRowBlocks);
  require(rows <= 65535, action, " needs too many blocks: ", shape.blocks);
  const dim3 grid(unsigned(ceil_div(shape.blocks, rows)), unsigned(rows));
#ifdef __NVCC__
  if (kHopperBuilt && shape.start == Start::early && device_info(context.device).capability == 90) {
    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                         {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].val.clusterDim = {1, unsigned(shape.cluster), 1};
    const cudaLaunchConfig_t config{dim3(grid.x, grid.y * shape.cluster),
                                    dim3(shape.threads),
                                    size_t(shape.shared_bytes),
                                    stream_of(context),
                                    attributes,
                                    shape.cluster > 1 ? 2u : 1u};
    return check(cudaLaunchKernelEx(&config, Kernel, arguments...), action);
  }
#endif
  check(enqueue(Kernel, grid, shape.threads, shape.shared_bytes, stream_of(context), arguments...), action);
}

TWINATTN_DEVICE int64_t block_index() { return int64_t(blockIdx.y) * gridDim.x + blockIdx.x; }
TWINATTN_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
TWINATTN_DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

// Under programmatic dependent launch, a kernel must wait before it writes global memory, or trusts what it
// reads there.
#if defined(__NVCC__) && __CUDA_ARCH__ >= 900
TWINATTN_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
TWINATTN_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
TWINATTN_DEVICE void wait_for_previous_kernel() {}
TWINATTN_DEVICE void let_next_kernel_start() {}
#endif

}  // namespace twinattn::gpu
