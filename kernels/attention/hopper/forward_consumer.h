#pragma once

#include "kernels/attention/hopper/forward_block.h"
#include "kernels/attention/hopper/fp8_totals.h"
#include "kernels/attention/hopper/softmax.h"
#include "kernels/attention/hopper/store.h"

namespace twinattn::attention::hopper {

// The main loop, for one warp of a warpgroup that holds a slab of queries.
//
// Each step starts the next tile's q.k and the previous tile's weights times values, then computes the
// softmax under them. The steps run on from one item into the next, so the tensor cores never drain.
template <class Block>
class ForwardConsumer {
  using T = typename Block::Element;
  using Tiling = typename Block::Tiling;
  using RowItem = typename Block::RowItem;
  static constexpr int kKeys = Block::kKeys;
  static constexpr bool kGeneral = Block::kGeneral, kIsIrregular = Tiling::kIsIrregular;
  // What the products multiply. T is the output's type.
  using Factor = typename Block::KTile::Element;
  static constexpr bool kFloat8 = std::is_same_v<Factor, sm90::Float8>;
  using Softmax = std::conditional_t<kFloat8, Fp8Softmax, RunningSoftmax>;
  using Totals = std::conditional_t<kFloat8, Fp8Totals<Tiling::kValueSize>, char>;
  // A product this narrow ends soon enough to round each weight as it comes, and a third warpgroup fills the
  // wait.
  static constexpr bool kIsNarrow = Tiling::kValueSize <= 64 && Block::kWarpgroups == 3 && !kIsIrregular;
  // Otherwise a step computes this many weights while it tests the scores, as far as registers allow.
  static constexpr int kEarly = Block::kWarpgroups == 2 ? 16 : 8;

 public:
  TWINATTN_DEVICE ForwardConsumer(const ForwardArguments& a, Block& shared, int warp)
      : a_(a),
        shared_(shared),
        warp_(warp),
        warpgroup_(warp / 4),
        ping_pong_(warp / 4),
        unit_log2e_(sm90::uniform_float(Scaling(a.p).unit_log2e)),
        converts_(__any_sync(sm90::kAllLanes, Scaling(a.p).converts)) {}

  TWINATTN_DEVICE void run() {
    for (;; ++count_) {
      shared_.q_pipe[warpgroup_].wait(q_at());
      if (sm90::uniform(item().first) < 0) break;
      if constexpr (!kFloat8 && !kGeneral && !kIsIrregular && !Tiling::kQueriesInRegisters) {
        if (a_.gathers_queries) sm90::fence_async_proxy();
      }
      whole_ =
          keys_of_all(a_.p, item().sequence, token(item(), first_row()), token(item(), first_row() + 15) + 1);
      if constexpr (kFloat8) {
        for (int r = 0; r < 2; ++r) query_units_[r] = item().query_unit(a_.p, token(item(), own_row(r)));
      }
      if (changes_every_tile()) whole_.end = 0;
      if (kIsIrregular && a_.p.draft_mask) whole_.end = lesser(whole_.end, item().sequence.offset);
      if constexpr (Tiling::kQueriesInRegisters) {
        sm90::load_rows(queries_, shared_.q[warpgroup_], first_row());
        sm90::pin(queries_);
        shared_.q_pipe[warpgroup_].release(q_at());
      }
      if constexpr (kFloat8) {
        for (bool last = float8_step<true>(); !last;) last = float8_step<false>();
      } else {
        for (bool last = step<true>(); !last;) last = step<false>();
      }
    }
    if (count_ == 0) return;
    start_values(true);
    sm90::finish_products<0>(out_, weights_);
    store(softmax_);
    sm90::bulk_wait_read();
  }

 private:
  TWINATTN_DEVICE sm90::Cursor<1> q_at() const { return {0, count_ % 2}; }
  TWINATTN_DEVICE const RowItem& item() const { return shared_.items[count_]; }
  // Rows count within the warpgroup's slab.
  TWINATTN_DEVICE int first_row() const { return warp_ % 4 * 16; }
  TWINATTN_DEVICE int own_row(int r) const { return first_row() + sm90::lane_index() / 4 + 8 * r; }
  TWINATTN_DEVICE int token(const RowItem& item, int row) const {
    return kFloat8 ? item.slabs[warpgroup_].token + row : a_.rows().token(item.slabs[warpgroup_], row);
  }

  // Such an item treats every tile as clipped, which keeps more tests off the usual path.
  TWINATTN_DEVICE bool changes_every_tile() const {
    const bool has_softcap = a_.p.softcap.narrow != 0;
    if constexpr (kFloat8) {
      return !(item().score_scale > 0) || has_softcap;
    } else {
      return (!kGeneral && converts_) || (kIsIrregular && (a_.p.has_fp8_keys() || has_softcap));
    }
  }

  // A block's very first step has no weights yet. Its product runs on stale data and is overwritten.
  TWINATTN_DEVICE void start_values(bool real) {
    if (real) shared_.v_pipe.wait(v_at_);
    if constexpr (kFloat8) {
      sm90::start_product(out_, weights_, sm90::rows_of(shared_.v[v_at_.stage]),
                          accumulating_ || Totals::kLeavesRest);
    } else {
      sm90::start_product(out_, weights_, sm90::columns_of(shared_.v[v_at_.stage]), accumulating_);
    }
  }

  TWINATTN_DEVICE void release_keys() {
    shared_.k_pipe.release(k_at_);
    k_at_.advance();
  }

  TWINATTN_DEVICE void finish_values(bool real) {
    sm90::finish_products<0>(out_, weights_);
    if (!real) return;
    shared_.v_pipe.release(v_at_);
    v_at_.advance();
  }

  TWINATTN_DEVICE void start_scores(float (&scores)[kKeys / 2]) {
    ping_pong_.take();
    if constexpr (Tiling::kQueriesInRegisters) {
      sm90::start_product(scores, queries_, sm90::rows_of(shared_.k[k_at_.stage]), false);
    } else {
      sm90::start_product(scores, sm90::rows_of(shared_.q[warpgroup_]), sm90::rows_of(shared_.k[k_at_.stage]),
                          false);
    }
  }

  // Returns whether this was the item's last tile. A warp's own instructions set the pace as much as the
  // tensor cores do, so all that is rare hides behind one branch.
  template <bool kOpensItem>
  TWINATTN_DEVICE bool step() {
    const bool has_weights = !kOpensItem || count_ > 0;
    float scores[kKeys / 2];
    shared_.k_pipe.wait(k_at_);
    const auto tile = shared_.steps[k_at_.stage];
    start_scores(scores);
    const bool last = __any_sync(sm90::kAllLanes, tile.last);
    const bool clipped = __any_sync(sm90::kAllLanes, !whole_.covers(tile.first, tile.first + kKeys));
    start_values(has_weights);
    ping_pong_.pass();

    sm90::finish_products<1>(scores);
    if constexpr (!kGeneral) release_keys();
    if (!Tiling::kQueriesInRegisters && last) shared_.q_pipe[warpgroup_].release(q_at());
    const Softmax previous = softmax_;
    if constexpr (kOpensItem) softmax_ = Softmax();
    if constexpr (kGeneral) add_terms(scores, tile);
    if (clipped | (!kGeneral && !kIsIrregular && a_.p.softcap.narrow != 0))
      finish_scores(scores, tile, clipped);
    // Otherwise ptxas moves scores to other registers in every step, for the draft mask's sake.
    if constexpr (kIsIrregular) sm90::pin(scores);

    if constexpr (kOpensItem || kGeneral) {
      const bool moved =
          softmax_.template absorb<!kOpensItem, kIsIrregular>(scores, shared_.scaling, unit_log2e_);
      if (kGeneral && a_.p.dropout)
        view_of(tile).draw_dropout([&](int e, bool kept) { scores[e] = kept ? scores[e] : 0; });
      sm90::pin(scores);
      finish_values(has_weights);
      sm90::pack<Factor>(weights_, scores);
      if constexpr (kOpensItem) {
        if (has_weights) store(previous);
      } else if (moved) {
        softmax_.rescale(out_);
      }
    } else if constexpr (kIsNarrow) {
      finish_values(true);
      softmax_.template absorb_by_sums<T>(weights_, out_, scores, shared_.scaling, unit_log2e_);
    } else {
      weigh_eagerly(scores);
    }
    accumulating_ = !kOpensItem;
    return last;
  }

  TWINATTN_DEVICE void weigh_eagerly(float (&scores)[kKeys / 2]) {
    float early[kEarly];
    softmax_.template absorb_eagerly<kIsIrregular>(early, scores, shared_.scaling, unit_log2e_, [&] {
      sm90::finish_products<0>(out_, weights_), softmax_.rescale(out_), sm90::pin(out_);
    });
    finish_values(true);
#pragma unroll
    for (int e = 0; e < kKeys / 2; e += 2) {
      const float* pair = (e < kEarly ? early : scores) + e;
      weights_[e / 2] = sm90::pack<T>(pair[0], pair[1]);
    }
    sm90::pin(weights_);
  }

  TWINATTN_DEVICE ScoreTile<T, Axis::queries, kKeys> view_of(Step tile) const {
    return {a_.p, item(), item().first + 16 * warp_, tile.first, &item().terms};
  }

  TWINATTN_DEVICE void add_terms(float (&scores)[kKeys / 2], Step tile) {
    if (a_.p.softcap.narrow != 0) shared_.scaling.apply_softcap(scores);
    if (a_.p.bias && !a_.bias) view_of(tile).prefetch_next_bias();
    view_of(tile).add_terms(scores, shared_.scaling, converts_, __any_sync(sm90::kAllLanes, tile.partial),
                            shared_.bias.reader(a_.bias, k_at_.stage, warp_));
    // The bias shares their stage.
    release_keys();
  }

  // Applies the rest of the rules that change or hide scores.
  TWINATTN_DEVICE void finish_scores(float (&scores)[kKeys / 2], Step tile, bool clipped) const {
    const Params& p = a_.p;
    const bool has_softcap = !Tiling::kIsLean && p.softcap.narrow != 0,
               has_scale = Block::kGathersKeys && p.has_fp8_keys();
    if (!kGeneral && (has_scale | has_softcap | converts_)) {
      if (has_scale) multiply(scores, item().k_scale);
      if (has_softcap) shared_.scaling.apply_softcap(scores);
      if (converts_) shared_.scaling.convert(scores);
      if (!kIsIrregular && !clipped) return;
    }
    hide_unseen(scores, tile.first);
    const Sequence& s = item().sequence;
    if (kIsIrregular && p.draft_mask &&
        __any_sync(sm90::kAllLanes, tile.first + kKeys > s.offset && tile.first < s.k_length))
      hide_drafts(scores, p, s, item().b, {token(item(), own_row(0)), token(item(), own_row(1))}, tile.first);
  }

  // The step for E4M3 products, where each query and each tile of keys has a scale.
  template <bool kOpensItem>
  TWINATTN_DEVICE bool float8_step() {
    const bool has_weights = !kOpensItem || count_ > 0;
    float scores[kKeys / 2];
    shared_.k_pipe.wait(k_at_);
    const auto tile = shared_.steps[k_at_.stage];
    start_scores(scores);
    const bool last = __any_sync(sm90::kAllLanes, tile.flags & tile.kLast);
    const bool starts_run = __any_sync(sm90::kAllLanes, tile.flags & tile.kStartsRun);
    const bool clipped = __any_sync(sm90::kAllLanes, !whole_.covers(tile.first, tile.first + kKeys));
    float unit[2] = {query_units_[0] * tile.k_scale, query_units_[1] * tile.k_scale};
    sm90::pin(unit);
    start_values(has_weights);
    ping_pong_.pass();

    sm90::finish_products<1>(scores);
    release_keys();
    if (!Tiling::kQueriesInRegisters && last) shared_.q_pipe[warpgroup_].release(q_at());
    const Softmax previous = softmax_;
    if constexpr (kOpensItem) softmax_ = Softmax();
    const bool moves = kOpensItem || __any_sync(sm90::kAllLanes, clipped | !softmax_.fits(scores, unit));
    if (moves | (starts_run && !Totals::kAddsLate)) {
      if constexpr (Totals::kAddsLate) sm90::finish_products<0>(out_, weights_);
      if (moves) {
        if (clipped) finish_scores(scores, unit, tile.first);
        softmax_.move_reference(scores, unit);
        sm90::pin(scores);
      }
      if constexpr (!kOpensItem) {
        if constexpr (!Totals::kAddsLate) sm90::finish_products<0>(out_, weights_);
        if (moves) softmax_.rescale(out_), runs_.rescale(softmax_);
        if (starts_run && !Totals::kAddsLate) runs_.start_run(out_, shared_.totals[warp_], tile);
      }
    }
    finish_values(has_weights);
    softmax_.weigh(scores, unit);
    sm90::pack<Factor>(weights_, scores);
    if constexpr (kOpensItem) {
      if (has_weights) store(previous);
      runs_.start_item(out_, shared_.totals[warp_], tile.v_scale);
    } else if (starts_run && Totals::kAddsLate) {
      runs_.start_run(out_, shared_.totals[warp_], tile);
    }
    accumulating_ = !kOpensItem && !starts_run;
    return last;
  }

  // Applies the softcap and the range masks, which leaves the scores in units of 1.
  TWINATTN_DEVICE void finish_scores(float (&scores)[kKeys / 2], float (&unit)[2], int first) const {
    if (const float softcap = a_.p.softcap.narrow; softcap != 0) {
      const float over_softcap[2] = {__fdividef(unit[0], softcap), __fdividef(unit[1], softcap)};
#pragma unroll
      for (int e = 0; e < kKeys / 2; ++e) scores[e] = sm90::fast_tanh(scores[e] * over_softcap[row_of(e)]);
      unit[0] = unit[1] = softcap;
    }
#pragma unroll
    for (int e = 0; e < kKeys / 2; ++e) scores[e] = __fmul_rn(scores[e], unit[row_of(e)]);
    unit[0] = unit[1] = 1;
    hide_unseen(scores, first);
  }

  TWINATTN_DEVICE void hide_unseen(float (&scores)[kKeys / 2], int first) const {
    const Params& p = a_.p;
    const Sequence& s = item().sequence;
    hide_outside(
        scores,
        {keys_of_query(p, s, token(item(), own_row(0))), keys_of_query(p, s, token(item(), own_row(1)))},
        first);
  }

  // Writes the item before the current one.
  TWINATTN_DEVICE void store(const Softmax& softmax) {
    if constexpr (kFloat8) runs_.add_to(out_, shared_.totals[warp_]);
    const Params& p = a_.p;
    const RowLayout& rows = a_.rows();
    const RowItem& done = shared_.items[count_ - 1];
    const Slab slab = done.slabs[warpgroup_];
    // The lanes of a quad share its two rows, so the even ones finish the first and the odd ones the second.
    const int lane = sm90::lane_index(), odd = lane % 2, row = own_row(odd);
    // The FP8 kernel has one head in a slab and never splits the keys, which spares it registers.
    const int i = kFloat8 ? slab.token + row : rows.token(slab, row),
              h = kFloat8 ? slab.head : rows.head(slab, row);
    const int token = done.sequence.q_start + i;
    const bool real = (kFloat8 || row < rows.slab_rows()) && i < done.sequence.q_length;
    const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
    const float maximum = odd ? softmax.reference(1) : softmax.reference(0);
    const float sum = !done.sequence.valid ? NAN : odd ? sums[1] : sums[0];
    float v_scale = 1;
    if constexpr (kIsIrregular) v_scale = done.v_scale;

    if (!kFloat8 && a_.split.splits > 1 && __any_sync(sm90::kAllLanes, done.part >= 0)) {
      const int64_t slot = a_.split.slot(p, done.b, token, h, done.part);
      if (real && lane % 4 < 2) a_.split.store_state(slot, maximum, sum);
      return store_unrounded(RowPointers<float>::from_quad(real ? a_.split.out(slot) : nullptr), p.value_size,
                             out_, v_scale);
    }
    const FinishedRow<float> finished = finish_row(p, done.b, h, maximum, sum);
    const float scale[2] = {__shfl_sync(sm90::kAllLanes, finished.out_scale * v_scale, 0, 4),
                            __shfl_sync(sm90::kAllLanes, finished.out_scale * v_scale, 1, 4)};
    if (Block::kStagesOutput && (kGeneral || kFloat8 || rows.slab_heads == 1)) {
      sm90::bulk_wait_read();
      __syncwarp();
      if constexpr (Block::kStagesOutput)
        store_staged(a_.out, done.queries(slab.head), slab.token + first_row(), shared_.out[warp_], out_,
                     scale);
    } else {
      store_directly<!kGeneral && !kIsIrregular && !kFloat8>(
          RowPointers<T>::from_quad(real ? p.out.row<T>(done.b, token, h) : nullptr), p.value_size, out_,
          scale);
    }
    if (real && lane % 4 < 2) store_stats(p, done.b, token, h, finished.stats);
  }

  const ForwardArguments& a_;
  Block& shared_;
  const int warp_, warpgroup_;
  const sm90::PingPong<Block::kWarpgroups> ping_pong_;
  const float unit_log2e_;
  const bool converts_;
  sm90::Cursor<Block::kStages> k_at_, v_at_;
  uint32_t count_ = 0;
  Range whole_;
  Softmax softmax_;
  bool accumulating_ = false;
  uint32_t queries_[Tiling::kHeadSize * sizeof(Factor) / 8];
  uint32_t weights_[kKeys * sizeof(Factor) / 8] = {};
  float out_[Tiling::kValueSize / 2] = {};
  // For E4M3 products.
  float query_units_[2];
  Totals runs_;
};

}  // namespace twinattn::attention::hopper
