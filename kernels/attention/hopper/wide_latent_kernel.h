#pragma once

#include "kernels/attention/hopper/wide_latent_loader.h"
#include "kernels/attention/hopper/wide_latent_scorer.h"
#include "kernels/attention/hopper/wide_partials.h"

// The usual decoding step from a latent cache: whole tiles that hold the values, and no feature that reads
// more than a draft mask. It has the wide forward kernel's three jobs. Without those features, its loader can
// leave the scorer the registers for most of q.
namespace twinattn::attention::hopper {

// One warp of a summer.
template <class Block>
class LatentSummer {
  using T = typename Block::Element;

 public:
  // `warp` counts through both summers.
  TWINATTN_DEVICE LatentSummer(const WideArguments& a, Block& shared, int warp)
      : a_(a), shared_(shared), half_(warp / 4), row_(warp % 4 * 16 + sm90::lane_index() / 4) {}

  TWINATTN_DEVICE void run() {
    for (uint32_t kv_splits = 0;; ++kv_splits) {
      int kind = await();
      if (kind == Handover::end) return;
      // The queries had this stage.
      at_.advance();
      WideSums out = {};
      for (;;) {
        add(out);
        if (kind != Handover::more) break;
        kind = await();
        scale_sums(out, note().shrink[threadIdx.x % sm90::kWarpgroupThreads / 4]);
      }
      shared_.ends_pipe.wait({0, kv_splits % 2});
      store(out, kind);
      shared_.ends_pipe.release({0, kv_splits % 2});
    }
  }

 private:
  TWINATTN_DEVICE auto& note() const { return shared_.notes[note_at_.stage]; }

  TWINATTN_DEVICE int await() {
    note().written.wait(note_at_.parity);
    return sm90::uniform(note().kind);
  }

  TWINATTN_DEVICE void add(WideSums& out) {
    const auto& stage = shared_.stages[at_.stage];
    const auto* quarters = reinterpret_cast<const typename Block::Quarter*>(&stage);
    const auto weights = sm90::rows_of(stage.tail);
    const auto lower = sm90::columns_of(quarters[2 * half_]);
    const auto upper = sm90::columns_of(half_ ? shared_.fourths[fourth_at_.stage] : quarters[1]);
    // The fourth quarter's buffer is needed soonest. Where memory may be the bound, it waits for no cue.
    const bool hurries = half_ && !a_.staggers;
    sm90::fence_async_proxy();
    if (!hurries) (half_ ? note().fourth_cue : note().cue).wait(note_at_.parity);
    sm90::pin(out[0]);
    sm90::start_product(out[1], weights, upper, true);
    if (hurries) {
      sm90::finish_products<0>(out[1]);
      shared_.fourth_pipe.release(fourth_at_);
      note().cue.wait(note_at_.parity);
    }
    sm90::start_product(out[0], weights, lower, true);
    sm90::finish_products<1>(out[1]);
    if (half_ && !hurries) shared_.fourth_pipe.release(fourth_at_);
    sm90::finish_products<0>(out[0]);
    if (!half_) shared_.half_pipe.release(at_);
    shared_.third_pipe.release(at_);
    at_.advance(), note_at_.advance(), fourth_at_.advance();
  }

  TWINATTN_DEVICE void store(WideSums& out, int kind) const {
    const RowEnds& ends = shared_.ends;
    if (kind == Handover::partial) return LatentPartials<T>::store(out, ends, half_, row_, a_.p.value_size);
    scale_sums(out, {ends.scale[row_], ends.scale[row_ + 8]});
    store_sums<T>(out, ends, half_, row_, a_.p.value_size);
  }

  const WideArguments& a_;
  Block& shared_;
  const int half_, row_;
  typename Block::Cursor at_, note_at_;
  sm90::Cursor<2> fourth_at_;
};

template <class Block>
TWINATTN_DEVICE void prepare_latent_block(const WideArguments& a, Block& shared) {
  sm90::prefetch_tensor_map(a.sources[0].map.map);
  sm90::prefetch_tensor_map(a.queries.map);
  shared.half_pipe.init(1, 4);
  shared.third_pipe.init(1, 8);
  shared.fourth_pipe.init(1, 4);
  shared.q_pipe.init(1, 4);
  shared.ends_pipe.init(4, 8);
  for (auto& note : shared.notes) note.written.init(4), note.fourth_cue.init(4), note.cue.init(4);
  sm90::fence_async_proxy();
}

template <class Block>
__global__ void __launch_bounds__(kWideThreads, 1) latent_kernel(const __grid_constant__ WideArguments a) {
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  // The first load waits for all of this, so several warps share it.
  auto leads = [](int warp) { return threadIdx.x == 32 * warp; };
  gpu::let_next_kernel_start();
  if (leads(5)) prepare_latent_block(a, shared);
  gpu::wait_for_previous_kernel();
  if (leads(6)) shared.scaling = Scaling(a.p);
  if (leads(4) && a.aligned.units > 0) {
    shared.walk.start_aligned(a.aligned);
    shared.walk.next(a.p, a.shares, a.aligned, shared.kv_splits[0]);
  }
  const bool aligns = warp < 4 && a.aligned.suit(a.p);
  __syncthreads();

  if (warp < 4) {
    if (!aligns) {
      shared.walk.start_equal(a.p, a.shares);
      if (leads(0)) shared.walk.next(a.p, a.shares, a.aligned, shared.kv_splits[0]);
      sync_loader();
    }
    sm90::shrink_registers<Block::kLoaderRegisters>();
    LatentLoader<Block>(a, shared).run(warp);
  } else if (warp < 8) {
    sm90::grow_registers<Block::kScorerRegisters>();
    LatentScorer<Block>(a, shared, warp - 4).run();
  } else {
    sm90::grow_registers<kSummerRegisters>();
    LatentSummer<Block>(a, shared, warp - 8).run();
  }
}

}  // namespace twinattn::attention::hopper
