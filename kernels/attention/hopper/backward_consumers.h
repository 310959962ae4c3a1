#pragma once

#include "kernels/attention/hopper/backward_block.h"
#include "kernels/attention/hopper/dq_adder.h"
#include "kernels/attention/hopper/score_gradient.h"
#include "kernels/attention/hopper/store.h"
#include "kernels/gpu/sm90/ptx/overlap.h"

// The warps that compute a backward pass. Each owns 16 of the held rows.
namespace twinattn::attention::hopper {

// What the kinds of consumer share: the loop over items, and the first half of each step.
template <class Block>
class BackwardWarp {
 protected:
  using T = typename Block::Element;
  using Tiling = typename Block::Tiling;
  using Values = float[Block::kStreamedRows / 2];
  using Pairs = uint32_t[Block::kStreamedRows / 4];
  // With nothing else to hold them apart, the warpgroups would take their exponentials at the same time.
  static constexpr bool kPassesLate = Tiling::kDelaysDq;

  TWINATTN_DEVICE BackwardWarp(const BackwardArguments& a, Block& shared, int warp)
      : a_(a),
        shared_(shared),
        warp_(warp),
        warpgroup_(warp / 4),
        ping_pong_(warp / 4),
        unit_log2e_(sm90::uniform_float(Scaling(a.p).unit_log2e)),
        converts_(Block::kGeneral && __any_sync(sm90::kAllLanes, Scaling(a.p).converts)) {}

  // step(item) returns whether that was the item's last tile. It or store(item) calls release_held().
  template <class Open, class Step, class Store>
  TWINATTN_DEVICE void each_item(Open open, Step step, Store store) {
    for (uint32_t count = 0;; ++count) {
      if (Block::kAddsDq) shared_.v_pipe.wait({0, count % 2});
      shared_.held_pipe.wait({0, count % 2});
      const auto& item = shared_.items[count];
      const int first = sm90::uniform(item.first);
      if (first < 0) break;
      const Range whole = Block::Scores::wholly_visible(a_.p, item.sequence, first + first_row());
      whole_ = {whole.begin, !Block::kGeneral && shared_.scaling.converts ? 0 : whole.end};
      open(item);
      while (!step(item)) continue;
      store(item);
    }
  }

  TWINATTN_DEVICE int first_row() const { return 16 * (Block::kPaired ? warp_ % 4 : warp_); }
  TWINATTN_DEVICE const auto& note() const { return shared_.notes[at_.stage]; }
  TWINATTN_DEVICE bool is_last() const { return __any_sync(sm90::kAllLanes, note().step.last); }

  // Calls use(rule, features...) with the step's ScoreGradient, and in a general kernel its features.
  template <class Terms, class Use>
  TWINATTN_DEVICE void with_rule(const Item& item, int first, const Terms& terms, Use use) const {
    const typename Block::Scores view(a_.p, item, item.first + first_row(), first, &note().head);
    const ScoreGradient rule(a_.p, shared_.scaling, unit_log2e_, view, terms,
                             !whole_.covers(first, first + Block::kStreamedRows));
    if constexpr (Block::kGeneral) {
      if (a_.p.bias && !a_.bias) view.prefetch_next_bias();
      use(rule, converts_, bool(__any_sync(sm90::kAllLanes, note().step.partial)),
          shared_.bias.reader(a_.bias, at_.stage, warp_));
    } else {
      use(rule);
    }
  }

  // Starts the two products, and leaves P in `scores` and dS in `dp`. Returns whether this is the last tile.
  template <class StartScores, class StartDp, class MakeTerms>
  TWINATTN_DEVICE bool differentiate(const Item& item, Values& scores, Values& dp, StartScores start_scores,
                                     StartDp start_dp, MakeTerms make_terms) {
    shared_.pipe.wait(at_);
    // Behind the products, these reads would wait long for shared memory.
    const Step step = note().step;
    const auto terms = make_terms();
    ping_pong_.take();
    start_scores();
    shared_.dp_pipe.wait(at_);
    start_dp();
    if (!kPassesLate) ping_pong_.pass();

    const bool last = __any_sync(sm90::kAllLanes, step.last);
    with_rule(item, step.first, terms, [&](const auto& rule, const auto&... features) {
      if constexpr (Block::kGeneral) {
        sm90::finish_products<0>(scores, dp);
        rule.general(scores, dp, false, features...);
      } else {
        sm90::finish_products<1>(scores);
        rule.weigh(scores);
        sm90::pin(scores);
        if (Tiling::kFences) shared_.fence();
        sm90::finish_products<0>(dp);
        if (kPassesLate) ping_pong_.pass();
        rule.differentiate(scores, dp);
      }
    });
    return last;
  }

  // Lets the next item's rows be loaded.
  TWINATTN_DEVICE void release_held() const { shared_.held_pipe.release({}); }

  TWINATTN_DEVICE void store_ds(const typename Block::PassItem& item, const Pairs& ds) const {
    if (!a_.stored_ds.data) return;
    const StoredDs::Strip strip = item.strips[first_row() / StoredDs::kStripKeys];
    const int first = uint32_t(note().step.first) / StoredDs::kChunkQueries;
    uint4* const to = &note().ds[strip.origin + first][warp_ % 4][sm90::lane_index()];
#pragma unroll
    for (int chunk = 0; chunk < Block::kQueries / StoredDs::kChunkQueries; ++chunk) {
      const uint32_t* from = ds + 4 * chunk;
      if (strip.chunks.contains(first + chunk))
        sm90::store_global(to + chunk * sm90::kWarpgroupThreads, uint4{from[0], from[1], from[2], from[3]});
    }
  }

  template <int kCount>
  TWINATTN_DEVICE void store(const Item& item, const Rows& tensor, int features,
                             const float (&values)[kCount], float scale) const {
    const int head = item.head * a_.schedule.parts + item.part;
    const Span span = Block::kHoldsKeys ? item.keys(head) : item.queries(head);
    const int first = item.first + first_row();
    if (Block::kStoresByTma || a_.schedule.parts > 1)  // TMA stores all but parts
      return store_unrounded(RowPointers<float>::in_span(tensor, span, first), features, values, scale);
    store_directly(RowPointers<T>::in_span(tensor, span, first), features, values, {scale, scale});
  }

  const BackwardArguments& a_;
  Block& shared_;
  const int warp_, warpgroup_;
  const sm90::PingPong<2, Tiling::kPingPongs> ping_pong_;
  const float unit_log2e_;
  const bool converts_;
  sm90::Cursor<Block::kStages> at_;
  Range whole_;
};

// Holds queries, and computes dq.
template <class Block>
class QueryConsumer : BackwardWarp<Block> {
  using Base = BackwardWarp<Block>;
  using Base::a_, Base::at_, Base::shared_, Base::warp_;
  static constexpr bool kInRegisters = Block::Tiling::kHoldsInRegisters;

 public:
  TWINATTN_DEVICE QueryConsumer(const BackwardArguments& a, Block& shared, int warp)
      : Base(a, shared, warp) {}

  TWINATTN_DEVICE void run() {
    this->each_item(
        [&](const auto& item) { open(item); }, [&](const Item& item) { return step(item); },
        [&](const Item& item) { this->store(item, a_.g.dq, a_.p.head_size, dq_, shared_.scaling.scale); });
  }

 private:
  TWINATTN_DEVICE void open(const typename Block::PassItem& item) {
    sm90::clear(dq_);
    terms_ = HeldRowTerms(a_.query_tiles, item, item.first_tile, item.first + 16 * warp_);
    if constexpr (kInRegisters) {
      sm90::load_rows(dout_, shared_.dout[0], 16 * warp_);
      sm90::load_rows(q_, shared_.q[0], 16 * warp_);
    }
  }

  TWINATTN_DEVICE bool step(const Item& item) {
    typename Base::Values scores, dp;
    auto start = [&](auto& product, auto& registers, const auto& held, const auto& streamed) {
      if constexpr (kInRegisters) {
        sm90::start_product(product, registers, sm90::rows_of(streamed), false);
      } else {
        sm90::start_product(product, sm90::rows_of(held, 64 * this->warpgroup_), sm90::rows_of(streamed),
                            false);
      }
    };
    const bool last = this->differentiate(
        item, scores, dp, [&] { start(scores, q_, shared_.q[0], shared_.k[at_.stage]); },
        [&] { start(dp, dout_, shared_.dout[0], shared_.v[at_.stage]); }, [&] { return terms_; });
    if (last) this->release_held();
    typename Base::Pairs ds;
    sm90::pack<typename Base::T>(ds, dp);
    sm90::start_product(dq_, ds, sm90::columns_of(shared_.k[at_.stage]), true);
    sm90::finish_products<0>(ds, dq_);
    shared_.pipe.release(at_);
    at_.advance();
    return last;
  }

  HeldRowTerms terms_;
  uint32_t q_[Block::kHeadSize / 4], dout_[Block::kValueSize / 4];
  float dq_[Block::kHeadSize / 2];
};

// Holds keys, and computes dk and dv. Its scores are transposed.
template <class Block>
class KeyConsumer : protected BackwardWarp<Block> {
 protected:
  using Base = BackwardWarp<Block>;
  using Base::a_, Base::at_, Base::shared_;
  using Pairs = typename Base::Pairs;
  using GradientTile = typename Block::GradientTile;

 public:
  TWINATTN_DEVICE KeyConsumer(const BackwardArguments& a, Block& shared, int warp) : Base(a, shared, warp) {}

  TWINATTN_DEVICE void run() {
    this->each_item([&](const Item&) { clear(); }, [&](const auto& item) { return step(item); },
                    [&](const Item& item) { close(item); });
    await_stores();
  }

 protected:
  TWINATTN_DEVICE void clear() { sm90::clear(dv_), sm90::clear(dk_); }

  // Returns whether this is the last tile.
  TWINATTN_DEVICE bool compute_operands(const Item& item, Pairs& weights, Pairs& ds) {
    typename Base::Values scores, dp;
    auto start = [&](auto& product, const auto& held, const auto& streamed) {
      sm90::start_product(product, sm90::rows_of(held, 64 * this->warpgroup_), sm90::rows_of(streamed),
                          false);
    };
    const bool last = this->differentiate(
        item, scores, dp, [&] { start(scores, shared_.k[0], shared_.q[at_.stage]); },
        [&] { start(dp, shared_.v[0], shared_.dout[at_.stage]); },
        [&] { return StreamedRowTerms<Block::kQueries>(shared_.terms[at_.stage]); });
    sm90::pack<typename Base::T>(weights, scores);
    sm90::pack<typename Base::T>(ds, dp);
    return last;
  }

  TWINATTN_DEVICE void start_dv(Pairs& weights) {
    sm90::start_product(dv_, weights, sm90::columns_of(shared_.dout[at_.stage]), true);
  }
  TWINATTN_DEVICE void start_dk(Pairs& ds) {
    sm90::start_product(dk_, ds, sm90::columns_of(shared_.q[at_.stage]), true);
  }
  template <int kPending = 0>
  TWINATTN_DEVICE void finish_step(Pairs& weights, Pairs& ds, bool keeps_stage = false) {
    sm90::finish_products<kPending>(weights, ds, dv_, dk_);
    (Block::Tiling::kDelaysDq ? shared_.dp_pipe : shared_.pipe).release_if(!keeps_stage, at_);
    at_.advance();
  }

  TWINATTN_DEVICE bool stores_by_tma() const { return Block::kStoresByTma && a_.schedule.parts == 1; }
  TWINATTN_DEVICE void store_from_registers(const Item& item) const {
    this->store(item, a_.g.dv, a_.p.value_size, dv_, a_.p.dropout.keep_scale.narrow);
    this->store(item, a_.g.dk, a_.p.head_size, dk_, shared_.scaling.scale);
  }
  TWINATTN_DEVICE void store_dv(const Item& item, GradientTile& tile) const {
    store_through(tile, a_.dv, item, dv_, 1);
  }
  TWINATTN_DEVICE void store_dk(const Item& item, GradientTile& tile) const {
    store_through(tile, a_.dk, item, dk_, shared_.scaling.scale);
  }
  // Until TMA has read the warp's tiles.
  static TWINATTN_DEVICE void await_stores() {
    if constexpr (Block::kStoresByTma) sm90::bulk_wait_read(), __syncwarp();
  }

 private:
  TWINATTN_DEVICE void store_through(GradientTile& tile, const TokenMap& map, const Item& item,
                                     const float (&values)[Block::kHeadSize / 2], float scale) const {
    store_staged(map, item.keys(item.head), item.first + this->first_row(), tile, values, {scale, scale});
    __syncwarp();
  }

  TWINATTN_DEVICE bool step(const typename Block::PassItem& item) {
    Pairs weights, ds;
    const bool last = compute_operands(item, weights, ds);
    start_dv(weights);
    if (last) this->release_held();
    this->store_ds(item, ds);
    start_dk(ds);
    finish_step(weights, ds);
    return last;
  }

  TWINATTN_DEVICE void close(const Item& item) const {
    if (!stores_by_tma()) return store_from_registers(item);
    if constexpr (Block::kStoresByTma) {
      auto& tile = shared_.staging[this->warp_];
      await_stores();
      store_dv(item, tile);
      await_stores();
      store_dk(item, tile);
    }
  }

  float dk_[Block::kHeadSize / 2], dv_[Block::kValueSize / 2];
};

// Computes each step's share of dq too, which needs both warpgroups' dS. The first warpgroup runs ahead, so
// with kLateDq it computes its half one step late, and does not wait for the second.
//
// With dq's traffic ahead of them, dk and dv take more than a step to leave the multiprocessor. So they wait
// for TMA in memory that the next item's first step does not need.
template <class Block>
class SinglePassConsumer : KeyConsumer<Block> {
  using Base = KeyConsumer<Block>;
  using Base::a_, Base::at_, Base::shared_;
  using Pairs = typename Base::Pairs;
  using Dq = typename DqProduct<Block>::Values;
  using GradientTile = typename Block::GradientTile;
  static_assert(Block::kStages == 2);

 public:
  TWINATTN_DEVICE SinglePassConsumer(const BackwardArguments& a, Block& shared, int warp)
      : Base(a, shared, warp), dq_(shared, warp) {}

  TWINATTN_DEVICE void run() {
    this->each_item([&](const Item&) { this->clear(), is_first_ = true; },
                    [&](const Item& item) { return step(item); }, [&](const Item& item) { close(item); });
    dq_.stop();
    this->await_stores();
  }

 private:
  static constexpr int kEndBarrier = 3;  // after ping-pong's
  // Otherwise ptxas finds no registers for three products at once.
  static constexpr bool kAwaitsDk = Block::kHeadSize > 96;

  TWINATTN_DEVICE bool is_late() const { return Block::Tiling::kDelaysDq && this->warpgroup_ == 0; }

  TWINATTN_DEVICE bool step(const Item& item) {
    Pairs weights, ds;
    const bool last = this->compute_operands(item, weights, ds);
    dq_.write(ds);  // first, so that its fence has little left to wait for
    if constexpr (Block::Tiling::kDelaysDq) {
      add_dq_between_dk_and_dv(weights, ds, last);
    } else {
      const bool ends = last && this->warpgroup_ == 1;
      const DqNote note{this->note().dq, ends ? a_.group_of(item) : DqNote::kGoesOn};
      Dq dq;
      this->start_dv(weights);
      this->start_dk(ds);
      dq_.share();
      release_early(last);
      dq_.start(dq);
      this->template finish_step<1>(weights, ds, Block::kBorrowsStage && last);
      sm90::finish_products<0>(dq);
      shared_.held_pipe.release_if(last);
      this->await_stores();
      dq_.hand_over(dq, note);
    }
    is_first_ = false;
    return last;
  }

  // The next step needs q first, so dk goes first and q's stage is released on its own.
  TWINATTN_DEVICE void add_dq_between_dk_and_dv(Pairs& weights, Pairs& ds, bool last) {
    const bool releases = !(Block::kBorrowsStage && last);
    this->start_dk(ds);
    dq_.share();
    release_early(last);
    if (is_late() && is_first_) {
      this->start_dv(weights);
      owed_ = this->note().dq;
      sm90::finish_products<1>(ds);
      shared_.pipe.release_if(releases, at_);
      this->await_stores();
    } else {
      Dq dq;
      if constexpr (!kAwaitsDk) dq_.start(dq);
      float* const tile = is_late() ? owed_ : this->note().dq;
      owed_ = this->note().dq;
      if constexpr (kAwaitsDk)
        sm90::finish_products<0>(ds), shared_.pipe.release_if(releases, at_), dq_.start(dq);
      this->start_dv(weights);
      sm90::finish_products<1>(dq, ds);
      if constexpr (!kAwaitsDk) shared_.pipe.release_if(releases, at_);
      shared_.held_pipe.release_if(last & !is_late());
      this->await_stores();
      dq_.hand_over(dq, {tile, DqNote::kGoesOn});
    }
    this->finish_step(weights, ds, !releases);
  }

  // Halfway through a step, the last is done with v, and the first with the stage that dv left from.
  TWINATTN_DEVICE void release_early(bool last) {
    shared_.v_pipe.release_if(last);
    if constexpr (Block::kBorrowsStage) {
      sm90::bulk_wait_read_older();
      shared_.pipe.release_if(keeps_stage_, {at_.stage ^ 1});
      if constexpr (Block::Tiling::kDelaysDq) shared_.dp_pipe.release_if(keeps_stage_, {at_.stage ^ 1});
      keeps_stage_ = last;
    }
  }

  TWINATTN_DEVICE void close(const Item& item) {
    if (is_late()) {
      Dq dq;
      dq_.start(dq);
      sm90::finish_products<0>(dq);
      const DqNote note{owed_, a_.group_of(item)};
      this->release_held();
      dq_.hand_over(dq, note);
    }
    if (!this->stores_by_tma()) return this->store_from_registers(item);
    if constexpr (Block::kStoresByTma) store_by_tma(item);
  }

  TWINATTN_DEVICE void store_by_tma(const Item& item) {
    if constexpr (Block::kOwnsStaging) this->store_dv(item, shared_.staging[this->warp_]);
    sm90::named_barrier_wait(kEndBarrier, 2 * sm90::kWarpgroupThreads);
    if constexpr (Block::kBorrowsStage) {
      static_assert(4 * sizeof(GradientTile) <= sizeof(shared_.q[0]));
      auto& stage = (this->warpgroup_ == 0 ? shared_.q : shared_.dout)[at_.stage ^ 1];
      this->store_dv(item, reinterpret_cast<GradientTile*>(&stage)[this->warp_ % 4]);
    }
    GradientTile* const tiles = dq_.lend();
    if constexpr (Block::kSharesHoldBoth) this->store_dv(item, tiles[1]);
    this->store_dk(item, tiles[0]);
  }

  DqProduct<Block> dq_;
  float* owed_ = nullptr;  // the tile of the step before
  bool is_first_, keeps_stage_ = false;
};

// Where dk and dv together outgrow a warpgroup's registers, two hold the same 64 keys. This one computes the
// weights and dv, and passes its partner the factors of dS.
template <class Block>
class DvConsumer : BackwardWarp<Block> {
  using Base = BackwardWarp<Block>;
  using Base::a_, Base::at_, Base::shared_, Base::warp_;

 public:
  TWINATTN_DEVICE DvConsumer(const BackwardArguments& a, Block& shared, int warp) : Base(a, shared, warp) {}

  TWINATTN_DEVICE void run() {
    this->each_item([&](const Item&) { sm90::clear(dv_); }, [&](const Item& item) { return step(item); },
                    [&](const Item& item) {
                      this->store(item, a_.g.dv, a_.p.value_size, dv_, a_.p.dropout.keep_scale.narrow);
                    });
  }

 private:
  TWINATTN_DEVICE bool step(const Item& item) {
    typename Base::Values scores;
    shared_.pipe.wait(at_);
    sm90::start_product(scores, sm90::rows_of(shared_.k[0]), sm90::rows_of(shared_.q[at_.stage]), false);
    const bool last = this->is_last();
    const StreamedRowTerms<Block::kQueries> terms(shared_.terms[at_.stage]);
    this->with_rule(item, this->note().step.first, terms, [&](const auto& rule, const auto&... features) {
      sm90::finish_products<0>(scores);
      if (last) this->release_held();
      if constexpr (Block::kGeneral) {
        typename Base::Values factors;
        rule.general_factors(scores, factors, features...);
        pass_on(factors);
      } else {
        rule.weigh(scores);
        pass_on(scores);
      }
    });
    typename Base::Pairs weights;
    sm90::pack<typename Base::T>(weights, scores);
    shared_.dp_pipe.wait(at_);
    sm90::start_product(dv_, weights, sm90::columns_of(shared_.dout[at_.stage]), true);
    sm90::finish_products<0>(weights, dv_);
    shared_.pipe.release(at_);
    at_.advance();
    return last;
  }

  TWINATTN_DEVICE void pass_on(const typename Base::Values& factors) {
    sm90::Barrier& stored = shared_.factor_pipe.acquire(factors_at_);
#pragma unroll
    for (int e = 0; e < Block::kQueries / 2; e += 4)
      shared_.factors[warp_][e / 4][sm90::lane_index()] = {factors[e], factors[e + 1], factors[e + 2],
                                                           factors[e + 3]};
    stored.arrive_warp();
    factors_at_.advance();
  }

  sm90::Cursor<1> factors_at_;
  float dv_[Block::kValueSize / 2];
};

// The partner, which computes dP, dS and dk.
template <class Block>
class DkConsumer : BackwardWarp<Block> {
  using Base = BackwardWarp<Block>;
  using Base::a_, Base::at_, Base::shared_, Base::warp_;

 public:
  TWINATTN_DEVICE DkConsumer(const BackwardArguments& a, Block& shared, int warp) : Base(a, shared, warp) {}

  TWINATTN_DEVICE void run() {
    this->each_item(
        [&](const Item&) { sm90::clear(dk_); }, [&](const auto& item) { return step(item); },
        [&](const Item& item) { this->store(item, a_.g.dk, a_.p.head_size, dk_, shared_.scaling.scale); });
  }

 private:
  TWINATTN_DEVICE bool step(const typename Block::PassItem& item) {
    typename Base::Values dp;
    shared_.pipe.wait(at_);
    shared_.dp_pipe.wait(at_);
    sm90::start_product(dp, sm90::rows_of(shared_.v[0]), sm90::rows_of(shared_.dout[at_.stage]), false);
    const bool last = this->is_last();
    sm90::finish_products<0>(dp);
    if (last) this->release_held();
    apply_factors(dp);
    typename Base::Pairs ds;
    sm90::pack<typename Base::T>(ds, dp);
    sm90::start_product(dk_, ds, sm90::columns_of(shared_.q[at_.stage]), true);
    this->store_ds(item, ds);
    sm90::finish_products<0>(ds, dk_);
    shared_.pipe.release(at_);
    at_.advance();
    return last;
  }

  TWINATTN_DEVICE void apply_factors(typename Base::Values& dp) {
    const StreamedRowTerms<Block::kQueries> terms(shared_.terms[at_.stage]);
    shared_.factor_pipe.wait(factors_at_);
#pragma unroll
    for (int first = 0; first < Block::kQueries / 2; first += 4) {
      const float4 four = shared_.factors[warp_ % 4][first / 4][sm90::lane_index()];
      const float factors[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int e = first; e < first + 4; ++e)
        dp[e] = apply_factor<Block::kGeneral>(a_.p, factors[e - first], dp[e], terms.delta_at(e));
    }
    shared_.factor_pipe.release(factors_at_);
    factors_at_.advance();
  }

  sm90::Cursor<1> factors_at_;
  float dk_[Block::kHeadSize / 2];
};

}  // namespace twinattn::attention::hopper
