#pragma once

#include "kernels/core/packing.h"
#include "kernels/layout/transfer.h"

namespace twinattn::layout {

// The sequence that a packed token belongs to.
struct Owner {
  enum Kind { sequence, padding, invalid } kind;
  int index = 0;
  TokenRange range{};
};

struct Packing {
  Integers cu_seqlens;
  int sequences, tokens;

  TWINATTN_HOST_DEVICE TokenRange range(int b) const {
    return packed_range(cu_seqlens, sequences, tokens, b);
  }

  TWINATTN_HOST_DEVICE Owner owner(int token) const {
    if (sequences == 0) return {Owner::padding};
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (cu_seqlens(middle) <= token ? low : high) = middle;
    }
    const TokenRange found = range(low);
    if (holds(found, token)) return {Owner::sequence, low, found};
    if (found.valid && low == sequences - 1 && token >= found.start) return {Owner::padding};
    // A bad boundary misled the search, which must not cost a valid sequence its tokens.
    for (int b = 0; b < sequences; ++b) {
      if (holds(range(b), token)) return {Owner::sequence, b, range(b)};
    }
    return {Owner::invalid};
  }

 private:
  TWINATTN_HOST_DEVICE static bool holds(TokenRange range, int token) {
    return range.valid && token >= range.start && token < range.start + range.length;
  }
};

// Visits every token of the padded tensor.
struct PadRoute {
  int64_t tokens;
  Packing packing;
  int max_seqlen;

  TWINATTN_HOST_DEVICE Move operator()(int64_t index) const {
    const Place to{index / max_seqlen, index % max_seqlen};
    const TokenRange range = packing.range(int(to.batch));
    if (!range.valid || range.length > max_seqlen) return {Move::poison, to};
    if (to.token >= range.length) return {Move::zero, to};
    return {Move::copy, to, {0, range.start + to.token}};
  }
};

// Visits every token of the packed tensor.
struct PackRoute {
  int64_t tokens;
  Packing packing;
  int max_seqlen;

  TWINATTN_HOST_DEVICE Move operator()(int64_t index) const {
    const Place to{0, index};
    const Owner owner = packing.owner(int(index));
    if (owner.kind == Owner::padding) return {Move::zero, to};
    if (owner.kind == Owner::invalid || owner.range.length > max_seqlen) return {Move::poison, to};
    return {Move::copy, to, {owner.index, index - owner.range.start}};
  }
};

}  // namespace twinattn::layout
