#include "kernels/cpu/convert.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/parallel.h"
#include "kernels/softmax/backends.h"

namespace twinattn::softmax {
namespace {

using namespace cpu;

constexpr int64_t kElementsPerTask = 16 * 1024;
// A row up to this long keeps its exponentials on the stack, so that a small call needs no scratch.
constexpr int64_t kStackElements = 4096;
// Runs of this many elements are added up in double, so a sum's error does not grow with the row.
constexpr int64_t kRunElements = 1024;

// Rows usually follow each other, so the next one starts a row's length on. Short ones need more notice.
constexpr int64_t kLeastLookAhead = 512;

// One row of a tensor. `Dense` promises a step of 1, and `count` is what is left of the row.
template <class Element, bool Dense>
struct Cursor {
  using V = Vec<Accumulator<Element>>;
  Element* start;
  int64_t step;

  TWINATTN_INLINE Cursor(const Params& p, const Row& row, Operand operand)
      : start(p.start_of<Element>(row, operand)), step(p.steps[operand]) {}
  TWINATTN_INLINE int64_t stride() const { return Dense ? 1 : step; }
  TWINATTN_INLINE V read(int64_t j, int64_t count) const {
    return load_widened(start + j * stride(), stride(), count);
  }
  TWINATTN_INLINE void write(int64_t j, int64_t count, V value) const {
#ifdef __AVX512BF16__
    // One instruction instead of seven. It rounds alike, but takes a subnormal for 0.
    if constexpr (Dense && std::is_same_v<Element, BFloat>) {
      const __mmask16 lanes = count < kLanes<float> ? (1 << count) - 1 : 0xffff;
      return _mm256_mask_storeu_epi16(start + j, lanes, __m256i(_mm512_cvtneps_pbh(value)));
    }
#endif
    store_rounded(start + j * stride(), stride(), count, value);
  }
  // Each pass over a row fetches what a later one needs, so that memory works while it computes. The address
  // may be past the tensor.
  TWINATTN_INLINE void prefetch(int64_t j) const {
    if (Dense)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(start) + j * sizeof(Element)), 0, 2);
  }
};

// Calls visit(j, count) for each vector of [begin, end); `count` is a constant for all but the last.
template <class T, class Visit>
TWINATTN_INLINE void each_vector(int64_t begin, int64_t end, Visit visit) {
  int64_t j = begin;
  for (; j + kLanes<T> <= end; j += kLanes<T>) visit(j, kLanes<T>);
  if (j < end) visit(j, end - j);
}

#define TWINATTN_VISITOR __attribute__((always_inline))

template <class T, class Term>
TWINATTN_INLINE T sum_of(int64_t end, Term term) {
  double total = 0;
  for (int64_t begin = 0; begin < end; begin += kRunElements) {
    Vec<T> sums{};
    each_vector<T>(begin, lesser(begin + kRunElements, end),
                   [&](int64_t j, int64_t count) TWINATTN_VISITOR { sums += term(j, count); });
    total += reduce_sum(sums);
  }
  return T(total);
}

template <class T>
void hide_masked(const uint8_t* __restrict mask, int64_t step, int64_t count, T* __restrict scores) {
  if (step == 1) {
    for (int64_t j = 0; j < count; ++j) scores[j] = mask[j] ? scores[j] : -kInfinity;
  } else {
    for (int64_t j = 0; j < count; ++j) scores[j] = mask[j * step] ? scores[j] : -kInfinity;
  }
}

// `held` has room for the row, rounded up to whole vectors.
template <class Element, bool Dense, class T = Accumulator<Element>>
void forward_row(const Params& p, const Row& row, Temperature<T> temperature, T* held) {
  const Cursor<Element, Dense> x(p, row, kInput), out(p, row, kOutput);
  const int64_t padded = round_up(row.visible, kLanes<T>);
  const Vec<T> lowest = splat(T(sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__));

  Vec<T> peaks = lowest;
  each_vector<T>(0, row.visible, [&](int64_t j, int64_t count) TWINATTN_VISITOR {
    Vec<T> scores = x.read(j, count) * temperature.sign;
    if (count < kLanes<T>) scores = lane_indices<T>() < T(count) ? scores : splat(T(-kInfinity));
    peaks = maximum(peaks, scores);
    store(held + j, scores);
  });
  if (p.data[kSecond]) {
    hide_masked(p.start_of<uint8_t>(row, kSecond), p.steps[kSecond], row.visible, held);
    peaks = lowest;
    for (int64_t j = 0; j < padded; j += kLanes<T>) peaks = maximum(peaks, load(held + j));
  }

  const T peak = reduce_max(peaks);
  const int64_t ahead = greater(p.length, kLeastLookAhead);
  const T sum = sum_of<T>(padded, [&](int64_t j, int64_t) TWINATTN_VISITOR {
    const Vec<T> weights = vector_exp((load(held + j) - peak) * temperature.magnitude);
    store(held + j, weights);
    x.prefetch(j + ahead);
    out.prefetch(j + ahead - p.length);
    return weights;
  });
  const T factor = sum == 0 ? 0 : 1 / sum;
  each_vector<T>(0, p.length, [&](int64_t j, int64_t count) TWINATTN_VISITOR {
    out.write(j, count, (j < padded ? load(held + j) : Vec<T>{}) * factor);
  });
}

template <class Element, bool Dense, class T = Accumulator<Element>>
void backward_row(const Params& p, const Row& row) {
  const Cursor<Element, Dense> out(p, row, kInput), dout(p, row, kSecond), dx(p, row, kOutput);
  const int64_t ahead = greater(p.length, kLeastLookAhead);
  const T mean = sum_of<T>(row.visible, [&](int64_t j, int64_t count) TWINATTN_VISITOR {
    dx.prefetch(j + ahead - p.length);
    const Vec<T> weights = out.read(j, count);
    return weights == 0 ? Vec<T>{} : weights * dout.read(j, count);
  });
  const T scale = T(p.scale);
  each_vector<T>(0, row.visible, [&](int64_t j, int64_t count) TWINATTN_VISITOR {
    out.prefetch(j + ahead);
    dout.prefetch(j + ahead);
    const Vec<T> weights = out.read(j, count);
    dx.write(j, count, weights == 0 ? Vec<T>{} : (dout.read(j, count) - mean) * weights * scale);
  });
  each_vector<T>(row.visible, p.length,
                 [&](int64_t j, int64_t count) TWINATTN_VISITOR { dx.write(j, count, Vec<T>{}); });
}

template <class Element>
void run_rows(Pass pass, const Params& p, Context& context) {
  using T = Accumulator<Element>;
  const int64_t per_task = ceil_div(kElementsPerTask, round_up(p.length, 64));
  const int64_t tasks = ceil_div(p.rows, per_task), room = round_up(p.length, 16);
  const bool spills = pass == Pass::forward && room > kStackElements;
  T* scratch = spills ? context.scratch<T>(room * lesser<int64_t>(context.threads, tasks)) : nullptr;
  if (context.sizing) return;

  const bool dense =
      p.steps[kInput] == 1 && p.steps[kOutput] == 1 && (pass == Pass::forward || p.steps[kSecond] == 1);
  const auto forward = dense ? forward_row<Element, true> : forward_row<Element, false>;
  const auto backward = dense ? backward_row<Element, true> : backward_row<Element, false>;
  parallel_for(context, tasks, [&](int64_t task, int worker) {
    alignas(64) T stack[kStackElements];
    const Temperature<T> temperature = temperature_of<T>(p.scale, 1);
    for (int64_t index = task * per_task; index < lesser(p.rows, (task + 1) * per_task); ++index) {
      if (pass == Pass::forward) {
        forward(p, p.row<uint64_t>(index), temperature, spills ? scratch + worker * room : stack);
      } else {
        backward(p, p.row<uint64_t>(index));
      }
    }
  });
}

}  // namespace

template <>
void run_on_cpu<kCompiledIsa>(Pass pass, const Params& p, Context& context) {
  with_element(p.dtype, [&](auto element) { run_rows<decltype(element)>(pass, p, context); });
}

}  // namespace twinattn::softmax
