#pragma once

#include "kernels/attention/hopper/bias_ring.h"
#include "kernels/attention/hopper/softmax.h"
#include "kernels/attention/hopper/store.h"

// The forward pass. A block holds a tile of queries, 64 for each consumer warpgroup, while one producer warp
// streams keys and values past it.
//
// Each step starts the next tile's q.k and the previous tile's weights times values, then computes the
// softmax under them. The steps run on from one item into the next, so the tensor cores never drain.
namespace twinattn::attention::hopper {

struct ForwardArguments {
  TokenMap q, k, v, out;
  Params p;
  Schedule schedule;
  TileMap tile_map;
  Scaling scaling;
  MatrixMap bias;
};

template <class T, class Tiling, bool kGeneral>
struct Forward {
  static constexpr int kWarpgroups = Tiling::kWarpgroups, kStages = Tiling::kStages;
  static constexpr int kQueries = 64 * kWarpgroups, kKeys = Tiling::kKeys;
  static constexpr int kThreads = (kWarpgroups + 1) * sm90::kWarpgroupThreads;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32,
                       kConsumerRegisters = kWarpgroups == 2 ? 232 : 160;
  // The slowest consumer may be storing the item three behind the producer's.
  static constexpr int kItems = 4;

  using QTile = sm90::Tile<64, Tiling::kHeadSize>;
  using KTile = sm90::Tile<kKeys, Tiling::kHeadSize>;
  using VTile = sm90::Tile<kKeys, Tiling::kValueSize>;
  using OutTile = sm90::Tile<16, Tiling::kValueSize>;
  using Scores = ScoreTile<T, Axis::queries, kKeys>;
  using Bias = BiasRing<Axis::queries, kQueries, kKeys, kGeneral ? kStages : 0>;

  static constexpr int kInputBytes = kWarpgroups * QTile::kBytes + kStages * (KTile::kBytes + VTile::kBytes);
  static constexpr bool kStagesOutput =
      kInputBytes + 4 * kWarpgroups * OutTile::kBytes + 1024 <= sm90::kSharedBytes;

  struct Storage {
    QTile q[kWarpgroups];
    KTile k[kStages];
    VTile v[kStages];
    std::conditional_t<kStagesOutput, OutTile, char> out[4 * kWarpgroups];
    Bias bias;
    sm90::Pipe<1> q_pipe[kWarpgroups];
    sm90::Pipe<kStages> k_pipe, v_pipe;
    Step steps[kStages];
    Item items[kItems];
    HeadTerms heads[kItems];
  };

  class Producer {
   public:
    TWINATTN_DEVICE Producer(const ForwardArguments& a, Storage& shared) : a_(a), shared_(shared) {}

    TWINATTN_DEVICE void run() {
      const Params& p = a_.p;
      ItemQueue queue;
      for (int count = 0;; ++count) {
        Item& item = shared_.items[count % kItems];
        item = queue.next(p, a_.schedule);
        __syncwarp();
        if (sm90::uniform(item.first) < 0) break;
        if constexpr (kGeneral) shared_.heads[count % kItems] = head_terms(p, item.b, item.head);
        if (sm90::elect_one()) {
          for (int w = 0; w < kWarpgroups; ++w)
            a_.q.prefetch<QTile>(item.queries(item.head), item.first + 64 * w);
        }
        stream(item, count);
      }
      load_owed_values();
      for (int w = 0; w < kWarpgroups; ++w) shared_.q_pipe[w].acquire(q_at_).arrive_warp();
    }

   private:
    TWINATTN_DEVICE void stream(const Item& item, int count) {
      const int kv_head = item.head / a_.p.group;
      StepWalk<Axis::queries, kQueries, kKeys, kGeneral> walk(a_.p, a_.tile_map, item, item.head);
      // An item that sees nothing still has rows to write, so it gets one tile past the last key.
      const Step nothing{round_up(item.sequence.k_length, kKeys), true, false};
      for (bool first = true, last = false; !last; first = false) {
        const Step step = walk.done() ? nothing : walk.take(a_.tile_map, item, item.head);
        sm90::Barrier& loaded = shared_.k_pipe.acquire(k_at_);
        if (sm90::elect_one()) {
          shared_.steps[k_at_.stage] = step;
          loaded.arrive_expecting(KTile::kBytes + Bias::bytes(a_.bias));
          a_.k.load(shared_.k[k_at_.stage], item.keys(kv_head), step.first, loaded);
          shared_.bias.load(a_.bias, k_at_.stage, item, item.head, step, loaded);
        }
        k_at_.advance();
        // Values are wanted one step after their keys.
        load_owed_values();
        owed_ = {count % kItems, kv_head, step.first};
        if (first) load_queries(item);
        last = step.last;
      }
    }

    TWINATTN_DEVICE void load_queries(const Item& item) {
      __syncwarp();
      for (int w = 0; w < kWarpgroups; ++w) {
        sm90::Barrier& loaded = shared_.q_pipe[w].acquire(q_at_);
        if (sm90::elect_one()) {
          loaded.arrive_expecting(QTile::kBytes);
          a_.q.load(shared_.q[w], item.queries(item.head), item.first + 64 * w, loaded);
        }
      }
      q_at_.advance();
    }

    TWINATTN_DEVICE void load_owed_values() {
      if (owed_.item < 0) return;
      sm90::Barrier& loaded = shared_.v_pipe.acquire(v_at_);
      if (sm90::elect_one()) {
        loaded.arrive_expecting(VTile::kBytes);
        a_.v.load(shared_.v[v_at_.stage], shared_.items[owed_.item].keys(owed_.kv_head), owed_.first, loaded);
      }
      v_at_.advance();
    }

    const ForwardArguments& a_;
    Storage& shared_;
    sm90::Cursor<1> q_at_;
    sm90::Cursor<kStages> k_at_, v_at_;
    struct {
      int item, kv_head, first;
    } owed_{-1, 0, 0};
  };

  class Consumer {
   public:
    TWINATTN_DEVICE Consumer(const ForwardArguments& a, Storage& shared, int warp)
        : a_(a), shared_(shared), warp_(warp), warpgroup_(warp / 4), turns_(warp / 4) {}

    TWINATTN_DEVICE void run() {
      for (;; ++count_) {
        shared_.q_pipe[warpgroup_].wait(q_at());
        const int first = sm90::uniform(item().first);
        if (first < 0) break;
        whole_ = Scores::wholly_visible(a_.p, item().sequence, first + 16 * warp_);
        if constexpr (Tiling::kQueriesInRegisters) {
          sm90::load_rows(queries_, shared_.q[warpgroup_], warp_ % 4 * 16);
          sm90::pin(queries_);
          shared_.q_pipe[warpgroup_].release(q_at());
        }
        for (bool last = step<true>(); !last;) last = step<false>();
      }
      if (count_ == 0) return;
      start_values(true);
      sm90::finish_products<0>(out_, weights_);
      store(softmax_);
      sm90::bulk_wait_read();
    }

   private:
    TWINATTN_DEVICE sm90::Cursor<1> q_at() const { return {0, count_ % 2}; }
    TWINATTN_DEVICE const Item& item() const { return shared_.items[count_ % kItems]; }

    // A block's very first step has no weights yet. Its product runs on stale data and is overwritten.
    TWINATTN_DEVICE void start_values(bool real) {
      if (real) shared_.v_pipe.wait(v_at_);
      sm90::start_product<T>(out_, weights_, sm90::columns_of(shared_.v[v_at_.stage]), accumulating_);
    }

    TWINATTN_DEVICE void release_keys() {
      shared_.k_pipe.release(k_at_);
      k_at_.advance();
    }

    // Returns whether this was the item's last tile.
    template <bool kOpensItem>
    TWINATTN_DEVICE bool step() {
      const bool has_weights = !kOpensItem || count_ > 0;
      float scores[kKeys / 2];
      shared_.k_pipe.wait(k_at_);
      turns_.take();
      if constexpr (Tiling::kQueriesInRegisters) {
        sm90::start_product<T>(scores, queries_, sm90::rows_of(shared_.k[k_at_.stage]), false);
      } else {
        sm90::start_product<T>(scores, sm90::rows_of(shared_.q[warpgroup_]),
                               sm90::rows_of(shared_.k[k_at_.stage]), false);
      }
      start_values(has_weights);
      turns_.pass();
      const Step tile = shared_.steps[k_at_.stage];
      const bool last = __any_sync(sm90::kAllLanes, tile.last);
      const bool clipped = __any_sync(sm90::kAllLanes, !whole_.covers(tile.first, tile.first + kKeys));

      sm90::finish_products<1>(scores);
      if constexpr (!kGeneral) release_keys();
      if (!Tiling::kQueriesInRegisters && last) shared_.q_pipe[warpgroup_].release(q_at());
      const RunningSoftmax previous = softmax_;
      if constexpr (kOpensItem) softmax_ = RunningSoftmax();
      const bool moved = weigh<kOpensItem>(scores, tile, clipped);

      sm90::pin(scores);
      sm90::finish_products<0>(out_, weights_);
      if (has_weights) {
        shared_.v_pipe.release(v_at_);
        v_at_.advance();
      }
      sm90::pack<T>(weights_, scores);
      if constexpr (kOpensItem) {
        if (has_weights) store(previous);
      } else if (moved) {
        softmax_.rescale(out_);
      }
      accumulating_ = !kOpensItem;
      return last;
    }

    template <bool kOpensItem>
    TWINATTN_DEVICE bool weigh(float (&scores)[kKeys / 2], Step tile, bool clipped) {
      const Params& p = a_.p;
      const Scores view(p, item(), item().first + 16 * warp_, tile.first);
      const HeadTerms& head = shared_.heads[count_ % kItems];
      if (p.softcap.narrow != 0) squash(scores, a_.scaling);
      if constexpr (kGeneral) {
        if (!a_.bias) view.prefetch_next_bias(head.h);
        view.add_terms(scores, a_.scaling, head, __any_sync(sm90::kAllLanes, tile.partial),
                       shared_.bias.reader(a_.bias, k_at_.stage, warp_));
        // The bias shares their stage.
        release_keys();
      }
      if (clipped) view.hide_out_of_range(scores);
      const bool moved = softmax_.template absorb<!kOpensItem>(scores, a_.scaling);
      if (kGeneral && p.dropout) {
        view.draw_dropout(head.pattern, [&](int e, bool kept) { scores[e] = kept ? scores[e] : 0; });
      }
      return moved;
    }

    // Writes the item before the current one.
    TWINATTN_DEVICE void store(const RunningSoftmax& softmax) {
      const Params& p = a_.p;
      const Item& done = shared_.items[(count_ - 1) % kItems];
      const int first = done.first + 16 * warp_, lane = sm90::lane_index();
      // The lanes of a quad share its two rows, so the even ones finish the first and the odd ones the
      // second.
      const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
      const bool odd = lane % 2;
      const FinishedRow<float> row = finish_row(
          p, done.b, done.head, odd ? softmax.reference(1) : softmax.reference(0), odd ? sums[1] : sums[0]);
      const float scale[2] = {__shfl_sync(sm90::kAllLanes, row.out_scale, 0, 4),
                              __shfl_sync(sm90::kAllLanes, row.out_scale, 1, 4)};
      if constexpr (kStagesOutput) {
        store_staged<T>(a_.out, done.queries(done.head), first, shared_.out[warp_], out_, scale);
      } else {
        store_directly<T>(p.out, done.queries(done.head), first, p.value_size, out_, scale);
      }
      const int i = first + lane / 4 + 8 * odd;
      if (lane % 4 < 2 && i < done.sequence.q_length)
        store_stats(p, done.b, done.sequence.q_start + i, done.head, row.stats);
    }

    const ForwardArguments& a_;
    Storage& shared_;
    const int warp_, warpgroup_;
    const sm90::Turns<kWarpgroups> turns_;
    sm90::Cursor<kStages> k_at_, v_at_;
    uint32_t count_ = 0;
    Range whole_;
    RunningSoftmax softmax_;
    bool accumulating_ = false;
    uint32_t queries_[Tiling::kHeadSize / 4];
    uint32_t weights_[kKeys / 4] = {};
    float out_[Tiling::kValueSize / 2] = {};
  };
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments a) {
  auto& shared = sm90::shared_storage<typename Kernel::Storage>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    for (const TokenMap* map : {&a.q, &a.k, &a.v}) sm90::prefetch_tensor_map(map->map);
    for (auto& pipe : shared.q_pipe) pipe.init(1, 4);
    shared.k_pipe.init(1, 4 * Kernel::kWarpgroups);
    shared.v_pipe.init(1, 4 * Kernel::kWarpgroups);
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

template <class T, class Tiling, bool kGeneral>
void launch_forward(const Params& p, Context& context) {
  using Kernel = Forward<T, Tiling, kGeneral>;
  ForwardArguments a;
  a.tile_map = build_tile_map(p, Kernel::kQueries, Kernel::kKeys, context);
  a.schedule = make_schedule(p, Axis::queries, Kernel::kQueries, p.heads,
                             2 * (p.head_size + p.value_size) / p.group, context);
  if (context.sizing || a.schedule.blocks == 0) return;

  a.p = p;
  a.scaling = Scaling(p);
  a.bias = Kernel::Bias::map_of(p);
  a.q = make_token_map<typename Kernel::QTile>(p, Axis::queries, p.q, p.head_size);
  a.k = make_token_map<typename Kernel::KTile>(p, Axis::keys, p.k, p.head_size);
  a.v = make_token_map<typename Kernel::VTile>(p, Axis::keys, p.v, p.value_size);
  if (Kernel::kStagesOutput)
    a.out = make_token_map<typename Kernel::OutTile>(p, Axis::queries, p.out, p.value_size);
  sm90::launch<forward_kernel<Kernel>>(context, a.schedule.start(), a.schedule.blocks, Kernel::kThreads,
                                       sizeof(typename Kernel::Storage), a);
}

}  // namespace twinattn::attention::hopper
