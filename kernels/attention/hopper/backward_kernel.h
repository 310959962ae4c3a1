#pragma once

#include "kernels/attention/hopper/bias_ring.h"
#include "kernels/attention/hopper/score_gradient.h"
#include "kernels/attention/hopper/store.h"

// One pass of the backward. A block holds 128 rows of one side, (k, v) or (q, dout), and keeps their
// gradients in registers while the other side streams past. "Scoring" is q or k, and "valued" is dout or v.
namespace twinattn::attention::hopper {

// The gradients that a pass computes. `all` holds keys and adds its share of dq to global memory, in an order
// that varies. The others own what they write, so they are deterministic.
enum class Computes { all, dk_dv, dk, dv, dq };

struct BackwardArguments {
  TokenMap held_scoring, held_valued, streamed_scoring, streamed_valued;
  Params p;
  Gradients g;
  Schedule schedule;
  TileMap tile_map;
  QueryTiles query_tiles;
  Scaling scaling;
  int heads_per_item;  // the most query heads that stream past one held tile
  int parts;           // the items that share a KV head's group
  MatrixMap bias;
};

template <class T, class Tiling, Computes kComputes, bool kGeneral>
struct Backward {
  static constexpr bool kHoldsKeys = kComputes != Computes::dq, kAddsDq = kComputes == Computes::all;
  static constexpr bool kNeedsSlopes = kComputes != Computes::dv;
  static constexpr bool kNeedsDv = kHoldsKeys && kComputes != Computes::dk;
  static constexpr Axis kHeld = kHoldsKeys ? Axis::keys : Axis::queries;
  static constexpr int kHeadSize = Tiling::kHeadSize, kValueSize = Tiling::kValueSize;
  static constexpr int kHeldRows = 128, kStreamedRows = Tiling::kStreamed, kStages = Tiling::kStages;
  static constexpr int kConsumerWarps = 8, kThreads = 3 * sm90::kWarpgroupThreads;
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
  // The consumers may be storing the item two behind the producer's.
  static constexpr int kItems = 3;
  // The warpgroups split dq transposed by features, or by queries when there are only 64 features.
  static constexpr int kDqQueries = kHeadSize == 64 ? kStreamedRows / 2 : kStreamedRows;
  static_assert(!kAddsDq || kHeadSize <= 128);

  using HeldScoring = sm90::Tile<kHeldRows, kHeadSize>;
  using HeldValued = sm90::Tile<kHeldRows, kValueSize>;
  using StreamedScoring = sm90::Tile<kStreamedRows, kHeadSize>;
  using StreamedValued = sm90::Tile<kStreamedRows, kValueSize>;
  using SlopeTile = sm90::Tile<kStreamedRows, kHeldRows>;
  using Scores = ScoreTile<T, kHeld, kStreamedRows>;
  using Bias = BiasRing<kHeld, kHeldRows, kStreamedRows, kGeneral && kHeadSize <= 128 ? kStages : 0>;
  template <bool kPresent, class Member>
  using Optional = std::conditional_t<kPresent, Member, char>;

  struct StepNote {
    Step step;
    HeadTerms head;
    float* dq;
  };

  struct Storage {
    HeldScoring held_scoring;
    StreamedScoring streamed_scoring[kStages];
    StreamedValued streamed_valued[kStages];
    Optional<kNeedsSlopes, HeldValued> held_valued;
    Optional<kAddsDq, SlopeTile> slopes[2];
    Bias bias;
    alignas(128) Optional<kAddsDq && !Tiling::kDqFirst, float4[kDqQueries / 8][32]> dq[kConsumerWarps];
    Optional<kHoldsKeys, RowTerms<kStreamedRows>> terms[kStages];
    sm90::Pipe<1> held_pipe;
    sm90::Pipe<kStages> pipe;
    sm90::Barrier valued_loaded[kStages], slopes_stored[2];
    StepNote notes[kStages];
    sm90::SchedulingFence fence;
    Item items[kItems];
  };

  class Producer {
   public:
    TWINATTN_DEVICE Producer(const BackwardArguments& a, Storage& shared) : a_(a), shared_(shared) {}

    TWINATTN_DEVICE void run() {
      ItemQueue queue;
      for (;; held_at_.advance()) {
        const Item next = queue.next(a_.p, a_.schedule);
        if (next.first >= 0 && sm90::elect_one()) {
          a_.held_scoring.prefetch<HeldScoring>(held_span(next), next.first);
          if (kNeedsSlopes) a_.held_valued.prefetch<HeldValued>(held_span(next), next.first);
        }
        Item& item = shared_.items[count_++ % kItems];
        item = next;
        __syncwarp();
        if (sm90::uniform(item.first) < 0) return shared_.held_pipe.acquire(held_at_).arrive_warp();
        stream(item);
      }
    }

   private:
    TWINATTN_DEVICE int kv_head(const Item& item) const { return item.head / a_.parts; }
    TWINATTN_DEVICE Span held_span(const Item& item) const {
      return kHoldsKeys ? item.keys(kv_head(item)) : item.queries(item.head);
    }

    // Each step is sent once the next is known, since the last must say so and any head may see nothing.
    TWINATTN_DEVICE void stream(const Item& item) {
      const int group_start = kv_head(item) * a_.p.group;
      const int first_head = group_start + item.head % a_.parts * a_.heads_per_item;
      const int stop_head = lesser(first_head + a_.heads_per_item, group_start + a_.p.group);
      // An item that sees nothing still has zeros to write, so it gets one tile past the end.
      Step waiting{round_up(kHoldsKeys ? item.sequence.q_length : item.sequence.k_length, kStreamedRows),
                   true, false};
      int waiting_head = first_head, taken = 0;
      for (int h = first_head; h < stop_head; ++h) {
        for (StepWalk<kHeld, kHeldRows, kStreamedRows, kGeneral> walk(a_.p, a_.tile_map, item, h);
             !walk.done(); ++taken) {
          if (taken > 0) send(item, {waiting.first, false, waiting.partial}, waiting_head, taken == 1);
          waiting = walk.take(a_.tile_map, item, h);
          waiting_head = h;
        }
      }
      send(item, {waiting.first, true, waiting.partial}, waiting_head, taken <= 1);
    }

    TWINATTN_DEVICE void send(const Item& item, Step step, int h, bool opens_item) {
      const Span span = kHoldsKeys ? item.queries(h) : item.keys(kv_head(item));
      const int stage = at_.stage;
      const bool has_terms = kHoldsKeys && step.first < span.length;
      const QueryTiles& tiles = a_.query_tiles;
      const int64_t tile =
          h * tiles.tiles + tiles.first_tile(a_.p, item.b, span.start) + step.first / kStreamedRows;
      const HeadTerms head = kGeneral ? head_terms(a_.p, item.b, h) : HeadTerms{h};
      sm90::Barrier& loaded = shared_.pipe.acquire(at_);
      if constexpr (kHoldsKeys) {
        if (!has_terms) clear_terms(shared_.terms[stage]);
      }
      if (sm90::elect_one()) {
        shared_.notes[stage] = {step, head, kAddsDq && has_terms ? tiles.dq_of(tile) : nullptr};
        loaded.arrive_expecting(StreamedScoring::kBytes + Bias::bytes(a_.bias) +
                                (has_terms ? sizeof(shared_.terms[0]) : 0));
        a_.streamed_scoring.load(shared_.streamed_scoring[stage], span, step.first, loaded);
        if (has_terms)
          sm90::bulk_load(sm90::shared_address(&shared_.terms[stage]), tiles.terms_of(tile),
                          sizeof(shared_.terms[0]), loaded);
        shared_.valued_loaded[stage].arrive_expecting(StreamedValued::kBytes);
        a_.streamed_valued.load(shared_.streamed_valued[stage], span, step.first,
                                shared_.valued_loaded[stage]);
        shared_.bias.load(a_.bias, stage, item, h, step, loaded);
      }
      at_.advance();
      if (opens_item) load_held(item);
    }

    static TWINATTN_DEVICE void clear_terms(RowTerms<kStreamedRows>& terms) {
      for (int i = sm90::lane_index(); i < kStreamedRows; i += 32)
        terms.offset[i] = -kInfinity, terms.delta[i] = 0;
      terms.any_maximum = 0;
      sm90::fence_async_proxy();
      __syncwarp();
    }

    TWINATTN_DEVICE void load_held(const Item& item) {
      sm90::Barrier& loaded = shared_.held_pipe.acquire(held_at_);
      if (!sm90::elect_one()) return;
      loaded.arrive_expecting(HeldScoring::kBytes + (kNeedsSlopes ? HeldValued::kBytes : 0));
      a_.held_scoring.load(shared_.held_scoring, held_span(item), item.first, loaded);
      if constexpr (kNeedsSlopes)
        a_.held_valued.load(shared_.held_valued, held_span(item), item.first, loaded);
    }

    const BackwardArguments& a_;
    Storage& shared_;
    sm90::Cursor<1> held_at_;
    sm90::Cursor<kStages> at_;
    uint32_t count_ = 0;
  };

  class Consumer {
   public:
    TWINATTN_DEVICE Consumer(const BackwardArguments& a, Storage& shared, int warp)
        : a_(a), shared_(shared), warp_(warp), warpgroup_(warp / 4), turns_(warp / 4) {}

    TWINATTN_DEVICE void run() {
      for (uint32_t count = 0;; ++count) {
        const sm90::Cursor<1> held_at{0, count % 2};
        shared_.held_pipe.wait(held_at);
        const Item& item = shared_.items[count % kItems];
        const int first = sm90::uniform(item.first);
        if (first < 0) break;
        const Range whole = Scores::wholly_visible(a_.p, item.sequence, first + 16 * warp_);
        if constexpr (!kHoldsKeys)
          held_terms_ = HeldRowTerms(a_.p, a_.query_tiles, item, item.head, first + 16 * warp_);
        if constexpr (Tiling::kHoldsInRegisters) {
          sm90::load_rows(valued_rows_, shared_.held_valued, 16 * warp_);
          sm90::load_rows(scoring_rows_, shared_.held_scoring, 16 * warp_);
        }
        for (bool accumulate = false; !step(item, whole, accumulate);) accumulate = true;
        shared_.held_pipe.release(held_at);
        store(item);
      }
      sm90::bulk_wait_read();
    }

   private:
    // Returns whether this was the item's last tile.
    TWINATTN_DEVICE bool step(const Item& item, Range whole, bool accumulate) {
      const int stage = at_.stage;
      const StreamedScoring& scoring = shared_.streamed_scoring[stage];
      const StreamedValued& valued = shared_.streamed_valued[stage];
      float scores[kStreamedRows / 2], slopes[kStreamedRows / 2];
      shared_.pipe.wait(at_);
      turns_.take();
      if constexpr (Tiling::kHoldsInRegisters) {
        sm90::start_product<T>(scores, scoring_rows_, sm90::rows_of(scoring), false);
      } else {
        sm90::start_product<T>(scores, sm90::rows_of(shared_.held_scoring, 64 * warpgroup_),
                               sm90::rows_of(scoring), false);
      }
      shared_.valued_loaded[stage].wait(at_.parity);
      if constexpr (Tiling::kHoldsInRegisters) {
        sm90::start_product<T>(slopes, valued_rows_, sm90::rows_of(valued), false);
      } else if constexpr (kNeedsSlopes) {
        sm90::start_product<T>(slopes, sm90::rows_of(shared_.held_valued, 64 * warpgroup_),
                               sm90::rows_of(valued), false);
      }
      turns_.pass();
      const StepNote& note = shared_.notes[stage];
      const bool last = __any_sync(sm90::kAllLanes, note.step.last);
      differentiate(item, whole, note, scores, slopes);

      uint32_t weights[kStreamedRows / 4], gradients[kStreamedRows / 4];
      if constexpr (kNeedsDv) sm90::pack<T>(weights, scores);
      if constexpr (kNeedsSlopes) sm90::pack<T>(gradients, slopes);
      if constexpr (kNeedsDv) sm90::start_product<T>(dv_, weights, sm90::columns_of(valued), accumulate);
      if constexpr (kAddsDq) {
        sm90::store_as_columns(shared_.slopes[slopes_at_.stage], 16 * warp_, gradients);
        sm90::fence_async_proxy();
        shared_.slopes_stored[slopes_at_.stage].arrive_warp();
        float* const target = note.dq;
        float dq[kDqQueries / 2];
        if constexpr (Tiling::kDqFirst) {
          start_dq(dq);
          sm90::start_product<T>(scoring_gradient_, gradients, sm90::columns_of(scoring), accumulate);
          sm90::finish_products<1>(dq);
          add_dq_directly(dq, target);
          sm90::finish_products<0>(weights, gradients, dv_, scoring_gradient_);
          shared_.pipe.release(at_);
        } else {
          sm90::start_product<T>(scoring_gradient_, gradients, sm90::columns_of(scoring), accumulate);
          start_dq(dq);
          sm90::finish_products<1>();
          shared_.pipe.release(at_);
          sm90::finish_products<0>(weights, gradients, dv_, scoring_gradient_, dq);
          add_dq_staged(dq, target);
        }
      } else {
        if constexpr (kNeedsSlopes)
          sm90::start_product<T>(scoring_gradient_, gradients, sm90::columns_of(scoring), accumulate);
        sm90::finish_products<0>();
        if constexpr (kNeedsDv) sm90::pin(weights), sm90::pin(dv_);
        if constexpr (kNeedsSlopes) sm90::pin(gradients), sm90::pin(scoring_gradient_);
        shared_.pipe.release(at_);
      }
      at_.advance();
      return last;
    }

    // Finishes the two products, and leaves the weights in `scores` and the scores' gradient in `slopes`.
    TWINATTN_DEVICE void differentiate(const Item& item, Range whole, const StepNote& note,
                                       float (&scores)[kStreamedRows / 2],
                                       float (&slopes)[kStreamedRows / 2]) {
      const int first = note.step.first;
      const Scores view(a_.p, item, item.first + 16 * warp_, first);
      const auto terms = row_terms();
      const auto rule =
          score_gradient(a_.p, a_.scaling, view, terms,
                         __any_sync(sm90::kAllLanes, !whole.covers(first, first + kStreamedRows)));
      if constexpr (kGeneral) {
        if (!a_.bias) view.prefetch_next_bias(note.head.h);
        sm90::finish_products<0>(scores);
        if constexpr (kNeedsSlopes) sm90::pin(slopes);
        rule.general(scores, slopes, note.head, __any_sync(sm90::kAllLanes, note.step.partial), false,
                     shared_.bias.reader(a_.bias, at_.stage, warp_));
      } else {
        sm90::finish_products<kNeedsSlopes>(scores);
        rule.weigh(scores);
        if constexpr (kNeedsSlopes) {
          sm90::pin(scores);
          if (Tiling::kFences) shared_.fence();
          sm90::finish_products<0>(slopes);
          rule.differentiate(scores, slopes);
        }
      }
    }

    TWINATTN_DEVICE auto row_terms() const {
      if constexpr (kHoldsKeys) {
        return StreamedRowTerms<kStreamedRows>(shared_.terms[at_.stage]);
      } else {
        return held_terms_;
      }
    }

    TWINATTN_DEVICE int dq_first_feature() const { return warpgroup_ * (kHeadSize - 64); }
    TWINATTN_DEVICE int dq_first_query() const { return warpgroup_ * (kStreamedRows - kDqQueries); }

    // Two buffers are enough: a warpgroup that has stored one step's slopes is done with the step before's.
    TWINATTN_DEVICE void start_dq(float (&dq)[kDqQueries / 2]) {
      shared_.slopes_stored[slopes_at_.stage].wait(slopes_at_.parity);
      sm90::start_product<T>(dq, sm90::columns_of(shared_.held_scoring, dq_first_feature()),
                             sm90::rows_of(shared_.slopes[slopes_at_.stage], dq_first_query()), false);
      slopes_at_.advance();
    }

    TWINATTN_DEVICE void add_dq_directly(const float (&dq)[kDqQueries / 2], float* tile) const {
      static_assert(kHeadSize != 96, "its warpgroups overlap");
      const int feature = dq_first_feature() + warp_ % 4 * 16;
      if (!tile) return;
      float* const own = tile + feature * kStreamedRows + 16 * dq_first_query() + 4 * sm90::lane_index();
#pragma unroll
      for (int e = 0; e < kDqQueries / 2; e += 4) sm90::add_four(own + 32 * e, dq + e);
    }

    TWINATTN_DEVICE void add_dq_staged(const float (&dq)[kDqQueries / 2], float* tile) {
      const int feature = dq_first_feature() + warp_ % 4 * 16;
      // With 96 features the warpgroups overlap.
      if (kHeadSize == 96 && warpgroup_ == 1 && feature < 64) return;
      auto& staging = shared_.dq[warp_];
      sm90::bulk_wait_read();
      __syncwarp();
#pragma unroll
      for (int e = 0; e < kDqQueries / 2; e += 4)
        staging[e / 4][sm90::lane_index()] = {dq[e], dq[e + 1], dq[e + 2], dq[e + 3]};
      sm90::fence_async_proxy();
      __syncwarp();
      if (sm90::elect_one() && tile) {
        sm90::bulk_add(tile + feature * kStreamedRows + 16 * dq_first_query(), sm90::shared_address(staging),
                       sizeof(staging));
        sm90::bulk_commit();
      }
    }

    TWINATTN_DEVICE void store(const Item& item) {
      const Params& p = a_.p;
      const Span span = kHoldsKeys ? item.keys(item.head) : item.queries(item.head);
      const int first = item.first + 16 * warp_;
      const float keep = p.dropout.keep_scale.narrow, scale = p.scale.narrow;
      if constexpr (kNeedsDv) store_directly<T>(a_.g.dv, span, first, p.value_size, dv_, {keep, keep});
      if constexpr (kNeedsSlopes)
        store_directly<T>(kHoldsKeys ? a_.g.dk : a_.g.dq, span, first, p.head_size, scoring_gradient_,
                          {scale, scale});
    }

    const BackwardArguments& a_;
    Storage& shared_;
    const int warp_, warpgroup_;
    const sm90::Turns<2, Tiling::kTakesTurns> turns_;
    sm90::Cursor<kStages> at_;
    sm90::Cursor<2> slopes_at_;
    HeldRowTerms held_terms_;
    uint32_t scoring_rows_[kHeadSize / 4], valued_rows_[kValueSize / 4];
    float scoring_gradient_[kHeadSize / 2] = {}, dv_[kValueSize / 2] = {};
  };
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArguments a) {
  auto& shared = sm90::shared_storage<typename Kernel::Storage>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const TokenMap* map : {&a.held_scoring, &a.held_valued, &a.streamed_scoring, &a.streamed_valued})
      sm90::prefetch_tensor_map(map->map);
    shared.held_pipe.init(1, Kernel::kConsumerWarps);
    shared.pipe.init(1, Kernel::kConsumerWarps);
    for (sm90::Barrier& barrier : shared.valued_loaded) barrier.init(1);
    for (sm90::Barrier& barrier : shared.slopes_stored) barrier.init(Kernel::kConsumerWarps);
    shared.fence.init();
    sm90::fence_async_proxy();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();

  if (warp < 4) {
    sm90::shrink_registers<Kernel::kProducerRegisters>();
    if (warp == 0) typename Kernel::Producer(a, shared).run();
  } else {
    sm90::grow_registers<Kernel::kConsumerRegisters>();
    typename Kernel::Consumer(a, shared, warp - 4).run();
  }
}

// `a` comes with its Params, Gradients, QueryTiles and Scaling.
template <class T, class Tiling, Computes kComputes, bool kGeneral>
void launch_backward(BackwardArguments& a, int heads_per_item, Context& context) {
  using Kernel = Backward<T, Tiling, kComputes, kGeneral>;
  const Params& p = a.p;
  constexpr bool kHoldsKeys = Kernel::kHoldsKeys;
  constexpr Axis kHeld = Kernel::kHeld, kStreamed = kHoldsKeys ? Axis::queries : Axis::keys;
  const int row_bytes = 2 * (p.head_size + p.value_size) + (Kernel::kAddsDq ? 4 * p.head_size : 0);
  a.heads_per_item = heads_per_item;
  a.parts = ceil_div(p.group, heads_per_item);
  a.tile_map = kHoldsKeys ? build_tile_map(p, Kernel::kStreamedRows, Kernel::kHeldRows, context)
                          : build_tile_map(p, Kernel::kHeldRows, Kernel::kStreamedRows, context);
  a.schedule = make_schedule(p, kHeld, Kernel::kHeldRows, p.kv_heads * a.parts,
                             kHoldsKeys ? row_bytes : row_bytes / p.group, context);
  if (context.sizing || a.schedule.blocks == 0) return;

  a.bias = Kernel::Bias::map_of(p);
  a.held_scoring =
      make_token_map<typename Kernel::HeldScoring>(p, kHeld, kHoldsKeys ? p.k : p.q, p.head_size);
  a.held_valued =
      make_token_map<typename Kernel::HeldValued>(p, kHeld, kHoldsKeys ? p.v : a.g.dout, p.value_size);
  a.streamed_scoring =
      make_token_map<typename Kernel::StreamedScoring>(p, kStreamed, kHoldsKeys ? p.q : p.k, p.head_size);
  a.streamed_valued = make_token_map<typename Kernel::StreamedValued>(
      p, kStreamed, kHoldsKeys ? a.g.dout : p.v, p.value_size);
  sm90::launch<backward_kernel<Kernel>>(context, a.schedule.start(), a.schedule.blocks, Kernel::kThreads,
                                        sizeof(typename Kernel::Storage), a);
}

}  // namespace twinattn::attention::hopper
