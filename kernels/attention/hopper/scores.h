#pragma once

#include "kernels/attention/hopper/scaling.h"
#include "kernels/attention/hopper/steps.h"

// The rules of masking, scoring and dropout, applied to a warp's accumulator of q.k products.
namespace twinattn::attention::hopper {

// Element e of an accumulator is in the thread's row e / 2 % 2, this far from its first column.
TWINATTN_DEVICE constexpr int row_of(int e) { return e / 2 % 2; }
TWINATTN_DEVICE constexpr int column_of(int e) { return e / 4 * 8 + e % 2; }

// The half of add_bias() that comes before the addition. In two halves, it needs no second set of registers.
TWINATTN_DEVICE float unless_hidden(float score, float bias) { return bias == -kInfinity ? 0 : score; }

// `distance` is from each row to the thread's first column.
template <int kCount>
TWINATTN_DEVICE void add_alibi_tile(float (&scores)[kCount], const float (&slope)[2],
                                    const float (&distance)[2]) {
#pragma unroll
  for (int e = 0; e < kCount; ++e)
    scores[e] = add_alibi(scores[e], slope[row_of(e)], distance[row_of(e)] - column_of(e));
}

// Hides the columns outside each row's range. `first` is the tile's first column.
template <int kCount>
TWINATTN_DEVICE void hide_outside(float (&scores)[kCount], const Range (&visible)[2], int first) {
  static_assert(kCount <= 64);
  const int own = first + sm90::lane_index() % 4 * 2;
  // A bit for each of the thread's columns: one instruction turns seven into predicates, where comparing
  // would take one each.
  auto before = [&](int column) -> uint32_t {
    const uint32_t columns = clamp(column - own, 0, 128);
    return (uint64_t{1} << (columns / 8 * 2 + lesser(columns % 8, 2u))) - 1;
  };
  uint32_t bits[2];
  for (int r = 0; r < 2; ++r) bits[r] = before(visible[r].end) & ~before(visible[r].begin);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) {
      float& score = scores[n / 2 * 4 + 2 * r + n % 2];
      score = bits[r] & 1u << n ? score : -kInfinity;
    }
  }
}

// Hides the columns whose flag is 0. Lane l has the flags of columns l, l + 32 and so on.
template <int kCount, int kWords>
TWINATTN_DEVICE void hide_columns(float (&scores)[kCount], const uint32_t (&flags)[kWords]) {
  uint32_t kept[kWords];
#pragma unroll
  for (int word = 0; word < kWords; ++word)
    kept[word] = __ballot_sync(sm90::kAllLanes, flags[word]) >> sm90::lane_index() % 4 * 2;
#pragma unroll
  for (int e = 0; e < kCount; ++e)
    scores[e] = kept[column_of(e) / 32] >> column_of(e) % 32 & 1 ? scores[e] : -kInfinity;
}

// One bit for each element of an accumulator.
template <int kCount>
struct Bits {
  uint32_t words[ceil_div(kCount, 32)] = {};

  TWINATTN_DEVICE void set(int e, bool value) { words[e / 32] |= value ? 1u << e % 32 : 0; }
  // One word's keeps(row, column) in a tile that starts at column `first`. Columns past `last` repeat it. The
  // loop stays rolled, which keeps this rare path small.
  template <class Keeps>
  static TWINATTN_DEVICE uint32_t gather(int word, int first, int last, Keeps keeps) {
    uint32_t found = 0;
#pragma unroll 1
    for (int group = 0; group < lesser(kCount - 32 * word, 32); group += 8) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int column = first + sm90::lane_index() % 4 * 2 + column_of(e) + 2 * (32 * word + group);
        found |= uint32_t(keeps(row_of(e), lesser(column, last))) << (group + e);
      }
    }
    return found;
  }
  TWINATTN_DEVICE void fill_where_clear(float (&values)[kCount], float filler) const {
#pragma unroll
    for (int e = 0; e < kCount; ++e) values[e] = words[e / 32] >> e % 32 & 1 ? values[e] : filler;
  }
};

// Applies the draft mask to a thread's rows, which are the sequence's queries `i` and rise through the warp.
// A group's heads share a row of the mask, so the whole warp reads each once, 64 columns at a time.
template <int kCount>
TWINATTN_DEVICE void hide_drafts(float (&scores)[kCount], const Params& p, const Sequence& s, int b,
                                 const int (&i)[2], int first_key) {
  constexpr int kAtOnce = 4, kWords = kCount > 16 ? 2 : 1;
  const Pairs& mask = p.draft_mask;
  const auto* const data = static_cast<const uint8_t*>(mask.data) + mask.offset(b, 0, 0, 0);
  const int lane = sm90::lane_index(), last = s.q_length - 1;
  const int top = sm90::uniform(i[0]), bottom = lesser(__shfl_sync(sm90::kAllLanes, i[1], 31), last);
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 32 * kWords) {
    const int first = sm90::uniform(first_key - s.offset + column);  // among the new tokens
    if (first + 32 * kWords <= 0) continue;
    uint32_t kept[2][kWords] = {};
#pragma unroll 1
    for (int query = top; __any_sync(sm90::kAllLanes, query <= bottom); query += kAtOnce) {
      uint8_t keeps[kAtOnce][kWords];
#pragma unroll
      for (int n = 0; n < kAtOnce * kWords; ++n) {
        keeps[n / kWords][n % kWords] =
            data[mask.offset(0, 0, uint32_t(lesser(query + n / kWords, last)),
                             uint32_t(clamp(first + n % kWords * 32 + lane, 0, last)))];
      }
#pragma unroll
      for (int n = 0; n < kAtOnce * kWords; ++n) {
        const int word = n % kWords;
        const uint32_t bits =
            __ballot_sync(sm90::kAllLanes, (first + 32 * word + lane < 0) | keeps[n / kWords][word]);
#pragma unroll
        for (int r = 0; r < 2; ++r) kept[r][word] = i[r] == query + n / kWords ? bits : kept[r][word];
      }
    }
#pragma unroll
    for (int e = column / 2; e < lesser(column / 2 + 16 * kWords, kCount); ++e) {
      const uint32_t own = kept[row_of(e)][column_of(e) / 32 % kWords] >> lane % 4 * 2;
      scores[e] = own >> column_of(e) % 32 & 1 ? scores[e] : -kInfinity;
    }
  }
}

// A warp's 16 rows of a score tile. Its rows lie along the held axis, so they are keys in a key-major pass.
template <class T, Axis kHeld, int kColumns>
class ScoreTile {
  static constexpr int kCount = kColumns / 2;
  static constexpr bool kQueryRows = kHeld == Axis::queries;
  using Values = float[kCount];

 public:
  // A 16-bit bias, in the order of the scores.
  using BiasPairs = uint32_t[kCount / 2];

  // The rows and columns count within the sequence. Only the general features read `head`.
  TWINATTN_DEVICE ScoreTile(const Params& p, const Item& item, int first_row, int first_column,
                            const HeadTerms* head)
      : p_(p), item_(item), head_(head), first_row_(first_row), first_column_(first_column) {}

  // The columns that all the warp's rows see. Padding queries may see anything, as nothing comes of them.
  static TWINATTN_DEVICE Range wholly_visible(const Params& p, const Sequence& s, int first_row) {
    if constexpr (kQueryRows) return keys_of_all(p, s, first_row, first_row + 16);
    return first_row + 16 <= s.k_length ? queries_of_all(p, s, first_row, first_row + 16) : Range{0, 0};
  }

  TWINATTN_DEVICE void hide_out_of_range(Values& scores) const {
    const Sequence& s = item_.sequence;
    Range visible[2];
    for (int r = 0; r < 2; ++r) {
      visible[r] = kQueryRows ? keys_of_query(p_, s, row(r)) : queries_of_key(p_, s, row(r));
      if (!kQueryRows && row(r) >= s.k_length) visible[r].end = 0;
    }
    hide_outside(scores, visible, first_column_);
  }

  // Everything between the softcap's tanh and the range masks. A bias and ALiBi imply `converts`.
  // `fetch(pairs)` gives the bias from somewhere nearer than global memory, or returns false.
  template <class Fetch>
  TWINATTN_DEVICE void add_terms(Values& scores, const Scaling& scaling, bool converts, bool partial,
                                 Fetch fetch) const {
    if (converts) {
      scaling.convert(scores);
      if (p_.bias) add_bias_tile(scores, head_->h, fetch);
      if (p_.alibi_slopes)
        add_alibi_tile(scores, {head_->alibi_slope, head_->alibi_slope}, {distance(0), distance(1)});
    }
    if (!partial) return;
    if (p_.block_mask) hide_blocks(scores, head_->h);
    if (p_.q_segments || p_.mask.query_stride != 0) {
      hide_pairs(scores, head_->h);
    } else if (p_.mask) {
      hide_keys(scores, head_->h);
    }
  }

  // Calls use(e, kept) for each element. The lanes share the work of hashing the columns.
  template <class Use>
  TWINATTN_DEVICE void draw_dropout(Use use) const {
    const DropoutPattern& pattern = head_->pattern;
    const int lane = sm90::lane_index();
    uint32_t row_factor[2], hashed;
    for (int r = 0; r < 2; ++r)
      row_factor[r] = kQueryRows ? pattern.query_factor(row(r)) : pattern.key_factor(row(r));
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (row_of(e) == 1) continue;
      if (column_of(e) % 32 == 0) {
        const int column = first_column_ + column_of(e) + lane;
        hashed = kQueryRows ? pattern.key_factor(column) : pattern.query_factor(column);
      }
      const uint32_t column_factor = __shfl_sync(sm90::kAllLanes, hashed, column_of(e) % 32 + lane % 4 * 2);
      use(e, is_kept(p_.dropout, row_factor[0], column_factor));
      use(e + 2, is_kept(p_.dropout, row_factor[1], column_factor));
    }
  }

  // Reads two keys at a time, or returns false if it cannot. With keys as rows, each 8 x 8 block is read
  // untransposed and then turned.
  TWINATTN_DEVICE bool read_bias_pairs(BiasPairs& pairs, int h) const {
    const Pairs& bias = p_.bias;
    const bool inside = first_row_ + 15 <= last_row() && first_column_ + kColumns - 1 <= last_column();
    const int64_t steps = bias.batch_stride | bias.head_stride | bias.query_stride;
    const bool even = (reinterpret_cast<uintptr_t>(bias.data) / 2 | steps) % 2 == 0;
    if (!__all_sync(sm90::kAllLanes, inside && even && bias.key_stride == 1 && bias.dtype != DType::float32))
      return false;
    const int lane = sm90::lane_index();
    const int i = (kQueryRows ? first_row_ : first_column_) + lane / 4;
    const int j = (kQueryRows ? first_column_ : first_row_) + lane % 4 * 2;
    const T* first = static_cast<const T*>(bias.data) + bias.offset(item_.b, h, i, j);
#pragma unroll
    for (int e = 0; e < kCount; e += 2) {
      const int down = kQueryRows ? 8 * row_of(e) : column_of(e),
                across = kQueryRows ? column_of(e) : 8 * row_of(e);
      pairs[e / 2] = __ldg(reinterpret_cast<const uint32_t*>(first + down * bias.query_stride + across));
    }
    if constexpr (!kQueryRows) {
#pragma unroll
      for (uint32_t& pair : pairs) pair = sm90::transpose_matrix(pair);
    }
    return true;
  }

  // Brings the bias of the tile after this one into L2.
  TWINATTN_DEVICE void prefetch_next_bias() const {
    if (!p_.bias || p_.bias.key_stride != 1 || p_.bias.query_stride == 0) return;
    const int lane = sm90::lane_index(), next = first_column_ + kColumns;
    auto fetch = [&](int i, int j) {
      if (i >= p_.q_tokens || j >= p_.kv_tokens) return;
      sm90::prefetch_line(static_cast<const char*>(p_.bias.data) +
                          p_.bias.offset(item_.b, head_->h, i, j) * size_of(p_.bias.dtype));
    };
    if constexpr (kQueryRows) {
      for (int j = lane / 16 * 32; j < kColumns; j += 64) fetch(first_row_ + lane % 16, next + j);
    } else {
      for (int i = lane; i < kColumns; i += 32) fetch(next + i, first_row_);
    }
  }

 private:
  TWINATTN_DEVICE int row(int r) const { return first_row_ + sm90::lane_index() / 4 + 8 * r; }
  TWINATTN_DEVICE int column(int e) const {
    return first_column_ + sm90::lane_index() % 4 * 2 + column_of(e);
  }
  // Reads past a tensor's edge are moved onto it. Range masks hide what they return.
  TWINATTN_DEVICE int last_row() const { return (kQueryRows ? p_.q_tokens : p_.kv_tokens) - 1; }
  TWINATTN_DEVICE int last_column() const { return (kQueryRows ? p_.kv_tokens : p_.q_tokens) - 1; }

  template <class Element>
  TWINATTN_DEVICE const Element* row_start(const Pairs& pairs, int h, int r) const {
    const int index = lesser(row(r), last_row());
    return static_cast<const Element*>(pairs.data) +
           pairs.offset(item_.b, h, kQueryRows ? index : 0, kQueryRows ? 0 : index);
  }

  template <class Element>
  TWINATTN_DEVICE void add_strided_bias(Values& scores, int h) const {
    const Element* rows[2] = {row_start<Element>(p_.bias, h, 0), row_start<Element>(p_.bias, h, 1)};
    const int64_t stride = kQueryRows ? p_.bias.key_stride : p_.bias.query_stride;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      const float bias = float(__ldg(rows[row_of(e)] + lesser(column(e), last_column()) * stride));
      scores[e] = unless_hidden(scores[e], bias) + bias;
    }
  }

  // Most tiles hold no -inf. As integers, it and the negative NaNs are the largest numbers.
  static TWINATTN_DEVICE void add_bias_pairs(Values& scores, BiasPairs& pairs) {
    constexpr uint32_t kMinusInfinity = std::is_same_v<T, gpu::Half> ? 0xfc00 : 0xff80;
    auto bias = [&](int e) {
      return e % 2 ? sm90::unpack<T>(pairs[e / 2]).y : sm90::unpack<T>(pairs[e / 2]).x;
    };
    uint32_t largest = 0;
#pragma unroll
    for (int n = 0; n < kCount / 2; n += 2) largest = __vimax3_u16x2(largest, pairs[n], pairs[n + 1]);
    if (__any_sync(sm90::kAllLanes, greater(largest >> 16, largest & 0xffff) >= kMinusInfinity)) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) scores[e] = unless_hidden(scores[e], bias(e));
    }
    sm90::pin(pairs);
#pragma unroll
    for (int e = 0; e < kCount; ++e) scores[e] += bias(e);
  }

  template <class Fetch>
  TWINATTN_DEVICE void add_bias_tile(Values& scores, int h, Fetch fetch) const {
    BiasPairs pairs;
    if (fetch(pairs) || read_bias_pairs(pairs, h)) {
      add_bias_pairs(scores, pairs);
    } else if (lesser(last_row(), last_column()) >= 0) {
      p_.bias.dtype == DType::float32 ? add_strided_bias<float>(scores, h) : add_strided_bias<T>(scores, h);
    }
  }

  TWINATTN_DEVICE float distance(int r) const {
    return row(r) + (kQueryRows ? item_.sequence.offset : -item_.sequence.offset) - column(0);
  }

  // For a mask that is the same for every query, such as one for padding.
  TWINATTN_DEVICE void hide_keys(Values& scores, int h) const {
    auto keeps = [&](int j) { return mask_keeps(p_, item_.b, h, 0, lesser(j, p_.kv_tokens - 1)); };
    if constexpr (kQueryRows) {
      uint32_t flags[ceil_div(kColumns, 32)];
#pragma unroll
      for (int word = 0; 32 * word < kColumns; ++word)
        flags[word] = keeps(first_column_ + 32 * word + sm90::lane_index());
      hide_columns(scores, flags);
    } else {
      const bool kept[2] = {keeps(row(0)), keeps(row(1))};
#pragma unroll
      for (int e = 0; e < kCount; ++e) scores[e] = kept[row_of(e)] ? scores[e] : -kInfinity;
    }
  }

  // The warp's rows lie in one block, and so does each run of 16 columns.
  TWINATTN_DEVICE void hide_blocks(Values& scores, int h) const {
    static_assert(kColumns % kBlockGrain == 0 && kBlockGrain == 16);
    const int row = lesser(first_row_, last_row());
    const int column =
        lesser(first_column_ + lesser(kBlockGrain * sm90::lane_index(), kColumns - 1), last_column());
    const uint32_t kept = __ballot_sync(
        sm90::kAllLanes, blocks_keep(p_, item_.b, h, kQueryRows ? row : column, kQueryRows ? column : row));
#pragma unroll
    for (int e = 0; e < kCount; ++e)
      scores[e] = kept >> column_of(e) / kBlockGrain & 1 ? scores[e] : -kInfinity;
  }

  TWINATTN_DEVICE void hide_pairs(Values& scores, int h) const {
    Bits<kCount> kept;
    const int rows[2] = {lesser(row(0), last_row()), lesser(row(1), last_row())};
#pragma unroll
    for (int word = 0; word < ceil_div(kCount, 32); ++word) {
      auto gather = [&](auto keeps) {
        return kept.gather(word, first_column_, last_column(), [&](int r, int column) {
          return kQueryRows ? keeps(rows[r], column) : keeps(column, rows[r]);
        });
      };
      kept.words[word] = ~0u;
      if (p_.mask) kept.words[word] = gather([&](int i, int j) { return mask_keeps(p_, item_.b, h, i, j); });
      if (p_.q_segments)
        kept.words[word] &= gather([&](int i, int j) { return segments_match(p_, item_.b, i, j); });
    }
    kept.fill_where_clear(scores, -kInfinity);
  }

  const Params& p_;
  const Item& item_;
  const HeadTerms* head_;
  int first_row_, first_column_;
};

}  // namespace twinattn::attention::hopper
