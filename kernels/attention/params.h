#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/operand_scale.h"
#include "kernels/core/packing.h"
#include "kernels/core/views.h"

namespace twinattn::attention {

// A head past kMaxNarrowHeadSize is wide: a row of its output no longer fits one warp's registers.
inline constexpr int kMaxHeadSize = 1024, kMaxNarrowHeadSize = 256;
// The sides of a block mask's blocks are multiples of it.
inline constexpr int kBlockGrain = 16;
// A window side this long hides nothing.
inline constexpr int kUnbounded = 4 * kMaxTokens;

// A number in both accumulator types, so that no GPU kernel converts a double.
struct Real {
  double wide = 0;
  float narrow = 0;

  Real() = default;
  Real(double value) : wide(value), narrow(float(value)) {}
  template <class T>
  TWINATTN_HOST_DEVICE T as() const {
    if constexpr (std::is_same_v<T, double>) {
      return wide;
    } else {
      return narrow;
    }
  }
};

// (batch, head, query, key). A stride is 0 on an axis of size 1.
struct Pairs {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
  DType dtype = DType::boolean;
  bool has_one_row = false;  // for all heads and queries; by its shape, since strides must not change a plan

  TWINATTN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TWINATTN_HOST_DEVICE int64_t offset(int64_t b, int64_t h, int64_t i, int64_t j) const {
    return b * batch_stride + h * head_stride + i * query_stride + j * key_stride;
  }
};

// (batch, head), in the accumulator type. A stride is 0 on an axis of size 1.
struct PerHead {
  void* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  TWINATTN_HOST_DEVICE T& at(int64_t b, int64_t h) const {
    return static_cast<T*>(data)[b * batch_stride + h * head_stride];
  }
};

// Keeps or hides whole blocks of pairs. The last two axes of `kept` count blocks.
struct BlockMask {
  Pairs kept;
  int rows = 0, columns = 0;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return bool(kept); }
};

// (batch, token, KV head, entry), in int32 or int64. sparse.h says what an entry names.
struct Indices {
  Rows entries;
  bool wide = false;
  int count = 0, block_size = 1;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return bool(entries); }
  TWINATTN_HOST_DEVICE int64_t operator()(int64_t b, int64_t token, int64_t kv_head, int64_t n) const {
    const int64_t at = entries.offset(b, token, kv_head) + n * entries.feature_stride;
    return wide ? static_cast<const int64_t*>(entries.data)[at]
                : static_cast<const int32_t*>(entries.data)[at];
  }
};

struct Dropout {
  // One row per sequence, or one for all: an integer, or with `seed_is_words` its high and low 32 bits.
  Integers seed;
  bool seed_is_words = false;
  // The b and h that the pattern sees, where this call is a shard or a vmapped stack of the user's.
  Integers batch_ids, head_ids;
  // A row for each sequence, or one for all: the pattern's i and j at this call's first query and key.
  Integers origin;
  uint32_t threshold = 0;  // a draw below it is dropped
  Real keep_scale = 1.0;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return bool(seed); }
};

// One attention call. Every size, type and stride has been checked; the values of Integers have not.
struct Params {
  DType dtype;  // of the output and the gradients
  int batch;    // sequences, packed or not
  int heads, kv_heads, group;
  int head_size, value_size;
  // The size of the token axis: per sequence, or in all when packed. For a paged cache, what a row of the
  // page table can address.
  int q_tokens, kv_tokens;

  Rows q, k, v, out;
  // Optional in the forward pass, in the accumulator type. `stats` holds one RowStats a row.
  Rows lse, stats;

  Integers cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, kv_starts, q_offsets;
  int q_offset = 0;
  // No offset was given and sequences differ: each one's last query lines up with its last key.
  bool offset_from_lengths = false;
  // The host's bounds on the window's sides; causal is a right side of 0. The arrays can only narrow them,
  // and kernels read the outcome in Sequence.
  int window_left = kUnbounded, window_right = kUnbounded;
  Integers window_lefts, window_rights;

  // With a page table, the batch axis of k and v counts pages and their token axis is one page.
  Integers page_table;
  int pages = 0, page_size = 0;

  Integers q_segments, kv_segments;
  Pairs mask, bias;
  PerHead alibi_slopes, sinks;
  // Kernels call score_scale(). With `scale_array`, one number in the accumulator type, `scale` is NaN.
  Real scale;
  const void* scale_array = nullptr;
  Real softcap;  // 0 for none
  Dropout dropout;

  BlockMask block_mask;
  Indices indices;
  Pairs draft_mask;  // among a cache's new tokens, and the same for every head

  // How q, and k and v, are stored: in `dtype`, or in float8_e4m3fn with these scales.
  DType q_dtype, kv_dtype;
  OperandScale q_scale, k_scale, v_scale;
  bool quantizes = false;  // rounds 16-bit q, k and v to FP8 itself
  // `v` views the first value_size features of `k`, and dk holds both gradients.
  bool values_in_keys = false;
  // A row's bits may not depend on the batch, the other queries or the pages.
  bool batch_invariant = false;

  TWINATTN_HOST_DEVICE bool is_wide() const { return greater(head_size, value_size) > kMaxNarrowHeadSize; }
  TWINATTN_HOST_DEVICE bool has_fp8_keys() const { return kv_dtype == DType::float8_e4m3fn; }
  // Whether both forward products are to be in FP8.
  TWINATTN_HOST_DEVICE bool is_fp8() const { return quantizes || q_dtype == DType::float8_e4m3fn; }

  // T is the accumulator type.
  template <class T>
  TWINATTN_HOST_DEVICE T score_scale() const {
    return scale_array ? *static_cast<const T*>(scale_array) : scale.as<T>();
  }

  // Whether a side of the window may hide keys.
  TWINATTN_HOST_DEVICE bool bounded_left() const { return window_left != kUnbounded || window_lefts; }
  TWINATTN_HOST_DEVICE bool bounded_right() const { return window_right != kUnbounded || window_rights; }

  // Whether scores are more than scale * q.k under range masks.
  TWINATTN_HOST_DEVICE bool is_general() const {
    return softcap.narrow != 0 || bias || alibi_slopes || mask || q_segments || dropout || block_mask;
  }
};

// Every element of each gradient is written.
struct Gradients {
  Rows dout, dq, dk;
  Rows dv;         // absent where the values are in the keys
  Rows dlse;       // optional
  Pairs dbias;     // optional; the bias's type and shape, summed over each axis whose stride is 0
  PerHead dsinks;  // optional; summed likewise
  bool deterministic = false;
};

// Each is laid out like the tensor that it belongs to. All but `out` are optional, and an absent input is 0.
struct Tangents {
  Rows q, k, v, out, lse;
};

}  // namespace twinattn::attention
