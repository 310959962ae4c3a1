#pragma once

#include "kernels/attention/hopper/wide_loader.h"
#include "kernels/attention/hopper/wide_scorer.h"

// The forward pass for wide heads: a persistent block of one loader, one scorer and two summers.
namespace twinattn::attention::hopper {

template <class Block>
TWINATTN_DEVICE void sum_values(const WideArguments& a, Block& shared, int warp) {
  const Params& p = a.p;
  WideSummer<Block> summer(shared, warp);
  sm90::Barrier* const cue = a.staggers && warp >= 4 ? &shared.cue : nullptr;
  for (int kind; (kind = summer.await()) != Handover::end; summer.release()) {
    typename WideSummer<Block>::Sums out = {};
    for (;;) {
      summer.add(out, !p.values_in_keys, a.paired, cue);
      if (kind != Handover::more) break;
      summer.release();
      kind = summer.await();
      summer.shrink(out);
    }
    summer.scale(out);
    kind == Handover::finished ? summer.template store<typename Block::Element>(out, p.value_size)
                               : summer.template store<float>(out, p.value_size);
  }
}

template <class Block>
__global__ void __launch_bounds__(kWideThreads, 1) wide_kernel(const __grid_constant__ WideArguments a) {
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  gpu::let_next_kernel_start();
  if (threadIdx.x == 0) {
    for (const WideSource& source : a.sources) {
      if (source.map) sm90::prefetch_tensor_map(source.map.map);
    }
    if (a.queries) sm90::prefetch_tensor_map(a.queries.map);
    shared.q_pipe.init(a.queries ? 1 : 4, 4);
    shared.cue.init(4);
    shared.weights.pipe.init(4, 8);
    for (auto& pipe : shared.chunk_pipes) pipe.init(4, a.paired ? 8 : 4);
    shared.items.init();
    sm90::fence_async_proxy();
  }
  if (a.paired) sm90::sync_cluster();
  __syncthreads();
  gpu::wait_for_previous_kernel();

  if (warp < 4) {
    sm90::shrink_registers<Block::kLoaderRegisters>();
    WideLoader<Block>(a, shared, warp).run();
  } else if (warp < 8) {
    sm90::shrink_registers<Block::kScorerRegisters>();
    WideScorer<Block>(a, shared, warp - 4).run();
  } else {
    sm90::grow_registers<kSummerRegisters>();
    sum_values(a, shared, warp - 8);
  }
  // A block's shared memory must outlast its partner's arrivals.
  if (a.paired) sm90::sync_cluster();
}

}  // namespace twinattn::attention::hopper
