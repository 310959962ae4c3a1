#pragma once

#include "kernels/attention/hopper/wide_latent_block.h"

// The producer of the latent kernel. Each part of a tile has a warp that waits for nothing else, and the last
// warp finds the KV splits.
namespace twinattn::attention::hopper {

template <class Block>
class LatentLoader {
  static constexpr int kThirdColumn = 2 * kSumColumns, kFourthColumn = 3 * kSumColumns;

 public:
  TWINATTN_DEVICE LatentLoader(const WideArguments& a, Block& shared) : a_(a), p_(a.p), shared_(shared) {}

  // The first KV split has been found.
  TWINATTN_DEVICE void run(int warp) {
    if (warp == 0) {
      const auto end = load_stages(&Block::Stage::half, 0, false, shared_.half_pipe);
      shared_.half_pipe.acquire(end).arrive_warp();
    }
    if (warp == 1) load_stages(&Block::Stage::third, kThirdColumn, has_tail(p_), shared_.third_pipe);
    if (warp == 2) load_fourths();
    if (warp == 3) find_kv_splits();
  }

 private:
  template <class Use>
  TWINATTN_DEVICE void for_kv_splits(Use use) {
    for (uint32_t count = 0; sm90::uniform(shared_.kv_splits[count % 4].rows) != 0; ++count) {
      use(shared_.kv_splits[count % 4], shared_.kv_splits[(count + 1) % 4]);
      sync_loader();
    }
  }

  // A KV split that sees nothing still has rows to write, so it gets one tile.
  template <class Use>
  TWINATTN_DEVICE void for_tiles(KvSplit& kv_split, Use use) {
    const int end = sm90::uniform(kv_split.keys.end);
    int key = sm90::uniform(kv_split.keys.begin) & -kWideKeys;
#pragma unroll 1
    do {
      use(box_of_keys(kv_split, key));
    } while ((key += kWideKeys) < end);
  }

  // A box that is out of bounds gives zeros. A bad page also spoils the KV split.
  TWINATTN_DEVICE sm90::Coordinates box_of_keys(KvSplit& kv_split, int key) const {
    Slot slot{kv_split.b, key, !kv_split.keys.empty()};
    if (slot.valid && p_.page_table) {
      const int index = a_.page_tiles.quotient(key / uint32_t(kWideKeys));
      const int64_t page = p_.page_table(kv_split.b, index);
      slot = {int(page), key - index * p_.page_size, is_page(p_, page)};
      if (!slot.valid) kv_split.sequence.valid = false;
    }
    return a_.sources[0].map.at(sm90::uniform(slot.valid ? slot.page : 0),
                                sm90::uniform(a_.slabs_across.quotient(kv_split.kv_head)),
                                sm90::uniform(slot.valid ? slot.token : -kWideKeys), 0);
  }

  TWINATTN_DEVICE sm90::Coordinates box_of_queries(const KvSplit& kv_split) const {
    return a_.queries.at(sm90::uniform(kv_split.b),
                         sm90::uniform(kv_split.sequence.q_start + kv_split.query(p_, 0)),
                         sm90::uniform(kv_split.kv_head * p_.group), 0);
  }

  // Fills `tile`, and the tail that follows it, with keys or queries.
  template <bool kKeys, class Tile, int kStages>
  TWINATTN_DEVICE void load(Tile& tile, bool with_tail, sm90::Coordinates from, sm90::Pipe<kStages>& pipe,
                            sm90::Cursor<kStages>& at) {
    const MatrixMap& map = kKeys ? a_.sources[0].map : a_.queries;
    sm90::Barrier& loaded = pipe.acquire(at);
    __syncwarp();
    if (sm90::elect_one()) {
      loaded.arrive_expecting((Tile::kPanels + with_tail) * (kKeys ? kWideKeys : a_.query_rows) *
                              Tile::kRowBytes);
      map.load(tile, 0, from, loaded, sm90::evict_first());
      from.x[0] = kWideValueSize;
      if (with_tail) sm90::tensor_load(tile.panel(Tile::kPanels), map.map, from, loaded, sm90::evict_first());
    }
    __syncwarp();
    at.advance();
  }

  template <class Part>
  TWINATTN_DEVICE auto load_stages(Part part, int column, bool with_tail, sm90::Pipe<Block::kStages>& pipe) {
    typename Block::Cursor at, previous;
    bool waits = false;
    for_kv_splits([&](KvSplit& kv_split, KvSplit&) {
      load<false>(shared_.stages[at.stage].*part, false, box_of_queries(kv_split).moved(column), pipe, at);
      for_tiles(kv_split, [&](sm90::Coordinates from) {
        // One tile in flight keeps memory busy. With more, some blocks get ahead and the others finish late.
        if (waits) pipe.wait(previous);
        previous = at, waits = true;
        load<true>(shared_.stages[at.stage].*part, with_tail, from.moved(column), pipe, at);
      });
    });
    return at;
  }

  TWINATTN_DEVICE void load_fourths() {
    sm90::Cursor<2> at;
    for_kv_splits([&](KvSplit& kv_split, KvSplit&) {
      for_tiles(kv_split, [&](sm90::Coordinates from) {
        load<true>(shared_.fourths[at.stage], false, from.moved(kFourthColumn), shared_.fourth_pipe, at);
      });
    });
  }

  // It also loads the part of q that stays in shared memory.
  TWINATTN_DEVICE void find_kv_splits() {
    sm90::Cursor<1> at;
    for_kv_splits([&](KvSplit& kv_split, KvSplit& next) {
      load<false>(shared_.q_fourth, has_tail(p_), box_of_queries(kv_split).moved(kFourthColumn),
                  shared_.q_pipe, at);
      if (sm90::lane_index() == 0) shared_.walk.next(p_, a_.shares, a_.aligned, next);
      __syncwarp();
    });
  }

  const WideArguments& a_;
  const Params& p_;
  Block& shared_;
};

}  // namespace twinattn::attention::hopper
