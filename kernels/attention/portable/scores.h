#pragma once

#include "kernels/attention/dropout.h"
#include "kernels/attention/gpu/tile_map.h"
#include "kernels/attention/portable/tile.h"
#include "kernels/attention/score.h"

// The shared rules, applied to a warp's tile of scores. Each feature is one pass behind a uniform branch.
namespace twinattn::attention::portable {

struct Query {
  int i, h;
};

// The rows of a tile are consecutive queries of one head.
struct ConsecutiveQueries {
  int first, h;

  TWINATTN_DEVICE Query operator()(int row) const { return {first + row, h}; }
};

// Where a warp's tile of scores lies. `queries` maps its rows to a Query. It may reach past either length.
template <class Queries>
struct Place {
  const Params& p;
  const Sequence& s;
  int b;
  Queries queries;
  int first_key;

  // The nearest pair that exists, for reading.
  TWINATTN_DEVICE int readable_query(int row) const { return lesser(queries(row).i, s.q_length - 1); }
  TWINATTN_DEVICE int readable_key(int column) const { return lesser(first_key + column, s.k_length - 1); }
};

// One bit for each of a lane's values.
template <class Scores>
struct LaneBits {
  static_assert(Scores::kRows * Scores::kColumns <= 32);
  uint32_t bits = 0;

  TWINATTN_DEVICE void set(int y, int x, bool value) {
    bits |= uint32_t(value) << (y * Scores::kColumns + x);
  }
  TWINATTN_DEVICE bool operator()(int y, int x) const { return bits >> (y * Scores::kColumns + x) & 1; }
};

template <class Scores, class Queries>
TWINATTN_DEVICE void hide_out_of_range(Scores& scores, const Place<Queries>& at) {
  const int origin = at.first_key + Scores::column(0);
#pragma unroll
  for (int y = 0; y < Scores::kRows; ++y) {
    const int i = at.queries(Scores::row(y)).i;
    const Range keys = i < at.s.q_length ? keys_of_query(at.p, at.s, i) : Range{0, 0};
    // Counting from the lane's first column makes the other side of each comparison a constant.
    const Range own{keys.begin - origin, keys.end - origin};
#pragma unroll
    for (int x = 0; x < Scores::kColumns; ++x) {
      if (!own.contains(Scores::column(x) - Scores::column(0))) scores(y, x) = -kInfinity;
    }
  }
}

template <class Scores, class Queries>
TWINATTN_DEVICE void hide_pairs(Scores& scores, const Place<Queries>& at) {
  LaneBits<Scores> kept;
#pragma unroll 1
  for (int x = 0; x < Scores::kColumns; ++x) {
#pragma unroll
    for (int y = 0; y < Scores::kRows; ++y) {
      const int row = Scores::row(y), j = at.readable_key(Scores::column(x));
      kept.set(y, x, pair_is_kept(at.p, at.b, at.queries(row).h, at.readable_query(row), j));
    }
  }
  scores.for_each([&](float& score, int y, int x) { score = kept(y, x) ? score : -kInfinity; });
}

template <class Bias, class Scores, class Queries>
TWINATTN_DEVICE void add_biases(Scores& scores, const Place<Queries>& at) {
  scores.for_each([&](float& score, int y, int x) {
    const int row = Scores::row(y), j = at.readable_key(Scores::column(x));
    const int64_t offset = at.p.bias.offset(at.b, at.queries(row).h, at.readable_query(row), j);
    score = add_bias(score, gpu::to_float(static_cast<const Bias*>(at.p.bias.data)[offset]));
  });
}

// Every kernel rounds the product here, so the backward pass meets the forward pass's maximum exactly.
template <class Scores>
TWINATTN_DEVICE void apply_scale(Scores& scores, const Params& p) {
  scores.for_each([&](float& score, int, int) { score = gpu::rounded_product(score, p.scale.narrow); });
}

// Calls on_slope(slope, y, x) with the derivative.
template <class Scores, class OnSlope>
TWINATTN_DEVICE void apply_softcap(Scores& scores, const Params& p, OnSlope on_slope) {
  if (p.softcap.narrow == 0) return;
  const float inverse = 1 / p.softcap.narrow;
  scores.for_each([&](float& score, int y, int x) {
    const float squashed = tanhf(score * inverse);
    on_slope(softcap_slope(squashed), y, x);
    score = softcap_value(squashed, p.softcap.narrow);
  });
}

template <class Scores, class Queries>
TWINATTN_DEVICE void apply_alibi(Scores& scores, const Place<Queries>& at) {
  if (!at.p.alibi_slopes) return;
  scores.for_each([&](float& score, int y, int x) {
    const Query query = at.queries(Scores::row(y));
    const int distance = query.i + at.s.offset - at.first_key - Scores::column(x);
    score = add_alibi(score, at.p.alibi_slopes.template at<float>(at.b, query.h), float(distance));
  });
}

// All that follows the scale, but for range masks. T is the type of q.
template <class T, class Scores, class Queries, class OnSlope>
TWINATTN_DEVICE void apply_features(Scores& scores, const Place<Queries>& at, TileKind kind,
                                    OnSlope on_slope) {
  apply_softcap(scores, at.p, on_slope);
  if (at.p.bias && (sizeof(T) == 4 || at.p.bias.dtype == DType::float32)) {
    add_biases<float>(scores, at);
  } else if (at.p.bias) {
    add_biases<T>(scores, at);
  }
  apply_alibi(scores, at);
  if (kind != TileKind::visible) hide_pairs(scores, at);
}

template <class Scores>
TWINATTN_DEVICE LaneBits<Scores> kept_by_dropout(const Place<ConsecutiveQueries>& at) {
  const DropoutPattern pattern(at.p.dropout, at.b, at.queries.h);
  LaneBits<Scores> kept;
#pragma unroll 4
  for (int x = 0; x < Scores::kColumns; ++x) {
    const uint32_t key = pattern.key_factor(at.first_key + Scores::column(x));
#pragma unroll
    for (int y = 0; y < Scores::kRows; ++y) {
      kept.set(y, x, is_kept(at.p.dropout, pattern.query_factor(at.queries(Scores::row(y)).i), key));
    }
  }
  return kept;
}

TWINATTN_DEVICE TileKind kind_of(const TileMap& map, int b, int h, int query_tile, int key_tile) {
  return map ? map(b, h, query_tile, key_tile) : TileKind::visible;
}

// The tiles of `size` that hold some of a range.
TWINATTN_DEVICE Range tiles_of(Range range, int size) {
  return range.empty() ? Range{0, 0} : Range{range.begin / size, ceil_div(range.end, size)};
}

}  // namespace twinattn::attention::portable
