#pragma once

#include "kernels/attention/hopper/wide_latent_block.h"
#include "kernels/attention/hopper/wide_rows.h"

// The warpgroup of the latent kernel that turns queries and keys into weights.
namespace twinattn::attention::hopper {

template <class Block>
class LatentScorer {
  using Half = typename Block::Half;
  using Note = typename Block::Note;
  using Scores = float[kWideKeys / 2];
  using Kept = Bits<kWideKeys / 2>;
  struct Queries {
    uint32_t half[Half::kColumns / 4], third[kSumColumns / 4];
  };

 public:
  TWINATTN_DEVICE LatentScorer(const WideArguments& a, Block& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp) {}

  TWINATTN_DEVICE void run() {
    for (;; ++kv_splits_) {
      shared_.half_pipe.wait(at_);
      const KvSplit& kv_split = shared_.kv_splits[kv_splits_ % 4];
      if (sm90::uniform(kv_split.rows) == 0) break;
      score(kv_split);
    }
    publish(Handover::end);
  }

 private:
  static TWINATTN_DEVICE void sync_scorer() { sm90::named_barrier_wait(2, sm90::kWarpgroupThreads); }

  TWINATTN_DEVICE void score(const KvSplit& kv_split) {
    const bool converts = __any_sync(sm90::kAllLanes, shared_.scaling.converts);
    const float unit_log2e = shared_.scaling.unit_log2e;
    // The tiles inside `whole` need nothing but the softmax.
    Range whole = seen_by_all(p_, kv_split);
    if (p_.draft_mask) whole.end = lesser(whole.end, kv_split.sequence.offset);
    whole = {sm90::uniform(whole.begin), converts ? 0 : sm90::uniform(whole.end)};
    const int end = sm90::uniform(kv_split.keys.end);
    const auto last_kind = sm90::uniform(kv_split.slot) < 0 ? Handover::finished : Handover::partial;
    const WeightStore weights(shared_.q_tail, warp_);
    Queries q;
    take_queries(q);
    RunningSoftmax softmax;
    int key = sm90::uniform(kv_split.keys.begin) & -kWideKeys, previous = -1;
    do {
      const bool changes = !whole.covers(key, key + kWideKeys);
      Kept drafts{{~0u}};
      if (changes && p_.draft_mask) drafts = kept_drafts(kv_split, key);
      Scores scores;
      multiply(scores, q, previous);
      if (changes) {
        if (converts) shared_.scaling.convert(scores);
        hide(scores, kv_split, key, drafts);
      }
      float shrink[4] = {1, 1, 1, 1};
      if (softmax.absorb<true, true>(scores, shared_.scaling, unit_log2e)) softmax.rescale(shrink);
      uint32_t pairs[kWideKeys / 4];
      sm90::pack<typename Block::Element>(pairs, scores);
      weights.store(shared_.stages[at_.stage].tail, pairs);
      previous = note_at_.stage;
      shared_.notes[previous].shrink[threadIdx.x % sm90::kWarpgroupThreads / 4] = {shrink[0], shrink[2]};
      key += kWideKeys;
      publish(key < end ? Handover::more : last_kind);
      at_.advance(), fourth_at_.advance();
    } while (key < end);
    shared_.notes[previous].fourth_cue.arrive_warp();
    shared_.notes[previous].cue.arrive_warp();
    shared_.q_pipe.release({0, kv_splits_ % 2});
    sm90::Barrier& ended = shared_.ends_pipe.acquire({0, kv_splits_ % 2});
    finish_rows(a_, kv_split, warp_, softmax, !kv_split.sequence.valid, shared_.ends);
    ended.arrive_warp();
  }

  // The proxy fence is left to the summers, which have more time.
  TWINATTN_DEVICE void publish(Handover::Kind kind) {
    Note& note = shared_.notes[note_at_.stage];
    note.kind = kind;
    note.written.arrive_warp();
    note_at_.advance();
  }

  // It frees the stage in the name of both summers.
  TWINATTN_DEVICE void take_queries(Queries& q) {
    const auto& stage = shared_.stages[at_.stage];
    sm90::load_rows(q.half, stage.half, 16 * warp_);
    shared_.third_pipe.wait(at_);
    sm90::load_rows(q.third, stage.third, 16 * warp_);
    sm90::pin(q.half), sm90::pin(q.third);
    sm90::fence_async_proxy();
    shared_.half_pipe.release(at_);
    for (int summer = 0; summer < 2; ++summer) shared_.third_pipe.release(at_);
    at_.advance();
    shared_.q_pipe.wait({0, kv_splits_ % 2});
  }

  // Gives the cues of the `previous` tile's note, if there is one.
  TWINATTN_DEVICE void multiply(Scores& scores, Queries& q, int previous) {
    using Panel = typename Block::Tail;
    const auto& keys = shared_.stages[at_.stage];
    auto start_panel = [&](int panel) {
      sm90::start_product(
          scores, sm90::rows_of(reinterpret_cast<const Panel*>(&shared_.q_fourth)[panel]),
          sm90::rows_of(reinterpret_cast<const Panel*>(&shared_.fourths[fourth_at_.stage])[panel]), true);
    };
    shared_.half_pipe.wait(at_);
    sm90::start_product(scores, q.half, sm90::rows_of(keys.half), false);
    shared_.third_pipe.wait(at_);
    sm90::start_product(scores, q.third, sm90::rows_of(keys.third), true);
    if (has_tail(p_))
      sm90::start_product(scores, sm90::rows_of(shared_.q_tail), sm90::rows_of(keys.tail), true);
    shared_.fourth_pipe.wait(fourth_at_);
    start_panel(0);
    if (previous >= 0) shared_.notes[previous].fourth_cue.arrive_warp();
    start_panel(1);
    if (previous >= 0) shared_.notes[previous].cue.arrive_warp();
    // No warp may write weights until all have read the tail.
    sm90::wgmma_wait<2>();
    sync_scorer();
    sm90::finish_products<0>(scores);
  }

  // There are registers for this only before the scores exist.
  TWINATTN_DEVICE Kept kept_drafts(const KvSplit& kv_split, int first_key) const {
    const GroupedRows rows = rows_of_warp(p_, kv_split, warp_);
    if (kv_split.keys.empty()) return {};
    return {{Kept::gather(0, first_key, kv_split.keys.end - 1, [&](int r, int j) {
      return draft_keeps(p_, kv_split.sequence, kv_split.b, rows.i[r], j);
    })}};
  }

  TWINATTN_DEVICE void hide(Scores& scores, const KvSplit& kv_split, int first_key, Kept drafts) {
    drafts.fill_where_clear(scores, -kInfinity);
    hide_unseen(scores, p_, kv_split, warp_, first_key);
    // A box brings along whatever lies beside the KV split's keys, and a weight of 0 does not hide a NaN. So
    // those rows' values are cleared, by eight lanes for each panel.
    constexpr int kRowWords = Half::kRowBytes / sizeof(uint4), kPanelWords = kWideKeys * kRowWords;
    const int lane = sm90::lane_index(), panel = lane / kRowWords;
    auto& stage = shared_.stages[at_.stage];
    auto words = [&](auto& tile, int panel) {
      return reinterpret_cast<uint4*>(&tile) + panel * kPanelWords + lane % kRowWords;
    };
    uint4* const first = words(stage.half, panel);
    uint4* const second = words(panel < 2 ? stage.third : shared_.fourths[fourth_at_.stage], panel % 2);
    sync_scorer();
#pragma unroll 1
    for (int row = warp_; row < kWideKeys; row += 4) {
      if (!kv_split.keys.contains(first_key + row)) first[row * kRowWords] = second[row * kRowWords] = {};
    }
  }

  const WideArguments& a_;
  const Params& p_;
  Block& shared_;
  const int warp_;
  typename Block::Cursor at_, note_at_;
  sm90::Cursor<2> fourth_at_;
  uint32_t kv_splits_ = 0;
};

}  // namespace twinattn::attention::hopper
