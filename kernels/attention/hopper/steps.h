#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/gpu/tile_map.h"
#include "kernels/attention/hopper/schedule.h"

namespace twinattn::attention::hopper {

// What the general kernels need to know of a query head.
struct HeadTerms {
  int h;
  float alibi_slope;
  DropoutPattern pattern;
};

TWINATTN_DEVICE HeadTerms head_terms(const Params& p, int b, int h) {
  return {h, p.alibi_slopes ? p.alibi_slopes.at<float>(b, h) : 0.f,
          p.dropout ? DropoutPattern(p.dropout, b, h) : DropoutPattern()};
}

// One streamed tile, as the producer describes it to the consumers.
struct Step {
  int first;     // its first row within the sequence
  bool last;     // of its item
  bool partial;  // `mask` or the segment ids may hide some of it
};

// The streamed tiles that an item can see, for one query head, in order. All lanes of a warp call it
// together.
template <Axis kHeld, int kHeldRows, int kStreamedRows, bool kGeneral>
class StepWalk {
 public:
  TWINATTN_DEVICE StepWalk(const Params& p, const TileMap& map, const Item& item, int h) {
    const Sequence& s = item.sequence;
    const Range seen = kHeld == Axis::queries
                           ? keys_of_any(p, s, item.first, lesser(item.first + kHeldRows, s.q_length))
                           : queries_of_any(p, s, item.first, lesser(item.first + kHeldRows, s.k_length));
    // Tile maps and the backward pass's query tiles lie on a grid. Plain key tiles can start anywhere.
    const bool on_grid = kGeneral || kHeld == Axis::keys;
    first_ = on_grid ? seen.begin / kStreamedRows * kStreamedRows : seen.begin;
    end_ = seen.empty() ? first_ : seen.end;
    if constexpr (kGeneral) skip_hidden(map, item, h);
  }

  TWINATTN_DEVICE bool done() const { return first_ >= end_; }

  TWINATTN_DEVICE Step take(const TileMap& map, const Item& item, int h) {
    Step step{first_, false, partial_};
    first_ += kStreamedRows;
    if constexpr (kGeneral) skip_hidden(map, item, h);
    step.last = done();
    return step;
  }

 private:
  TWINATTN_DEVICE void skip_hidden(const TileMap& map, const Item& item, int h) {
    if (!map) return;
    for (; !done(); first_ += 32 * kStreamedRows) {
      const int held = item.first / kHeldRows, streamed = first_ / kStreamedRows + sm90::lane_index();
      TileKind kind = TileKind::hidden;
      if (streamed * kStreamedRows < end_) {
        kind = kHeld == Axis::queries ? map(item.b, h, held, streamed) : map(item.b, h, streamed, held);
      }
      if (const uint32_t live = __ballot_sync(sm90::kAllLanes, kind != TileKind::hidden)) {
        const int nearest = __ffs(live) - 1;
        first_ += nearest * kStreamedRows;
        partial_ = __ballot_sync(sm90::kAllLanes, kind == TileKind::partial) >> nearest & 1;
        return;
      }
    }
  }

  int first_, end_;
  bool partial_ = false;
};

}  // namespace twinattn::attention::hopper
