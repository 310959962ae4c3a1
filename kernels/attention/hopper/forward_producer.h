#pragma once

#include "kernels/attention/hopper/forward_block.h"

// The three producer warps of the forward main loop: the scheduler, and one each for the keys and the values.
namespace twinattn::attention::hopper {

// A block's first loads go out in the order of their use: the values wait here for the queries and the keys.
// The ping-pong has the barriers before it.
inline constexpr int kOpeningBarrier = 4, kOpeningThreads = 3 * 32;

template <class Block>
class ForwardScheduler {
  using RowItem = typename Block::RowItem;
  using QTile = typename Block::QTile;
  static constexpr int kKeys = Block::kKeys, kWarpgroups = Block::kWarpgroups;
  static constexpr bool kIsPlain = Block::kIsPlain;

 public:
  TWINATTN_DEVICE ForwardScheduler(const ForwardArguments& a, Block& shared) : a_(a), shared_(shared) {}

  TWINATTN_DEVICE void run() {
    if (sm90::elect_one()) shared_.scaling = Scaling(a_.p);
    const int splits = a_.schedule.parts_used ? *a_.schedule.parts_used : a_.schedule.parts;
    schedule_items(
        a_.schedule, shared_.items,
        [&](ItemQueue& queue, RowItem& item) { return take_item(queue, splits, item); },
        [&](const RowItem& item, uint32_t count, bool exists) {
          // Queries that stay in shared memory can only be loaded at the last moment.
          if (exists && count > 0 && !Block::Tiling::kQueriesInRegisters) prefetch_queries(item);
          for (int w = 0; w < kWarpgroups; ++w) {
            sm90::Barrier& loaded = shared_.q_pipe[w].acquire({0, count % 2});
            if (exists && gathers()) {
              gather_queries(item, w, loaded);
            } else if (sm90::elect_one()) {
              exists ? load_queries(item, w, loaded) : loaded.arrive();
            }
            __syncwarp();
          }
          if (kIsPlain && count == 0 && exists) sm90::named_barrier_arrive(kOpeningBarrier, kOpeningThreads);
        });
  }

 private:
  TWINATTN_DEVICE bool grouped() const { return !Block::kGeneral && a_.rows().slab_heads > 1; }

  TWINATTN_DEVICE bool gathers() const { return kIsPlain && a_.gathers_queries; }
  TWINATTN_DEVICE bool exact() const { return kIsPlain && a_.rows().is_exact(); }

  TWINATTN_DEVICE bool take_item(ItemQueue& queue, int splits, RowItem& item) const {
    const Params& p = a_.p;
    const int lane = sm90::lane_index();
    Item next;
    const int tile = sm90::uniform(queue.describe(p, a_.schedule, splits, next));
    if (tile < 0) {
      if (lane == 0) item.first = -1;
      return false;
    }
    // Under a causal mask the first tile sees the fewest keys, so it is the one that is left partly empty.
    const RowLayout& rows = a_.rows();
    const uint32_t slabs = rows.slabs<uint32_t>(next.sequence.q_length);
    const bool ends_full = kIsPlain && p.bounded_right();
    const int empty = ends_full ? (kWarpgroups - slabs % kWarpgroups) % kWarpgroups : 0;
    const int filled = kWarpgroups - (tile == 0 ? empty : 0);
    const uint32_t number = lane >= filled ? slabs : greater(tile * kWarpgroups - empty, 0) + lane;
    Slab slab = exact() ? rows.exact_slab(number) : rows.slab(number);
    next.head *= rows.heads();
    slab.head += next.head;
    next.first = slab.token;
    const int stop = __shfl_sync(sm90::kAllLanes, rows.token(slab, rows.slab_rows() - 1), filled - 1) + 1;
    if (lane < kWarpgroups) item.slabs[lane] = slab;
    if (lane == 0) {
      Range seen = rows_seen<Axis::queries>(p, next, stop - next.first);
      if constexpr (Block::Tiling::kIsIrregular) {
        // A key's place in its tile then follows from its position alone.
        item.first_seen = seen.begin;
        if (!seen.empty()) seen.begin -= (seen.begin - next.sequence.k_first) % kKeys;
      } else {
        // Tile maps and the bias's tiles lie on a grid.
        seen.begin = Block::kGeneral && (a_.tile_map || p.bias) ? seen.begin / kKeys * kKeys
                                                                : a_.keys.align(seen.begin);
      }
      item.seen = part_of_rows<kKeys>(seen, next.part, splits);
      if (splits == 1) next.part = -1;
      static_cast<Item&>(item) = next;
      item.is_long = item.seen.end - item.seen.begin > kFewSteps * kKeys;
      item.kv_head = a_.schedule.group.quotient(next.head);
      if constexpr (Block::kGeneral) item.terms = head_terms(p, next.b, next.head);
      if constexpr (Block::Tiling::kIsIrregular)
        item.k_scale = p.k_scale(next.b, item.kv_head), item.v_scale = p.v_scale(next.b, item.kv_head);
    }
    return true;
  }

  // Null for a row that is empty, or past the sequence's end.
  TWINATTN_DEVICE const uint16_t* query(const RowItem& item, int row) const {
    const Slab slab = item.slabs[row / 64];
    const int i = a_.rows().token(slab, row % 64), h = a_.rows().head(slab, row % 64);
    return row % 64 < a_.rows().slab_rows() && i < item.sequence.q_length
               ? a_.p.q.row<uint16_t>(item.b, item.sequence.q_start + i, h)
               : nullptr;
  }

  TWINATTN_DEVICE void gather_queries(const RowItem& item, int w, sm90::Barrier& loaded) const {
#pragma unroll 1
    for (int row = 0; row < 64; row += 32) {
      const uint16_t* own = query(item, 64 * w + row + sm90::lane_index());
      // What warps with no real row compute is never written.
      if (!__any_sync(sm90::kAllLanes, own != nullptr)) break;
      gather_rows<32>(shared_.q[w], row, own, 0, {a_.p.head_size, true, 1});
    }
    loaded.expect_copies();
    loaded.arrive_warp();
  }

  TWINATTN_DEVICE void prefetch_queries(const RowItem& item) const {
    if (gathers()) {
#pragma unroll 1
      for (int row = sm90::lane_index(); row < Block::kQueries; row += 32) {
        const uint16_t* own = query(item, row);
        for (int column = 0; own && column < a_.p.head_size; column += 64) sm90::prefetch_line(own + column);
      }
    } else if (sm90::elect_one()) {
      for (const Slab& slab : item.slabs) {
        grouped() ? a_.q.prefetch_slab<QTile>(item.queries(slab.head), slab.token)
                  : a_.q.prefetch<QTile>(item.queries(slab.head), slab.token);
      }
    }
    __syncwarp();
  }

  TWINATTN_DEVICE void load_queries(const RowItem& item, int w, sm90::Barrier& loaded) const {
    const Slab slab = item.slabs[w];
    loaded.arrive_expecting(QTile::kBytes / 64 * a_.rows().slab_rows());
    grouped() ? a_.q.load_slab(shared_.q[w], item.queries(slab.head), slab.token, loaded)
              : a_.q.load(shared_.q[w], item.queries(slab.head), slab.token, loaded);
  }

  const ForwardArguments& a_;
  Block& shared_;
};

// Streams the keys, with the description of each step and its bias, or else the values.
template <bool kIsKeys, class Block, class Tile>
TWINATTN_DEVICE void stream_tiles(const ForwardArguments& a, Block& shared, const TokenMap& map,
                                  Tile (&tiles)[Block::kStages], sm90::Pipe<Block::kStages>& pipe) {
  sm90::Cursor<Block::kStages> at;
  StageContents contents;
  bool opens = Block::kIsPlain;
  for (uint32_t count = 0; shared.items.wait(count); ++count) {
    typename Block::RowItem& item = shared.items[count];
    StepWalk<Axis::queries, Block::kQueries, Block::kKeys, Block::kGeneral || Block::kGathersKeys> walk(
        item.seen, a.tile_map, item, item.head);
    for (bool last = false, ends = false; !last; at.advance()) {
      // An item that sees nothing still has rows to write, so it gets one tile past the last key.
      const Step step = walk.done() ? Step{round_up(item.sequence.k_length, Block::kKeys), true, false}
                                    : walk.take(a.tile_map, item, item.head);
      last = step.last;
      if (kIsKeys && !ends) {
        // The next item's queries then have kFewSteps steps to arrive.
        ends = last || (!Block::kGeneral &&
                        step.first + (kFewSteps - Block::kStages + 1) * Block::kKeys >= item.seen.end);
        if (ends) shared.items.announce_end(item);
      }
      if constexpr (Block::kGathersKeys) {
        if (__any_sync(sm90::kAllLanes, a.gathered.always || step.first < item.first_seen)) {
          sm90::Barrier& loaded = pipe.acquire(at);
          const bool bad_page = __any_sync(
              sm90::kAllLanes, a.gathered.load<kIsKeys>(a.p, tiles[at.stage], item, item.kv_head, step.first,
                                                        {item.first_seen, item.sequence.k_length}));
          __syncwarp();
          if (sm90::elect_one()) {
            if (kIsKeys) shared.steps[at.stage] = step;
            if (kIsKeys && bad_page) item.sequence.valid = false;
            loaded.arrive();
          }
          __syncwarp();
          continue;
        }
      }
      const KeySource::Place place = a.keys.locate<Block::kKeys>(a.p, map, item, item.kv_head, step.first);
      const bool bad_page = kIsKeys && __any_sync(sm90::kAllLanes, place.bad_page);
      const bool loads =
          Block::Tiling::kIsIrregular || !contents.has(at.stage, item.b, item.kv_head, step.first);
      if (opens) gpu::wait_for_previous_kernel();
      if (!kIsKeys && opens) sm90::named_barrier_wait(kOpeningBarrier, kOpeningThreads);
      sm90::Barrier& loaded = pipe.acquire(at);
      if (sm90::elect_one()) {
        if (kIsKeys) shared.steps[at.stage] = step;
        if (bad_page) item.sequence.valid = false;
        loaded.arrive_expecting((loads ? Tile::kBytes : 0) + (kIsKeys ? Block::Bias::bytes(a.bias) : 0));
      }
      __syncwarp();
      // Even a hint that asks for the usual policy slows the loads.
      if (loads && !Block::kGeneral && a.read_once) {
        a.keys.load(map, tiles[at.stage], place, loaded, sm90::evict_first());
      } else if (loads) {
        a.keys.load(map, tiles[at.stage], place, loaded);
      }
      if (kIsKeys && opens) sm90::named_barrier_arrive(kOpeningBarrier, kOpeningThreads);
      opens = false;
      if (kIsKeys && Block::kGeneral && sm90::elect_one())
        shared.bias.load(a.bias, at.stage, item, item.head, step, loaded);
      __syncwarp();
    }
  }
}

}  // namespace twinattn::attention::hopper
