#pragma once

#include "kernels/gpu/numeric.h"
#include "kernels/softmax/params.h"
#include "kernels/softmax/portable/plan.h"

// The part of a row that one thread holds in registers: `kCount` elements, of which it may have fewer. A
// slice reads only what causality leaves visible, give or take a vector, and takes 0 for all else.
namespace twinattn::softmax {

inline constexpr int kVectorBytes = 16;

// Where a thread stands. A block's spare threads take part in its shuffles, with an empty row.
template <class Index>
struct Seat {
  Index row;
  int part, lane, lanes;
};

// The elements that are absent, or hidden by causality or the mask: a bit for each of the first `kSpan`.
template <class Bits>
struct Hidden {
  Bits bits;
  bool loose;
};

// Whole vectors from the row's first aligned address on, interleaved with the neighbours', and one of the
// loose elements before and after those. It needs dense rows that are aligned alike in every floating-point
// tensor, a thread for each loose element, and 32-bit counts.
template <class T, int Vectors>
class VectorSlice {
 public:
  using Index = uint32_t;
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  static constexpr int kSpan = Vectors * kWidth, kCount = kSpan + 1;
  using Bits = std::conditional_t<kSpan <= 32, uint32_t, uint64_t>;

  struct Held {
    gpu::Pack<uint32_t, 4> vectors[Vectors];
    T loose;

    TWINATTN_DEVICE float operator[](int i) const {
      if (i == kSpan) return gpu::to_float(loose);
      const uint32_t word = vectors[i / kWidth].at[i % kWidth * sizeof(T) / 4];
      if constexpr (std::is_same_v<T, gpu::Half>) {
        return gpu::to_float(gpu::bit_cast<gpu::Pack<T, 2>>(word).at[i % 2]);
      } else {
        return gpu::bit_cast<float>(sizeof(T) == 4 ? word : i % 2 ? word & 0xffff0000 : word << 16);
      }
    }
  };

  TWINATTN_DEVICE VectorSlice(const Params& p, Seat<Index> seat)
      : p_(p), row_(p.row(lesser<Index>(seat.row, p.rows - 1))), pitch_(seat.lanes * kWidth) {
    const int length = seat.row < Index(p.rows) ? int(p.length) : 0;
    const uint32_t address = uint32_t(reinterpret_cast<uintptr_t>(p.start_of<T>(row_, kOutput)));
    const int head = lesser(int(-address % kVectorBytes / sizeof(T)), length);
    const int vectors_end = head + ((length - head) & -kWidth);
    const int visible = lesser(int(row_.visible), length);

    first_ = head + seat.part * pitch_ * Vectors + seat.lane * kWidth;
    to_end_ = vectors_end - first_;
    to_hidden_ = lesser(visible - first_, to_end_);
    loose_ = seat.lane < head ? seat.lane : vectors_end + seat.lane - head;
    has_loose_ = seat.part == 0 && loose_ < length;
    loose_is_visible_ = has_loose_ && loose_ < visible;
  }

  TWINATTN_DEVICE Held load(Operand operand) const {
    const T* source = p_.start_of<T>(row_, operand);
    Held held{};
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      const T* vector = source + first_ + v * pitch_;
      if (v * pitch_ < to_hidden_) held.vectors[v] = *reinterpret_cast<const gpu::Pack<uint32_t, 4>*>(vector);
    }
    if (loose_is_visible_) held.loose = source[loose_];
    return held;
  }

  TWINATTN_DEVICE Hidden<Bits> hidden() const {
    Bits kept = ~Bits{0};
    bool keeps_loose = loose_is_visible_;
    if ((Vectors - 1) * pitch_ + kWidth > to_hidden_) {
      kept = 0;
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        kept |= Bits((1u << clamp(to_hidden_ - v * pitch_, 0, kWidth)) - 1) << v * kWidth;
      }
    }
    if (p_.data[kSecond]) kept &= mask_bits(keeps_loose);
    return {~kept, !keeps_loose};
  }

  // Writes value(i) for each element.
  template <class Value>
  TWINATTN_DEVICE void store(Value value) const {
    T* target = p_.start_of<T>(row_, kOutput);
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = value(v * kWidth + i);
      const auto words = gpu::bit_cast<gpu::Pack<uint32_t, 4>>(gpu::pack_from_floats<T, kWidth>(values));
      if (v * pitch_ < to_end_)
        *reinterpret_cast<gpu::Pack<uint32_t, 4>*>(target + first_ + v * pitch_) = words;
    }
    if (has_loose_) target[loose_] = gpu::from_float<T>(value(kSpan));
  }

 private:
  TWINATTN_DEVICE Bits mask_bits(bool& keeps_loose) const {
    using Bytes = gpu::Pack<uint32_t, kWidth / 4>;
    const int64_t step = p_.steps[kSecond];
    const uint8_t *row = p_.start_of<uint8_t>(row_, kSecond), *mask = row + first_ * step;
    if (keeps_loose) keeps_loose = row[loose_ * step];
    Bits bits = 0;
    if (step == 1 && reinterpret_cast<uintptr_t>(mask) % kWidth == 0) {
      Bytes bytes[Vectors] = {};
#pragma unroll
      for (int v = 0; v < Vectors; ++v) {
        if (v * pitch_ < to_hidden_) bytes[v] = *reinterpret_cast<const Bytes*>(mask + v * pitch_);
      }
#pragma unroll
      for (int i = 0; i < kSpan; i += 4) {
        // The product gathers the low bits of four bytes in its top byte.
        bits |= Bits((bytes[i / kWidth].at[i % kWidth / 4] & 0x01010101) * 0x01020408 >> 24) << i;
      }
      return bits;
    }
#pragma unroll 1
    for (int v = 0; v < Vectors && v * pitch_ < to_hidden_; ++v, mask += pitch_ * step) {
      uint32_t byte = 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) byte |= (mask[i * step] & 1) << i;
      bits |= Bits(byte) << v * kWidth;
    }
    return bits;
  }

  const Params& p_;
  Row row_;
  int pitch_, first_;       // vector v starts at element first_ + v * pitch_
  int to_end_, to_hidden_;  // counted from first_
  int loose_;
  bool has_loose_, loose_is_visible_;
};

// Single elements, interleaved with the neighbours'. It serves any strides and sizes.
template <class T, int Count>
class ScalarSlice {
 public:
  using Index = uint64_t;
  static constexpr int kSpan = Count, kCount = Count;

  struct Held {
    T elements[Count];

    TWINATTN_DEVICE float operator[](int i) const { return gpu::to_float(elements[i]); }
  };

  TWINATTN_DEVICE ScalarSlice(const Params& p, Seat<Index> seat)
      : p_(p),
        row_(p.row(lesser<Index>(seat.row, p.rows - 1))),
        first_(int64_t{seat.part} * seat.lanes * Count + seat.lane),
        pitch_(seat.lanes) {
    to_end_ = seat.row < Index(p.rows) ? int(clamp<int64_t>(p.length - first_, 0, pitch_ * Count)) : 0;
    to_hidden_ = int(clamp<int64_t>(row_.visible - first_, 0, to_end_));
  }

  TWINATTN_DEVICE Held load(Operand operand) const {
    Held held{};
    visit<T>(operand, to_hidden_, [&](int i, T& element) { held.elements[i] = element; });
    return held;
  }

  TWINATTN_DEVICE Hidden<uint32_t> hidden() const {
    uint32_t kept = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) kept |= uint32_t(i * pitch_ < to_hidden_) << i;
    if (p_.data[kSecond]) {
      visit<uint8_t>(kSecond, to_hidden_, [&](int i, uint8_t& keeps) { kept ^= uint32_t(keeps == 0) << i; });
    }
    return {kept ^ ((1u << Count) - 1), false};
  }

  template <class Value>
  TWINATTN_DEVICE void store(Value value) const {
    visit<T>(kOutput, to_end_, [&](int i, T& element) { element = gpu::from_float<T>(value(i)); });
  }

 private:
  template <class Element, class Visit>
  TWINATTN_DEVICE void visit(Operand operand, int limit, Visit action) const {
    Element* element = p_.start_of<Element>(row_, operand) + first_ * p_.steps[operand];
    const int64_t stride = pitch_ * p_.steps[operand];
#pragma unroll
    for (int i = 0; i < Count; ++i, element += stride) {
      if (i * pitch_ < limit) action(i, *element);
    }
  }

  const Params& p_;
  Row row_;
  int64_t first_;  // element i is first_ + i * pitch_
  int pitch_;
  int to_end_, to_hidden_;  // counted from first_
};

}  // namespace twinattn::softmax
