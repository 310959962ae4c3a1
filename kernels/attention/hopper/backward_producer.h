#pragma once

#include "kernels/attention/hopper/backward_block.h"
#include "kernels/attention/hopper/dq_keeper.h"

// The two warps that load for a backward pass: the scheduler, and one that streams.
namespace twinattn::attention::hopper {

template <class Block>
class BackwardScheduler {
  using PassItem = typename Block::PassItem;

 public:
  TWINATTN_DEVICE BackwardScheduler(const BackwardArguments& a, Block& shared) : a_(a), shared_(shared) {}

  TWINATTN_DEVICE void run() {
    if (sm90::elect_one()) shared_.scaling = Scaling(a_.p);
    schedule_items(
        a_.schedule, shared_.items, [&](ItemQueue& queue, PassItem& item) { return take_item(queue, item); },
        [&](const PassItem& item, uint32_t count, bool exists) {
          if (exists && count > 0 && sm90::elect_one()) prefetch_held(item);
          __syncwarp();
          if constexpr (Block::kAddsDq) {
            load_apart(item, count, exists);
          } else {
            sm90::Barrier& loaded = shared_.held_pipe.acquire({0, count % 2});
            if (sm90::elect_one()) exists ? load_held(item, loaded) : loaded.arrive();
            __syncwarp();
          }
        });
    shared_.ending = true;
  }

 private:
  TWINATTN_DEVICE bool take_item(ItemQueue& queue, PassItem& item) const {
    Item next;
    next.first = queue.describe(a_.p, a_.schedule, a_.schedule.parts, next) * Block::kHeldRows;
    const bool exists = sm90::uniform(next.first) >= 0;
    if (sm90::elect_one()) {
      static_cast<Item&>(item) = next;
      if constexpr (Block::kMayStoreDs) {
        if (exists && a_.stored_ds.data) place_in_slice(item);
      }
      if (exists) describe_stream(item);
    }
    return exists;
  }

  TWINATTN_DEVICE void describe_stream(PassItem& item) const {
    const Params& p = a_.p;
    const BackwardSplit& split = a_.split;
    const int head_part = split.row_parts == 1 ? item.part : item.part / split.row_parts;
    Range seen = rows_seen<Block::kHeld>(p, item, Block::kHeldRows);
    // Tile maps and the tiles of row terms lie on a grid.
    if (Block::kGeneral || Block::kHoldsKeys) seen.begin -= seen.begin % Block::kStreamedRows;
    item.seen =
        part_of_rows<Block::kStreamedRows>(seen, item.part - head_part * split.row_parts, split.row_parts);
    if constexpr (Block::kHoldsKeys) {
      const int first = item.head * p.group + head_part * split.heads_per_item;
      item.heads = {first, lesser(first + split.heads_per_item, (item.head + 1) * p.group)};
    } else {
      item.heads = {item.head, item.head + 1};
      item.kv_head = a_.schedule.group.quotient(item.head);
    }
    item.is_long = int64_t(item.heads.end - item.heads.begin) * (item.seen.end - item.seen.begin) >
                   kFewSteps * Block::kStreamedRows;
    item.first_tile = a_.query_tiles.first_tile(item.b);
  }

  TWINATTN_DEVICE void place_in_slice(PassItem& item) const {
    item.head = a_.stored_ds.locate(item.head, item.b);
    int index = item.first / StoredDs::kStripKeys;
    for (StoredDs::Strip& strip : item.strips) strip = a_.stored_ds.strip(a_.p, index++);
  }

  // Calls use(map, tile, span) for each held operand.
  template <class Use>
  TWINATTN_DEVICE void each_held(const Item& item, Use use) const {
    if constexpr (Block::kHoldsKeys) {
      use(a_.k, shared_.k[0], item.keys(item.head));
      use(a_.v, shared_.v[0], item.keys(item.head));
    } else {
      use(a_.q, shared_.q[0], item.queries(item.head));
      use(a_.dout, shared_.dout[0], item.queries(item.head));
    }
  }

  TWINATTN_DEVICE void prefetch_held(const Item& item) const {
    each_held(item, [&](const TokenMap& map, auto& tile, Span span) {
      map.prefetch<std::decay_t<decltype(tile)>>(span, item.first);
    });
  }

  TWINATTN_DEVICE void load_held(const Item& item, sm90::Barrier& loaded) const {
    int bytes = 0;
    each_held(item, [&](const TokenMap&, auto& tile, Span) { bytes += sizeof(tile.bytes); });
    loaded.arrive_expecting(bytes);
    each_held(item,
              [&](const TokenMap& map, auto& tile, Span span) { map.load(tile, span, item.first, loaded); });
  }

  // An item starts at once. Only its additions wait until its dq is clear. Its keys leave L2 to dq.
  TWINATTN_DEVICE void load_apart(const Item& item, uint32_t count, bool exists) const {
    const bool is_kept = DqKeeper<Block>::is_active(a_);
    auto load = [&](sm90::Pipe<1>& pipe, const TokenMap& map, auto& tile) {
      sm90::Barrier& loaded = pipe.acquire({0, count % 2});
      if (sm90::elect_one()) {
        loaded.arrive_expecting(exists ? sizeof(tile.bytes) : 0);
        if (exists) map.load(tile, map.at(item.keys(item.head), item.first), 0, loaded, sm90::evict_first());
      }
      __syncwarp();
    };
    if (is_kept && exists) DqKeeper<Block>(a_).request(a_.group_of(item), shared_);
    load(shared_.v_pipe, a_.v, shared_.v[0]);
    load(shared_.held_pipe, a_.k, shared_.k[0]);
    if (!is_kept) return;
    if (exists) DqKeeper<Block>(a_).await_cleared(a_.group_of(item));
    shared_.cleared_pipe.acquire({0, count % 2}).arrive_warp();
  }

  const BackwardArguments& a_;
  Block& shared_;
};

template <class Block>
class BackwardStreamer {
  using PassItem = typename Block::PassItem;
  static constexpr int kStreamedRows = Block::kStreamedRows;

 public:
  TWINATTN_DEVICE BackwardStreamer(const BackwardArguments& a, Block& shared) : a_(a), shared_(shared) {}

  TWINATTN_DEVICE void run() {
    for (uint32_t count = 0; shared_.items.wait(count); ++count) stream(shared_.items[count]);
  }

 private:
  // Each step is sent once the next is known, since the last must say so and any head may see nothing.
  TWINATTN_DEVICE void stream(const PassItem& item) {
    // An item that sees nothing still has zeros to write, so it gets one tile past the end.
    Step waiting{
        round_up(Block::kHoldsKeys ? item.sequence.q_length : item.sequence.k_length, kStreamedRows)};
    int waiting_head = item.heads.begin;
    bool taken = false;
    described_head_ = -1;
    for (int h = item.heads.begin; h < item.heads.end; ++h) {
      for (StepWalk<Block::kHeld, Block::kHeldRows, kStreamedRows,
                    Block::kGeneral || Block::Tiling::kIsIrregular>
               walk(item.seen, a_.tile_map, item, h);
           !walk.done(); taken = true) {
        if (taken) send(item, {waiting.first, false, waiting.partial}, waiting_head);
        waiting = walk.take(a_.tile_map, item, h);
        waiting_head = h;
      }
    }
    shared_.items.announce_end(item);
    send(item, {waiting.first, true, waiting.partial}, waiting_head);
  }

  TWINATTN_DEVICE void send(const PassItem& item, Step step, int h) {
    if (Block::kGeneral && h != described_head_) {
      if (sm90::elect_one()) shared_.streamed_head = head_terms(a_.p, item.b, h);
      described_head_ = h;
      __syncwarp();
    }
    const bool loads = Block::kBorrowsStage ||
                       !contents_.has(at_.stage, item.b, Block::kHoldsKeys ? h : item.kv_head, step.first);
    sm90::Barrier& loaded = shared_.pipe.acquire(at_);
    const bool has_terms = Block::kHoldsKeys && step.first < item.sequence.q_length;
    if constexpr (Block::kHoldsKeys) {
      if (!has_terms) clear_terms(shared_.terms[at_.stage]);
    }
    if (sm90::elect_one()) {
      auto& note = shared_.notes[at_.stage];
      note.step = step;
      if constexpr (Block::kGeneral) note.head = shared_.streamed_head;
      const int64_t tile = a_.query_tiles.index(h, item.first_tile + uint32_t(step.first) / kStreamedRows);
      if constexpr (Block::kAddsDq) note.dq = has_terms ? a_.query_tiles.dq_of(tile) : nullptr;
      if constexpr (Block::kMayStoreDs) note.ds = a_.stored_ds.head(a_.p, item.b, h);
      const int other_bytes = Block::Bias::bytes(a_.bias) + (has_terms ? sizeof(shared_.terms[0]) : 0);
      if constexpr (Block::kHoldsKeys) {
        load(a_.q, shared_.q, item.queries(h), step.first, loads, other_bytes, loaded);
        if (has_terms) {
          sm90::bulk_load(sm90::shared_address(&shared_.terms[at_.stage]), a_.query_tiles.terms_of(tile),
                          sizeof(shared_.terms[0]), loaded);
        }
      } else {
        load(a_.k, shared_.k, item.keys(item.kv_head), step.first, loads, other_bytes, loaded);
      }
      shared_.bias.load(a_.bias, at_.stage, item, h, step, loaded);
    }
    __syncwarp();
    if constexpr (Block::Tiling::kDelaysDq) shared_.dp_pipe.acquire(at_);
    if (sm90::elect_one()) {
      sm90::Barrier& dp_loaded = shared_.dp_pipe.full[at_.stage];
      if constexpr (Block::kHoldsKeys) {
        load(a_.dout, shared_.dout, item.queries(h), step.first, loads, 0, dp_loaded);
      } else {
        load(a_.v, shared_.v, item.keys(item.kv_head), step.first, loads, 0, dp_loaded);
      }
    }
    __syncwarp();
    at_.advance();
  }

  template <class Tile>
  TWINATTN_DEVICE void load(const TokenMap& map, Tile* tiles, Span span, int row, bool loads, int other_bytes,
                            sm90::Barrier& loaded) const {
    loaded.arrive_expecting((loads ? Tile::kBytes : 0) + other_bytes);
    if (loads) map.load(tiles[at_.stage], span, row, loaded);
  }

  static TWINATTN_DEVICE void clear_terms(RowTerms<kStreamedRows>& terms) {
    for (int i = sm90::lane_index(); i < kStreamedRows; i += 32)
      terms.offset[i] = -kInfinity, terms.delta[i] = 0;
    terms.any_maximum = 0;
    sm90::fence_async_proxy();
    __syncwarp();
  }

  const BackwardArguments& a_;
  Block& shared_;
  sm90::Cursor<Block::kStages> at_;
  StageContents contents_;
  int described_head_;
};

}  // namespace twinattn::attention::hopper
