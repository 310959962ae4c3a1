#pragma once

#include "kernels/gpu/launch.h"

// Thread block clusters, which NVIDIA GPUs have from compute capability 9.0. Elsewhere has_clusters() is
// false and the rest is never reached.
namespace twinattn::softmax::cluster {

inline constexpr int kMaxBlocks = 8;

#ifdef __NVCC__

// Code that was compiled for an older GPU runs on a newer one without its cluster instructions.
inline bool has_clusters(const Context& context) {
  if (context.device == Context::kAnyDevice) return false;
  const int capability = gpu::device_info(context.device).capability;
  for (const int compiled : {__CUDA_ARCH_LIST__}) {
    if (compiled >= 900 && compiled == capability * 10) return true;
  }
  return false;
}

template <auto Kernel, class... Arguments>
void launch(const char* action, gpu::Launch shape, int cluster_blocks, const Context& context,
            const Arguments&... arguments) {
  if (context.sizing) return;
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {unsigned(cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(shape.blocks),      dim3(shape.threads), size_t(shape.shared_bytes),
                                  gpu::stream_of(context), &attribute,          1};
  gpu::check(cudaLaunchKernelEx(&config, Kernel, arguments...), action);
}

#else

inline bool has_clusters(const Context&) { return false; }

template <auto Kernel, class... Arguments>
void launch(const char*, gpu::Launch, int, const Context&, const Arguments&...) {}

#endif

#if defined(__NVCC__) && __CUDA_ARCH__ >= 900

// Gives every block of a cluster the same list of float pairs. It lives in shared memory and is used once.
// Blocks only write to each other, so each may end as soon as its own list is complete.
class Mailbox {
 public:
  // By every thread, early: a block's memory may be written only once it has started and come here.
  TWINATTN_DEVICE void open() {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                       address_of(&barrier_))
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // By every thread. Each warp puts its pair at `slot` of all the blocks, and waits for `pairs` in its own.
  TWINATTN_DEVICE void exchange(void* slot, float first, float second, int blocks, int pairs) {
    const uint32_t barrier = address_of(&barrier_);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(pairs * 8)
                   : "memory");
    }
    if (const int block = gpu::lane_index(); block < blocks) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                       in_block(address_of(slot), block)),
                   "f"(first), "f"(second), "r"(in_block(barrier, block))
                   : "memory");
    }
    for (uint32_t complete = 0; !complete;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
          : "=r"(complete)
          : "r"(barrier)
          : "memory");
    }
  }

 private:
  TWINATTN_DEVICE static uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
  TWINATTN_DEVICE static uint32_t in_block(uint32_t address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }

  uint64_t barrier_;
};

#else

struct Mailbox {
  TWINATTN_DEVICE void open() {}
  TWINATTN_DEVICE void exchange(void*, float, float, int, int) {}
};

#endif

}  // namespace twinattn::softmax::cluster
