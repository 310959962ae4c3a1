#pragma once

#include "kernels/attention/hopper/grouped_scores.h"
#include "kernels/attention/hopper/wide_block.h"

// What the scorers of both wide forward kernels do with a piece's rows. A warp has 16 of them.
namespace twinattn::attention::hopper {

TWINATTN_DEVICE Range within(const CachePiece& piece, Range keys) {
  return {greater(keys.begin, piece.keys.begin), lesser(keys.end, piece.keys.end)};
}

// The keys of a piece that all of its rows see.
TWINATTN_DEVICE Range seen_by_all(const Params& p, const CachePiece& piece) {
  return within(piece, keys_of_all(p, piece.sequence, piece.query(p, 0), piece.query(p, piece.rows - 1) + 1));
}

TWINATTN_DEVICE GroupedRows rows_of_warp(const Params& p, const CachePiece& piece, int warp) {
  return {p, piece.kv_head, piece.first_row + 16 * warp, piece.first_row + piece.rows - 1};
}

TWINATTN_DEVICE void hide_unseen(float (&scores)[kWideKeys / 2], const Params& p, const CachePiece& piece,
                                 int warp, int first_key) {
  const GroupedRows rows = rows_of_warp(p, piece, warp);
  auto visible = [&](int r) { return within(piece, keys_of_query(p, piece.sequence, rows.i[r])); };
  hide_outside(scores, {visible(0), visible(1)}, first_key);
}

// Writes what a row has once, and tells the summers where its output goes.
TWINATTN_DEVICE void finish_rows(const WideArguments& a, const CachePiece& piece, int warp,
                                 const RunningSoftmax& softmax, bool spoiled, RowEnds& ends) {
  const Params& p = a.p;
  const GroupedRows rows = rows_of_warp(p, piece, warp);
  // The lanes of a quad share its two rows, so the first finishes one and the second the other.
  const int lane = sm90::lane_index(), odd = lane % 2, row = 16 * warp + lane / 4 + 8 * odd;
  const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
  const float maximum = odd ? softmax.reference(1) : softmax.reference(0);
  const float sum = spoiled ? NAN : odd ? sums[1] : sums[0];
  const int token = piece.sequence.q_start + (odd ? rows.i[1] : rows.i[0]), h = odd ? rows.h[1] : rows.h[0];
  float scale = p.v_scale(piece.b, a.slabs_across.quotient(piece.kv_head));
  void* target = nullptr;
  if (lane % 4 < 2 && row < piece.rows) {
    if (piece.slot < 0) {
      const FinishedRow<float> finished = finish_row(p, piece.b, h, maximum, sum);
      store_stats(p, piece.b, token, h, finished.stats);
      scale *= finished.out_scale;
      target = p.out.row<uint16_t>(piece.b, token, h);
    } else {
      const int64_t slot = a.shares_keys ? int64_t(piece.slot) * kWideRows + row
                                         : a.split.slot(p, piece.b, token, h, piece.slot);
      a.split.store_state(slot, maximum, sum);
      target = a.split.out(slot);
    }
  }
  if (lane % 4 < 2) ends.scale[row] = scale, ends.target[row] = target;
}

}  // namespace twinattn::attention::hopper
