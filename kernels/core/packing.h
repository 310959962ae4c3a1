#pragma once

#include <string_view>

#include "kernels/core/error.h"
#include "kernels/core/views.h"

namespace twinattn {

// The most tokens on one axis, and the largest offset. Sums of a few positions then fit an int.
inline constexpr int kMaxTokens = 1 << 28;

// Where one packed sequence lies. It is inside the tensor even when it is not valid.
struct TokenRange {
  int start, length;
  bool valid;
};

// A boundary that is out of order spoils the sequences on both sides of it, as their rows overlap.
TWINATTN_HOST_DEVICE TokenRange packed_range(const Integers& cu_seqlens, int sequences, int tokens, int b) {
  const int64_t begin = cu_seqlens(b), end = cu_seqlens(b + 1);
  const int64_t before = b > 0 ? cu_seqlens(b - 1) : 0;
  const int64_t after = b + 1 < sequences ? cu_seqlens(b + 2) : end;
  const bool ordered =
      lesser<int64_t>(before, tokens) <= begin && begin <= end && (end <= after || after < 0);
  const bool valid = ordered && begin >= 0 && end <= tokens && (b > 0 || begin == 0);
  const int start = b > 0 ? int(clamp<int64_t>(begin, 0, tokens)) : 0;
  return {start, int(clamp<int64_t>(end, start, tokens)) - start, valid};
}

// The first token that is padding.
TWINATTN_HOST_DEVICE int packed_end(const Integers& cu_seqlens, int sequences, int tokens) {
  return sequences > 0 ? int(clamp<int64_t>(cu_seqlens(sequences), 0, tokens)) : 0;
}

// The checks below read host memory.
inline void check_boundaries(std::string_view name, const Integers& cu_seqlens, int sequences, int tokens) {
  require(cu_seqlens(0) == 0, name, " must start at 0, got ", cu_seqlens(0));
  for (int b = 1; b <= sequences; ++b) {
    require(cu_seqlens(b - 1) <= cu_seqlens(b), name, " must not decrease, got ", cu_seqlens(b - 1), " then ",
            cu_seqlens(b), " at index ", b);
    require(cu_seqlens(b) <= tokens, name, " must not pass the ", tokens, " tokens given, got ",
            cu_seqlens(b), " at index ", b);
  }
}

inline void check_range(std::string_view name, const Integers& values, int count, int64_t low, int64_t high) {
  for (int b = 0; b < count; ++b) {
    require(low <= values(b) && values(b) <= high, name, " must be between ", low, " and ", high, ", got ",
            values(b), " at index ", b);
  }
}

}  // namespace twinattn
