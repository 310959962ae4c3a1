#pragma once

#include "kernels/attention/hopper/wide_rows.h"

// The warpgroup of the wide forward kernel that turns queries and keys into weights.
namespace twinattn::attention::hopper {

template <class Block>
class WideScorer {
  using T = typename Block::Element;
  static constexpr int kCount = kWideKeys / 2, kStrip = 8;
  using Scores = float[kCount];
  using Strip = float[kStrip];
  using View = GroupedScores<T, kStrip, true>;

 public:
  TWINATTN_DEVICE WideScorer(const WideArguments& a, Block& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp), weights_(shared, warp) {}

  TWINATTN_DEVICE void run() {
    for (;; ++kv_splits_) {
      shared_.q_pipe.wait({0, kv_splits_ % 2});
      const KvSplit& kv_split = shared_.kv_splits[kv_splits_ % 4];
      if (sm90::uniform(kv_split.rows) == 0) break;
      sm90::fence_async_proxy();
      score(kv_split);
    }
    weights_.acquire();
    weights_.publish(Handover::end);
  }

 private:
  // Calls use(strip, view) for each 16 keys. The loop stays rolled, and works out anew what it needs of the
  // rows, so that the rare features cost the others no registers.
  template <class Use>
  TWINATTN_DEVICE void for_strips(Scores& scores, const KvSplit& kv_split, int first_key, Use use) const {
    const GroupedRows rows = rows_of_warp(p_, kv_split, warp_);
    const RowRules<true> rules(p_, kv_split.b, kv_split.sequence, rows);
#pragma unroll 1
    for (int key = 0; key < kWideKeys; key += 2 * kStrip) {
      Strip strip;
#pragma unroll
      for (int e = 0; e < kStrip; ++e) strip[e] = scores[e];
      use(strip, View{p_, rows, rules, first_key + key});
#pragma unroll
      for (int e = 0; e < kCount; ++e)
        scores[e] = e + kStrip < kCount ? scores[e + kStrip] : strip[e % kStrip];
    }
  }

  TWINATTN_DEVICE void score(const KvSplit& kv_split) {
    const float unit_log2e = shared_.scaling.unit_log2e;
    const bool always_changes =
        shared_.scaling.converts || p_.softcap.narrow != 0 || p_.has_fp8_keys() || p_.dropout;
    const Range whole = seen_by_all(p_, kv_split);
    RunningSoftmax softmax;
    bool spoiled = !kv_split.sequence.valid;
    // A tile that comes whole through TMA needs no proxy fence. Asking the loader would delay the products.
    bool fences = true;
    for (bool first = true, last = false; !last; first = false, ++steps_) {
      Scores scores;
      const WideStep& step = shared_.steps[steps_ % 2];
      bool clipped, changes;
      multiply(scores, fences, !first, [&] {
        const int key = step.first;
        last = __any_sync(sm90::kAllLanes, step.last);
        spoiled |= step.spoiled.any();
        clipped = p_.indices ? step.absent.any() : !whole.covers(key, key + kWideKeys);
        changes = __any_sync(sm90::kAllLanes, always_changes | clipped | step.partial | step.last);
        fences = __any_sync(sm90::kAllLanes, (a_.loading != WideLoading::whole_boxes) | bool(a_.tile_map) |
                                                 !whole.covers(key + kWideKeys, key + 2 * kWideKeys));
      });
      // The next products wait for all that follows, so the usual tile has a short copy of its own.
      if (!changes) {
        weigh(scores, softmax, unit_log2e, [] {});
      } else {
        if (last) shared_.q_pipe.release({0, kv_splits_ % 2});
        change(scores, kv_split, step, clipped);
        weigh(scores, softmax, unit_log2e, [&] {
          if (!p_.dropout) return;
          for_strips(scores, kv_split, step.first, [](Strip& strip, const View& view) {
            view.draw_dropout([&](int e, bool kept) { strip[e] = kept ? strip[e] : 0; });
          });
        });
      }
      if (!last) weights_.publish(Handover::more);
      __syncwarp();
    }
    finish_rows(a_, kv_split, warp_, softmax, spoiled, shared_.weights);
    weights_.publish(kv_split.slot < 0 ? Handover::finished : Handover::partial);
    shared_.cue.arrive_warp();
  }

  // Each row moves its own maximum, so its bits do not depend on its neighbours.
  template <class Drop>
  TWINATTN_DEVICE void weigh(Scores& scores, RunningSoftmax& softmax, float unit_log2e, Drop drop) {
    float shrink[4] = {1, 1, 1, 1};
    const Scaling scaling = shared_.scaling;
    if (softmax.absorb<true, true>(scores, scaling, unit_log2e)) softmax.rescale(shrink);
    drop();
    weights_.store(scores);
    shared_.weights.shrink[threadIdx.x % sm90::kWarpgroupThreads / 4] = {shrink[0], shrink[2]};
  }

  // Values inside the keys leave the halves for the summers to release.
  template <class Meanwhile>
  TWINATTN_DEVICE void multiply(Scores& scores, bool fences, bool cues, Meanwhile meanwhile) {
    const auto& keys = shared_.buffers[at_.stage];
    auto start = [&](const auto& queries, const auto& tile, int chunk) {
      shared_.chunk_pipes[chunk].wait(at_);
      if (fences) sm90::fence_async_proxy();
      sm90::start_product(scores, sm90::rows_of(queries), sm90::rows_of(tile), chunk > 0);
    };
    auto release = [&](int chunk) { release_in_pair(shared_.chunk_pipes[chunk], at_, a_.paired); };
    start(shared_.q.halves[0], keys.halves[0], 0);
    meanwhile();
    if (!p_.values_in_keys) sm90::finish_products<0>(scores), release(0);
    start(shared_.q.halves[1], keys.halves[1], 1);
    if (has_tail(p_)) start(shared_.q.tail, keys.tail, 2);
    if (cues) shared_.cue.arrive_warp();
    sm90::finish_products<0>(scores);
    if (!p_.values_in_keys) release(1);
    if (has_tail(p_)) release(2);
    at_.advance();
    if (!p_.values_in_keys) at_.advance();
  }

  // Turns q.k into scores, in the scaling's unit.
  TWINATTN_DEVICE void change(Scores& scores, const KvSplit& kv_split, const WideStep& step,
                              bool clipped) const {
    const Scaling& scaling = shared_.scaling;
    if (p_.has_fp8_keys())
      hopper::multiply(scores, p_.k_scale(kv_split.b, a_.slabs_across.quotient(kv_split.kv_head)));
    if (p_.softcap.narrow != 0) scaling.apply_softcap(scores);
    if (__any_sync(sm90::kAllLanes, scaling.converts)) scaling.convert(scores);
    if (__any_sync(sm90::kAllLanes, step.partial))
      for_strips(scores, kv_split, step.first,
                 [&](Strip& strip, const View& view) { add_terms(strip, kv_split, view); });
    if (!__any_sync(sm90::kAllLanes, clipped)) return;
    if (p_.indices) return hide_absent(scores, step);
    hide_unseen(scores, p_, kv_split, warp_, step.first);
  }

  TWINATTN_DEVICE void add_terms(Strip& scores, const KvSplit& kv_split, const View& view) const {
    PairTerms<T, kStrip> terms;
    if (terms.exist(p_)) {
      terms.read(p_, kv_split.b, view.rows, view.first_key);
#pragma unroll
      for (int e = 0; e < kStrip; ++e) scores[e] = add_bias(scores[e], terms.at[e]);
    }
    if (p_.alibi_slopes) {
      const int (&position)[2] = view.rules.position;
      add_alibi_tile(scores, view.rules.alibi_slope,
                     {float(position[0] - view.first_key), float(position[1] - view.first_key)});
    }
    // A strip lies within one block.
    if (p_.block_mask && view.first_key < p_.kv_tokens) {
      const bool kept = blocks_keep(p_, kv_split.b, view.rows.h[0], view.rows.i[0], view.first_key);
#pragma unroll
      for (float& score : scores) score = kept ? score : -kInfinity;
    }
    if (p_.draft_mask) {
#pragma unroll
      for (int e = 0; e < kStrip; ++e) {
        const int j = view.first_key + sm90::lane_index() % 4 * 2 + column_of(e);
        if (j < kv_split.sequence.k_length &&
            !draft_keeps(p_, kv_split.sequence, kv_split.b, view.rows.i[row_of(e)], j))
          scores[e] = -kInfinity;
      }
    }
  }

  static TWINATTN_DEVICE void hide_absent(Scores& scores, const WideStep& step) {
    const int own = sm90::lane_index() % 4 * 2;
#pragma unroll
    for (int e = 0; e < kCount; ++e)
      scores[e] =
          step.absent.words[column_of(e) / 32] >> own >> column_of(e) % 32 & 1 ? -kInfinity : scores[e];
  }

  const WideArguments& a_;
  const Params& p_;
  Block& shared_;
  const int warp_;
  WeightWriter<Block> weights_;
  sm90::Cursor<2> at_;
  uint32_t kv_splits_ = 0, steps_ = 0;
};

}  // namespace twinattn::attention::hopper
