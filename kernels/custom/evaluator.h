#pragma once

#include "kernels/cpu/math.h"
#include "kernels/custom/expression.h"

// Interprets an expression for kSide pairs at a time, so that choosing an operation costs little for each.
namespace twinattn::custom {
inline namespace TWINATTN_ISA {

using namespace cpu;

constexpr int kSide = 64;

// Every kind but the real one is held in 64 bits, and a truth value as 0 or 1.
template <class Real>
union alignas(kVectorBytes) Register {
  int64_t whole[kSide];
  Real real[kSide];
};

// `count` consecutive positions, the last of which fills the other lanes.
struct Span {
  int first, count;
};

template <class Real>
class Evaluator {
 public:
  using Value = Register<Real>;

  Evaluator(const Expression& expression, const Problem& problem, Value* registers)
      : expression_(expression), problem_(problem), registers_(registers) {}

  explicit operator bool() const { return expression_.result_count > 0; }
  const Value& result(int index) const { return registers_[expression_.results[index]]; }

  int64_t b = 0, h = 0;
  Span queries{}, keys{};
  const Real* scores = nullptr;

  // Runs the instructions that vary with `axis`, or with `varying` false all the others.
  __attribute__((noinline)) void run(int axis, bool varying) {
    for (int index = 0; index < expression_.length; ++index) {
      const Instruction& step = expression_.instructions[index];
      if (bool(step.varies & axis) != varying) continue;
      // What depends on the fixed index alone is the same in every lane.
      const bool uniform = axis && !(step.varies & ~axis);
      if (step.operation == Operation::load) {
        load_array(step, uniform ? 1 : kSide, registers_[index]);
      } else {
        execute(step, registers_[index]);
      }
    }
  }

  // Adds gradients[lane] * (the score's derivative by an element) to that element's gradient.
  void scatter(const Real* gradients, int count) const {
    for (int pair = 2; pair + 1 < expression_.result_count; pair += 2) {
      const Instruction& read = expression_.instructions[expression_.results[pair]];
      const Tensor* target = problem_.array_gradients[read.array];
      if (!target) continue;
      int64_t offsets[kSide];
      find_offsets(read, *target, count, offsets);
      Real sum = 0;
      for (int lane = 0; lane < count; ++lane) {
        if (gradients[lane] != 0) sum += gradients[lane] * result(pair + 1).real[lane];
        if (sum == 0 || (lane + 1 < count && offsets[lane + 1] == offsets[lane])) continue;
        Real *element = static_cast<Real*>(target->data) + offsets[lane], seen = 0, total;
        do {
          total = seen + sum;
        } while (
            !__atomic_compare_exchange(element, &seen, &total, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
        sum = 0;
      }
    }
  }

 private:
  template <class T, class Lane>
  static TWINATTN_INLINE void fill(T* __restrict lanes, Lane lane_at) {
#pragma GCC ivdep
#pragma GCC unroll 1
    for (int lane = 0; lane < kSide; ++lane) lanes[lane] = T(lane_at(lane));
  }

  const Value& operand(const Instruction& step, int index) const { return registers_[step.operands[index]]; }

  // A negative index counts from the end, and then any index is clamped.
  void find_offsets(const Instruction& step, const Tensor& array, int count, int64_t* offsets) const {
    fill(offsets, [](int) { return 0; });
    for (int axis = 0; axis < array.rank; ++axis) {
      const int64_t size = array.shape[axis], stride = array.strides[axis];
      const int64_t* indices = operand(step, axis).whole;
      for (int lane = 0; lane < count; ++lane) {
        const int64_t index = indices[lane] < 0 ? indices[lane] + size : indices[lane];
        offsets[lane] += (index < 0 ? 0 : index < size ? index : size - 1) * stride;
      }
    }
  }

  void load_array(const Instruction& step, int count, Value& out) const {
    const Tensor& array = *problem_.arrays[step.array];
    int64_t offsets[kSide];
    find_offsets(step, array, count, offsets);
    auto gather = [&](auto* lanes, const auto* elements) {
      for (int lane = 0; lane < kSide; ++lane) lanes[lane] = elements[offsets[lane < count ? lane : 0]];
    };
    if (array.dtype == DType::boolean) return gather(out.whole, static_cast<const bool*>(array.data));
    if (array.dtype == DType::int32) return gather(out.whole, static_cast<const int32_t*>(array.data));
    if (array.dtype == DType::int64) return gather(out.whole, static_cast<const int64_t*>(array.data));
    gather(out.real, static_cast<const Real*>(array.data));
  }

  void execute(const Instruction& step, Value& out) const {
    const bool on_reals = step.operation == Operation::where || step.operation <= Operation::size
                              ? step.kind == Kind::real
                              : expression_.instructions[step.operands[0]].kind == Kind::real;
    on_reals ? execute_real(step, out) : execute_whole(step, out);
    if (step.kind == Kind::int32) fill(out.whole, [&](int n) { return int32_t(out.whole[n]); });
  }

  static int64_t floor_divide(int64_t x, int64_t y) {
    if (y == 0 || y == -1) return int64_t(uint64_t(x) * uint64_t(y));
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
  }

  static int64_t remainder(int64_t x, int64_t y) {
    if (y == 0 || y == -1) return 0;
    return x % y + (x % y != 0 && (x < 0) != (y < 0) ? y : 0);
  }

  void execute_whole(const Instruction& step, Value& out) const {
    const int64_t *x = operand(step, 0).whole, *y = operand(step, 1).whole, *z = operand(step, 2).whole;
    const int shift_mask = step.kind == Kind::int32 ? 31 : 63;
    auto set = [&](auto lane_at) { fill(out.whole, lane_at); };
    int64_t same = 0;
    switch (step.operation) {
      case Operation::i:
      case Operation::j: {
        const Span span = step.operation == Operation::i ? queries : keys;
        return set([&](int n) { return span.first + (n < span.count ? n : span.count - 1); });
      }
      case Operation::cast:
        if (step.kind == Kind::real) return fill(out.real, [&](int n) { return x[n]; });
        return set([&](int n) { return x[n]; });
        // clang-format off
      case Operation::where: return set([&](int n) { return (y[n] & -x[n]) | (z[n] & (x[n] - 1)); });
      case Operation::abs: return set([&](int n) { return x[n] < 0 ? -uint64_t(x[n]) : uint64_t(x[n]); });
      case Operation::add: return set([&](int n) { return uint64_t(x[n]) + y[n]; });
      case Operation::subtract: return set([&](int n) { return uint64_t(x[n]) - y[n]; });
      case Operation::multiply: return set([&](int n) { return uint64_t(x[n]) * y[n]; });
      case Operation::floor_divide: return set([&](int n) { return floor_divide(x[n], y[n]); });
      case Operation::remainder: return set([&](int n) { return remainder(x[n], y[n]); });
      case Operation::minimum: return set([&](int n) { return x[n] < y[n] ? x[n] : y[n]; });
      case Operation::maximum: return set([&](int n) { return x[n] > y[n] ? x[n] : y[n]; });
      case Operation::bitwise_and: return set([&](int n) { return x[n] & y[n]; });
      case Operation::bitwise_or: return set([&](int n) { return x[n] | y[n]; });
      case Operation::bitwise_xor: return set([&](int n) { return x[n] ^ y[n]; });
      case Operation::left_shift: return set([&](int n) { return uint64_t(x[n]) << (y[n] & shift_mask); });
      case Operation::right_shift: return set([&](int n) { return x[n] >> (y[n] & shift_mask); });
      case Operation::less: return set([&](int n) { return x[n] < y[n]; });
      case Operation::less_equal: return set([&](int n) { return x[n] <= y[n]; });
      case Operation::equal: return set([&](int n) { return x[n] == y[n]; });
      case Operation::b: same = b; break;
      case Operation::h: same = h; break;
      case Operation::constant: same = step.whole; break;
      case Operation::size: same = problem_.arrays[step.array]->shape[step.axis]; break;
        // clang-format on
      default:
        same = x[0];
        for (int n = 1; n < kSide; ++n)
          same = (x[n] < same) == (step.operation == Operation::low) ? x[n] : same;
    }
    set([&](int) { return same; });
  }

  // Past the vector routine's range, squares exp(x / 2).
  static TWINATTN_INLINE Vec<Real> full_exp(Vec<Real> x) {
    const Vec<Real> limit = splat(Real(sizeof(Real) == 4 ? 88 : 709));
    const Vec<Real> value = vector_exp(x > limit ? -maximum(x * Real(-0.5), -limit) : x);
    return x > limit ? value * value : value;
  }

  void execute_real(const Instruction& step, Value& out) const {
    const Real *x = operand(step, 0).real, *y = operand(step, 1).real, *z = operand(step, 2).real;
    const int64_t* chosen = operand(step, 0).whole;
    auto set = [&](auto lane_at) { fill(out.real, lane_at); };
    auto by_vectors = [&](auto function) {
#pragma GCC unroll 1
      for (int n = 0; n < kSide; n += kLanes<Real>) store(out.real + n, function(load(x + n), load(y + n)));
    };
    using V = Vec<Real>;
    double (*scalar)(double) = nullptr;
    switch (step.operation) {
        // clang-format off
      case Operation::score: return set([&](int n) { return scores[n]; });
      case Operation::constant: return set([&](int) { return step.real; });
      case Operation::cast: return fill(out.whole, [&](int n) { return int32_t(x[n]); });
      case Operation::where: return set([&](int n) { const Real a = y[n], c = z[n]; return chosen[n] ? a : c; });
      case Operation::less: return fill(out.whole, [&](int n) { return x[n] < y[n]; });
      case Operation::less_equal: return fill(out.whole, [&](int n) { return x[n] <= y[n]; });
      case Operation::equal: return fill(out.whole, [&](int n) { return x[n] == y[n]; });
      case Operation::abs: return by_vectors([](V a, V) { return a <= 0 ? 0 - a : a; });
      case Operation::exp: return by_vectors([](V a, V) { return full_exp(a); });
      case Operation::tanh: return by_vectors([](V a, V) { return vector_tanh(a); });
      case Operation::add: return by_vectors([](V a, V c) { return a + c; });
      case Operation::subtract: return by_vectors([](V a, V c) { return a - c; });
      case Operation::multiply: return by_vectors([](V a, V c) { return a * c; });
      case Operation::divide: return by_vectors([](V a, V c) { return a / c; });
      case Operation::minimum: return by_vectors([](V a, V c) { return (c < a) | (c != c) ? c : a; });
      case Operation::maximum: return by_vectors([](V a, V c) { return (c > a) | (c != c) ? c : a; });
      case Operation::floor: scalar = __builtin_floor; break;
      case Operation::sqrt: scalar = __builtin_sqrt; break;
      case Operation::exp2: scalar = __builtin_exp2; break;
      case Operation::log: scalar = __builtin_log; break;
      case Operation::sin: scalar = __builtin_sin; break;
      default: scalar = __builtin_cos;
        // clang-format on
    }
    // Often every lane holds the same value.
    for (int n = 0; n < kSide; ++n)
      out.real[n] = n && x[n] == x[n - 1] ? out.real[n - 1] : Real(scalar(x[n]));
  }

  const Expression& expression_;
  const Problem& problem_;
  Value* registers_;
};

}  // namespace TWINATTN_ISA
}  // namespace twinattn::custom
