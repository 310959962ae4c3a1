#pragma once

#include "kernels/attention/hopper/wide_latent_block.h"

// The producer of the latent kernel. Each part of a tile has a warp that waits for nothing else, and the last
// warp finds the pieces.
namespace twinattn::attention::hopper {

template <class Block>
class LatentLoader {
  static constexpr int kThirdColumn = 2 * kSumColumns, kFourthColumn = 3 * kSumColumns;

 public:
  TWINATTN_DEVICE LatentLoader(const WideArguments& a, Block& shared) : a_(a), p_(a.p), shared_(shared) {}

  // The first piece has been found.
  TWINATTN_DEVICE void run(int warp) {
    if (warp == 0) {
      const auto end = load_stages(&Block::Stage::half, 0, false, shared_.half_pipe);
      shared_.half_pipe.acquire(end).arrive_warp();
    }
    if (warp == 1) load_stages(&Block::Stage::third, kThirdColumn, has_tail(p_), shared_.third_pipe);
    if (warp == 2) load_fourths();
    if (warp == 3) find_pieces();
  }

 private:
  template <class Use>
  TWINATTN_DEVICE void for_pieces(Use use) {
    for (uint32_t count = 0; sm90::uniform(shared_.pieces[count % 4].rows) != 0; ++count) {
      use(shared_.pieces[count % 4], shared_.pieces[(count + 1) % 4]);
      sync_loader();
    }
  }

  // A piece that sees nothing still has rows to write, so it gets one tile.
  template <class Use>
  TWINATTN_DEVICE void for_tiles(CachePiece& piece, Use use) {
    const int end = sm90::uniform(piece.keys.end);
    int key = sm90::uniform(piece.keys.begin) & -kWideKeys;
#pragma unroll 1
    do {
      use(box_of_keys(piece, key));
    } while ((key += kWideKeys) < end);
  }

  // A box that is out of bounds gives zeros. A bad page also spoils the piece.
  TWINATTN_DEVICE sm90::Coordinates box_of_keys(CachePiece& piece, int key) const {
    Slot slot{piece.b, key, !piece.keys.empty()};
    if (slot.valid && p_.page_table) {
      const int index = a_.page_tiles.quotient(key / uint32_t(kWideKeys));
      const int64_t page = p_.page_table(piece.b, index);
      slot = {int(page), key - index * p_.page_size, is_page(p_, page)};
      if (!slot.valid) piece.sequence.valid = false;
    }
    return a_.sources[0].map.at(sm90::uniform(slot.valid ? slot.page : 0),
                                sm90::uniform(a_.slabs_across.quotient(piece.kv_head)),
                                sm90::uniform(slot.valid ? slot.token : -kWideKeys), 0);
  }

  TWINATTN_DEVICE sm90::Coordinates box_of_queries(const CachePiece& piece) const {
    return a_.queries.at(sm90::uniform(piece.b), sm90::uniform(piece.sequence.q_start + piece.query(p_, 0)),
                         sm90::uniform(piece.kv_head * p_.group), 0);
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
    for_pieces([&](CachePiece& piece, CachePiece&) {
      load<false>(shared_.stages[at.stage].*part, false, box_of_queries(piece).moved(column), pipe, at);
      for_tiles(piece, [&](sm90::Coordinates from) {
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
    for_pieces([&](CachePiece& piece, CachePiece&) {
      for_tiles(piece, [&](sm90::Coordinates from) {
        load<true>(shared_.fourths[at.stage], false, from.moved(kFourthColumn), shared_.fourth_pipe, at);
      });
    });
  }

  // It also loads the part of q that stays in shared memory.
  TWINATTN_DEVICE void find_pieces() {
    sm90::Cursor<1> at;
    for_pieces([&](CachePiece& piece, CachePiece& next) {
      load<false>(shared_.q_fourth, has_tail(p_), box_of_queries(piece).moved(kFourthColumn), shared_.q_pipe,
                  at);
      if (sm90::lane_index() == 0) shared_.walk.next(p_, a_.shares, a_.aligned, next);
      __syncwarp();
    });
  }

  const WideArguments& a_;
  const Params& p_;
  Block& shared_;
};

}  // namespace twinattn::attention::hopper
