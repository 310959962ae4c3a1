#pragma once

#include "kernels/attention/hopper/fp8_block.h"

// The three producer warps of the E4M3 main loop: the scheduler, and one each for the keys and the values.
namespace twinattn::attention::hopper {

template <class Block>
class Fp8Producer {
  using RowItem = typename Block::RowItem;
  using QTile = typename Block::QTile;
  static constexpr int kKeys = Block::kKeys, kWarpgroups = Block::kWarpgroups;

 public:
  TWINATTN_DEVICE Fp8Producer(const Fp8Arguments& a, Block& shared) : a_(a), shared_(shared) {}

  TWINATTN_DEVICE void schedule() {
    schedule_items(
        a_.schedule, shared_.items, [&](ItemQueue& queue, RowItem& item) { return take_item(queue, item); },
        [&](const RowItem& item, uint32_t count, bool exists) {
          if (exists && count > 0) prefetch_queries(item);
          for (int w = 0; w < kWarpgroups; ++w) {
            sm90::Barrier& loaded = shared_.q_pipe[w].acquire({0, count % 2});
            if (sm90::elect_one()) exists ? load_queries(item, w, loaded) : loaded.arrive();
            __syncwarp();
          }
        });
  }

  // With each tile goes the description of its step.
  TWINATTN_DEVICE void stream_keys() {
    const Fp8Operands& operands = a_.operands;
    float run_scale = 0, largest_scale = 0;
    for_each_tile([&](const RowItem& item, Step tile, sm90::Cursor<Block::kStages> at) {
      if (tile.last) shared_.items.announce_end(item);
      Fp8Step step{tile.first, tile.last ? Fp8Step::kLast : 0, 1, item.v_scale};
      if (operands.k_scales && !item.seen.empty()) {
        step.k_scale = operands.k_scales[block_of(item, tile.first)];
        step.v_scale = operands.v_scales[block_of(item, tile.first)];
      }
      if (tile.first % kMostRunKeys == 0 || step.v_scale != run_scale) step.flags |= Fp8Step::kStartsRun;
      run_scale = step.v_scale;
      // In the units of a far smaller scale, what RoundedTotals leaves could overflow.
      largest_scale = fmaxf(tile.first == item.seen.begin ? 0x1p-49f : largest_scale, fabsf(run_scale));
      if (step.flags & Fp8Step::kStartsRun && !(fabsf(run_scale) > largest_scale * 0x1p-64f))
        step.flags |= Fp8Step::kDropsRest;
      sm90::Barrier& loaded = shared_.k_pipe.acquire(at);
      if (!sm90::elect_one()) return;
      shared_.steps[at.stage] = step;
      loaded.arrive_expecting(Block::KTile::kBytes);
      a_.k.load(in_pairs(shared_.k[at.stage]), item.keys(item.kv_head), tile.first, loaded);
    });
  }

  TWINATTN_DEVICE void stream_values() {
    constexpr int kBytes = Block::VTile::kBytes;
    const Fp8Operands& operands = a_.operands;
    for_each_tile([&](const RowItem& item, Step tile, sm90::Cursor<Block::kStages> at) {
      const int64_t block =
          item.seen.empty() ? operands.blocks.slots * a_.p.kv_heads : block_of(item, tile.first);
      sm90::Barrier& loaded = shared_.v_pipe.acquire(at);
      if (!sm90::elect_one()) return;
      loaded.arrive_expecting(kBytes);
      sm90::bulk_load(shared_.v[at.stage].panel(0), operands.values(block), kBytes, loaded);
    });
  }

 private:
  TWINATTN_DEVICE int64_t block_of(const RowItem& item, uint32_t key) const {
    return item.first_block + int64_t(key / fp8::kBlockTokens) * a_.p.kv_heads;
  }

  // An item that sees nothing still has rows to write, so it gets one tile, all of which is hidden.
  template <class Load>
  TWINATTN_DEVICE void for_each_tile(Load load) {
    sm90::Cursor<Block::kStages> at;
    for (uint32_t count = 0; shared_.items.wait(count); ++count) {
      const RowItem& item = shared_.items[count];
      const int end = sm90::uniform(item.seen.end);
      for (Step tile{sm90::uniform(item.seen.begin), false, false}; !tile.last; tile.first += kKeys) {
        tile.last = tile.first + kKeys >= end;
        load(item, tile, at);
        __syncwarp();
        at.advance();
      }
    }
  }

  TWINATTN_DEVICE bool take_item(ItemQueue& queue, RowItem& item) const {
    const Params& p = a_.p;
    const int lane = sm90::lane_index();
    Item next;
    const int tile = sm90::uniform(queue.describe(p, a_.schedule, 1, next));
    if (tile < 0) {
      if (lane == 0) item.first = -1;
      return false;
    }
    next.first = tile * Block::kQueries;
    next.part = -1;
    if (lane < kWarpgroups) item.slabs[lane] = {next.first + 64 * lane, next.head};
    if (lane == 0) {
      static_cast<Item&>(item) = next;
      describe_keys(item);
    }
    return true;
  }

  TWINATTN_DEVICE void describe_keys(RowItem& item) const {
    const Params& p = a_.p;
    const Fp8Operands& operands = a_.operands;
    const int b = item.b, kv_head = item.kv_head = a_.schedule.group.quotient(item.head);
    const Range seen = rows_seen<Axis::queries>(p, item, Block::kQueries);
    item.seen = {seen.begin / kKeys * kKeys, seen.end};
    item.is_long = seen.end - seen.begin > kFewSteps * kKeys;
    item.first_block = operands.blocks.first_slot(item.sequence, b) * p.kv_heads + kv_head;
    item.q_scales =
        operands.q_scales ? operands.q_scales.row<float>(b, item.sequence.q_start, item.head) : nullptr;
    item.score_scale = p.score_scale<float>() * p.q_scale(b, kv_head) * p.k_scale(b, kv_head);
    item.v_scale = p.v_scale(b, kv_head);
  }

  TWINATTN_DEVICE void prefetch_queries(const RowItem& item) const {
    if (sm90::elect_one()) {
      for (const Slab& slab : item.slabs) a_.q.prefetch<PairTile<QTile>>(item.queries(item.head), slab.token);
    }
    __syncwarp();
  }

  TWINATTN_DEVICE void load_queries(const RowItem& item, int w, sm90::Barrier& loaded) const {
    loaded.arrive_expecting(QTile::kBytes);
    a_.q.load(in_pairs(shared_.q[w]), item.queries(item.head), item.slabs[w].token, loaded);
  }

  const Fp8Arguments& a_;
  Block& shared_;
};

}  // namespace twinattn::attention::hopper
