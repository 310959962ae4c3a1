#pragma once

#include "kernels/attention/cpu/lookahead.h"
#include "kernels/cpu/convert.h"

// The one matrix product that every pass uses, over the arithmetic that suits the type and the processor.
namespace twinattn::attention::cpu {
inline namespace TWINATTN_ISA {

// An operand is made of Words, each holding kDepth consecutive terms of a sum.
template <class T>
struct PlainMath {
  using Real = T;
  using Word = T;
  static constexpr int kDepth = 1;

  static TWINATTN_INLINE Vec<T> dot(Vec<T> sum, Vec<T> a, Vec<T> b) { return sum + a * b; }
  // Words for sums across kDepth vectors, lane by lane.
  static TWINATTN_INLINE Vec<T> stack(const Vec<T>* terms) { return terms[0]; }
  // Words for a sum along the lanes.
  static TWINATTN_INLINE void store_along(T* words, Vec<T> terms) { store(words, terms); }
};

#ifdef __AVX512BF16__
struct BFloatMath {
  using Real = float;
  using Word = uint32_t;
  static constexpr int kDepth = 2;

  static TWINATTN_INLINE Vec<float> dot(Vec<float> sum, Vec<Word> a, Vec<Word> b) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
  static TWINATTN_INLINE Vec<Word> stack(const Vec<float>* terms) {
    const Vec<Word> interleave = lane_indices<Word>() * 0x10001 + 0x100000;
    const __m512bh halves = _mm512_cvtne2ps_pbh(terms[1], terms[0]);
    return Vec<Word>(_mm512_permutexvar_epi16(__m512i(interleave), __m512i(halves)));
  }
  // The same from two rows that are bfloat16 already, which gives two vectors.
  static TWINATTN_INLINE void store_stacked(Word* words, Vec<Word> even, Vec<Word> odd) {
    for (Word half = 0; half < 2; ++half) {
      const Vec<Word> interleave = (lane_indices<Word>() + 16 * half) * 0x10001 + 0x200000;
      store(words + 16 * half,
            Vec<Word>(_mm512_permutex2var_epi16(__m512i(even), __m512i(interleave), __m512i(odd))));
    }
  }
  static TWINATTN_INLINE void store_along(Word* words, Vec<float> terms) {
    store(words, Vec<Word, 8>(_mm512_cvtneps_pbh(terms)));
  }
};
#endif

// Calls run(Math{}).
template <class Run>
TWINATTN_INLINE void with_math(DType dtype, Run run) {
#ifdef __AVX512BF16__
  if (dtype == DType::bfloat16) return run(BFloatMath{});
#endif
  if (dtype == DType::float64) return run(PlainMath<double>{});
  run(PlainMath<float>{});
}

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride = 1;

  TWINATTN_INLINE T* row(int64_t index) const { return data + index * row_stride; }
  TWINATTN_INLINE Matrix from(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column * column_stride, row_stride, column_stride};
  }
  TWINATTN_INLINE Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// What becomes of a product x: c = x * scale, or c += x, or c = c * column_scales + x.
template <class T>
struct Update {
  enum Kind { assign, add, rescale } kind;
  T scale = 1;
  const T* column_scales = nullptr;
};

// (rows x depth) times (depth x columns). `rows` is even, `columns` is rounded up to whole vectors, and
// `depth` counts Words.
struct Extents {
  int rows, columns, depth;
};

template <class Math>
struct Product : Extents {
  Matrix<typename Math::Word> a, b;
  Matrix<typename Math::Real> c;
  Update<typename Math::Real> update;
  Lookahead* ahead;
};

// Six rows of this many vectors, one row of b and one broadcast fill the registers.
constexpr int kPanelVectors = kVectorRegisters / 8;

template <class Math, int Rows, int Vectors>
TWINATTN_INLINE void multiply_block(const Product<Math>& product, int first_row, int first_column) {
  using T = typename Math::Real;
  using Word = typename Math::Word;
  const int64_t a_row = product.a.row_stride, a_step = product.a.column_stride;
  const int64_t b_step = product.b.row_stride;
  const Word* a = product.a.row(first_row);
  const Word* b = product.b.data + first_column;

  if (product.ahead) product.ahead->fetch(Vectors * kVectorBytes / 16);
  Vec<T> sums[Rows][Vectors] = {};
  int remaining = product.depth;
  do {
    // With so few rows the keys arrive slower than they are used.
    if (Rows < 6 && product.ahead && remaining % 8 == 0)
      product.ahead->fetch(ceil_div(Vectors * kVectorBytes, 10));
    Vec<Word> right[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes<T>);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec<Word> left = splat(a[r * a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Math::dot(sums[r][v], left, right[v]);
    }
    a += a_step;
    b += b_step;
  } while (--remaining > 0);

  const Matrix<T> c = product.c.from(first_row, first_column);
  const Update<T> update = product.update;
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    T* column = c.data + v * kLanes<T>;
    if (update.kind == Update<T>::assign) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) store(column + r * c.row_stride, sums[r][v] * update.scale);
    } else {
      const Vec<T> kept = update.kind == Update<T>::add
                              ? splat(T(1))
                              : load(update.column_scales + first_column + v * kLanes<T>);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        store(column + r * c.row_stride, load(column + r * c.row_stride) * kept + sums[r][v]);
      }
    }
  }
}

template <class Math, int Vectors>
__attribute__((noinline)) void multiply_panel(const Product<Math>& product, int column) {
  int row = 0;
  // Two blocks of four rows beat one of six and one of two.
  for (; product.rows - row >= 6 && product.rows - row != 8; row += 6) {
    multiply_block<Math, 6, Vectors>(product, row, column);
  }
  for (; product.rows - row >= 4; row += 4) multiply_block<Math, 4, Vectors>(product, row, column);
  if (row < product.rows) multiply_block<Math, 2, Vectors>(product, row, column);
}

template <class Math, int Vectors = kPanelVectors>
TWINATTN_INLINE void multiply_panels(const Product<Math>& product, int column) {
  constexpr int kWidth = kLanes<typename Math::Real>;
  for (; product.columns - column > (Vectors - 1) * kWidth; column += Vectors * kWidth) {
    multiply_panel<Math, Vectors>(product, column);
  }
  if constexpr (Vectors > 1) multiply_panels<Math, Vectors - 1>(product, column);
}

// Updates c with a times b. Only `a` may be transposed.
template <class Math>
TWINATTN_INLINE void multiply(Matrix<typename Math::Word> a, Matrix<typename Math::Word> b,
                              Matrix<typename Math::Real> c, Extents extents,
                              Update<typename Math::Real> update, Lookahead* ahead = nullptr) {
  multiply_panels<Math>({extents, a, b, c, update, ahead}, 0);
}

}  // namespace TWINATTN_ISA
}  // namespace twinattn::attention::cpu
