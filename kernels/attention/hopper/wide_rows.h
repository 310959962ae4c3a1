#pragma once

#include "kernels/attention/hopper/grouped_scores.h"
#include "kernels/attention/hopper/wide_block.h"

// What the scorers of both wide forward kernels do with a KV split's rows. A warp has 16 of them.
namespace twinattn::attention::hopper {

TWINATTN_DEVICE Range within(const KvSplit& kv_split, Range keys) {
  return {greater(keys.begin, kv_split.keys.begin), lesser(keys.end, kv_split.keys.end)};
}

// The keys of a KV split that all of its rows see.
TWINATTN_DEVICE Range seen_by_all(const Params& p, const KvSplit& kv_split) {
  return within(kv_split, keys_of_all(p, kv_split.sequence, kv_split.query(p, 0),
                                      kv_split.query(p, kv_split.rows - 1) + 1));
}

TWINATTN_DEVICE GroupedRows rows_of_warp(const Params& p, const KvSplit& kv_split, int warp) {
  return {p, kv_split.kv_head, kv_split.first_row + 16 * warp, kv_split.first_row + kv_split.rows - 1};
}

TWINATTN_DEVICE void hide_unseen(float (&scores)[kWideKeys / 2], const Params& p, const KvSplit& kv_split,
                                 int warp, int first_key) {
  const GroupedRows rows = rows_of_warp(p, kv_split, warp);
  auto visible = [&](int r) { return within(kv_split, keys_of_query(p, kv_split.sequence, rows.i[r])); };
  hide_outside(scores, {visible(0), visible(1)}, first_key);
}

// Writes what a row has once, and tells the summers where its output goes.
TWINATTN_DEVICE void finish_rows(const WideArguments& a, const KvSplit& kv_split, int warp,
                                 const RunningSoftmax& softmax, bool spoiled, RowEnds& ends) {
  const Params& p = a.p;
  const GroupedRows rows = rows_of_warp(p, kv_split, warp);
  // The lanes of a quad share its two rows, so the first finishes one and the second the other.
  const int lane = sm90::lane_index(), odd = lane % 2, row = 16 * warp + lane / 4 + 8 * odd;
  const float sums[2] = {softmax.row_sum(0), softmax.row_sum(1)};
  const float maximum = odd ? softmax.reference(1) : softmax.reference(0);
  const float sum = spoiled ? NAN : odd ? sums[1] : sums[0];
  const int token = kv_split.sequence.q_start + (odd ? rows.i[1] : rows.i[0]),
            h = odd ? rows.h[1] : rows.h[0];
  float scale = p.v_scale(kv_split.b, a.slabs_across.quotient(kv_split.kv_head));
  void* target = nullptr;
  if (lane % 4 < 2 && row < kv_split.rows) {
    if (kv_split.slot < 0) {
      const FinishedRow<float> finished = finish_row(p, kv_split.b, h, maximum, sum);
      store_stats(p, kv_split.b, token, h, finished.stats);
      scale *= finished.out_scale;
      target = p.out.row<uint16_t>(kv_split.b, token, h);
    } else {
      const int64_t slot = a.shares_keys ? int64_t(kv_split.slot) * kWideRows + row
                                         : a.split.slot(p, kv_split.b, token, h, kv_split.slot);
      a.split.store_state(slot, maximum, sum);
      target = a.split.out(slot);
    }
  }
  if (lane % 4 < 2) ends.scale[row] = scale, ends.target[row] = target;
}

}  // namespace twinattn::attention::hopper
