#pragma once

#include "kernels/attention/cpu/schedule.h"

// Up to kTile queries, and which keys of a tile they see.
namespace twinattn::attention::cpu {
inline namespace TWINATTN_ISA {

struct QueryTile {
  Sequence sequence;
  int b, count;
  int queries[kTile], heads[kTile];
  Range keys_of_some, keys_of_every;

  void locate(const Params& p, const Sequence& s, const QuerySpan& span) {
    sequence = s;
    b = span.b;
    count = int(lesser<int64_t>(int64_t{s.q_length} * span.heads - span.first_row, kTile));
    int query = int(span.first_row / span.heads), head = int(span.first_row % span.heads);
    for (int lane = 0; lane < count; ++lane) {
      queries[lane] = query;
      heads[lane] = span.first_head + head;
      if (++head == span.heads) head = 0, ++query;
    }
    keys_of_some = keys_of_any(p, s, queries[0], queries[count - 1] + 1);
    keys_of_every = keys_of_all(p, s, queries[0], queries[count - 1] + 1);
  }

  int token(int lane) const { return sequence.q_start + queries[lane]; }

  RowList rows(const Rows& tensor, DType dtype, int size) const {
    RowList list(dtype, size, tensor.feature_stride, count);
    for (int lane = 0; lane < count; ++lane) {
      list.rows[lane] = element_at(tensor.data, dtype, tensor.offset(b, token(lane), heads[lane]));
    }
    return list;
  }

  // Each query's entries for the key tile that starts at `first_key`.
  RowList rows(const Pairs& pairs, int first_key) const {
    RowList list(pairs.dtype, lesser(sequence.k_length - first_key, kTile), pairs.key_stride, count);
    for (int lane = 0; lane < count; ++lane) {
      list.rows[lane] =
          element_at(pairs.data, pairs.dtype, pairs.offset(b, heads[lane], queries[lane], first_key));
    }
    return list;
  }
};

// The pairs that a query tile and a key tile keep.
class Visibility {
 public:
  Visibility(const Params& p, const QueryTile& tile, int first_key) : first_key(first_key) {
    const bool by_pair = p.mask || p.q_segments;
    if (!by_pair && tile.keys_of_every.covers(first_key, first_key + kTile)) {
      keys = {0, kTile};
      return;
    }
    if (!bits_of(tile.keys_of_some)) return;
    for (int lane = 0; lane < tile.count; ++lane) {
      bits[lane] = bits_of(keys_of_query(p, tile.sequence, tile.queries[lane]));
    }
    if (p.q_segments) keep_segments(p, tile);
    if (p.mask) keep_masked(tile.rows(p.mask, first_key));

    uint64_t some = 0, every = ~uint64_t{0};
    for (int lane = 0; lane < tile.count; ++lane) some |= bits[lane], every &= bits[lane];
    if (!some) return;
    for (int lane = tile.count; lane < kTile; ++lane) bits[lane] = 0;
    keys = {__builtin_ctzll(some) & ~1, round_up(kTile - __builtin_clzll(some), 2)};
    partial = every != bits_of({first_key + keys.begin, first_key + keys.end});
  }

  uint64_t seen_by(int lane) const {
    return partial ? bits[lane] : bits_of({first_key + keys.begin, first_key + keys.end});
  }

  int first_key;
  Range keys{0, 0};      // to compute, counted from first_key; both ends are even
  bool partial = false;  // whether any of their pairs is hidden
  uint64_t bits[kTile];  // if so, the keys that each query sees

 private:
  uint64_t bits_of(Range range) const {
    const int begin = greater(range.begin, first_key) - first_key;
    const int end = clamp(range.end, first_key, first_key + kTile) - first_key;
    return begin < end ? ~uint64_t{0} >> (kTile - (end - begin)) << begin : 0;
  }

  void keep_segments(const Params& p, const QueryTile& tile) {
    Params unmasked = p;
    unmasked.mask = {};
    const int count = lesser(tile.sequence.k_length - first_key, kTile);
    uint64_t kept = 0;
    for (int lane = 0; lane < tile.count; ++lane) {
      const int i = tile.queries[lane];
      if (lane == 0 || p.q_segments(tile.b, i) != p.q_segments(tile.b, tile.queries[lane - 1])) {
        kept = 0;
        for (int key = 0; key < count; ++key) {
          kept |= uint64_t{pair_is_kept(unmasked, tile.b, 0, i, first_key + key)} << key;
        }
      }
      bits[lane] &= kept;
    }
  }

  void keep_masked(const RowList& mask) {
    uint64_t kept = 0;
    for (int lane = 0; lane < mask.count; ++lane) {
      if (lane == 0 || mask.rows[lane] != mask.rows[lane - 1]) {
        kept = nonzero_bits(mask.at<uint8_t>(lane), mask.stride, mask.size);
      }
      bits[lane] &= kept;
    }
  }

  static uint64_t nonzero_bits(const uint8_t* bytes, int64_t stride, int count) {
    uint64_t result = 0;
    int index = 0;
    for (; stride == 1 && index + 8 <= count; index += 8) {
      constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
      uint64_t word;
      __builtin_memcpy(&word, bytes + index, 8);
      // Sets each nonzero byte's top bit; the product then gathers those eight in the top byte.
      const uint64_t tops = (((word & kLow) + kLow) | word) & ~kLow;
      result |= tops * 0x0002040810204081 >> 56 << index;
    }
    for (; index < count; ++index) result |= uint64_t{bytes[index * stride] != 0} << index;
    return result;
  }
};

}  // namespace TWINATTN_ISA
}  // namespace twinattn::attention::cpu
