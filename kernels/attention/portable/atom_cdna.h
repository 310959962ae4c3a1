#pragma once

#include "kernels/gpu/cdna.h"

// The atom of atom.h over MFMA.
//
// In both of MFMA's operands, lane l holds outer index l % 16 at depths 4 * (l / 16) + 0..3. Its result has
// column l % 16 at rows 4 * (l / 16) + 0..3. Swapping the operands transposes that, so a lane gets four
// columns of one row, which is already the layout of the next product's A.
namespace twinattn::attention::portable {

inline constexpr int kLaneRows = 1, kRun = 4;

struct Accumulator {
  float values[4];

  TWINATTN_DEVICE float& at(int, int x) { return values[x]; }
  TWINATTN_DEVICE float at(int, int x) const { return values[x]; }
};

TWINATTN_DEVICE int lane_row(int) { return gpu::lane_index() % 16; }
TWINATTN_DEVICE int lane_column(int x) { return gpu::lane_index() / 16 * 4 + x; }
TWINATTN_DEVICE float row_sum(float value) { return gpu::warp_sum<64, 16>(value); }
TWINATTN_DEVICE float row_max(float value) { return gpu::warp_max<64, 16>(value); }

template <class T>
using Operand = gpu::Pack<T, 4>;

template <Depth Own, class T>
TWINATTN_DEVICE Operand<T> load_b(const T* corner, int stride) {
  if constexpr (Own == Depth::along_rows) {
    return *reinterpret_cast<const Operand<T>*>(corner + (lane_row(0) * stride + lane_column(0)));
  } else {
    Operand<T> operand;
#pragma unroll
    for (int x = 0; x < 4; ++x) operand.at[x] = corner[lane_column(x) * stride + lane_row(0)];
    return operand;
  }
}

template <Depth Own, Depth, class T>
TWINATTN_DEVICE Operand<T> load_a(const T* corner, int stride) {
  return load_b<Own>(corner, stride);
}

template <class T>
TWINATTN_DEVICE Operand<T> to_operand(const Accumulator& source) {
  return gpu::pack_from_floats<T, 4>(source.values);
}

template <class T>
TWINATTN_DEVICE void multiply_add(Accumulator& sum, const Operand<T>& a, const Operand<T>& b) {
  if constexpr (sizeof(T) == 2) {
    using Words = gpu::Pack<uint32_t, 2>;
    gpu::cdna::mfma_16x16x16<T>(sum.values, gpu::bit_cast<Words>(b).at, gpu::bit_cast<Words>(a).at);
  } else {
    // Step x covers depths x, 4 + x, 8 + x and 12 + x.
#pragma unroll
    for (int x = 0; x < 4; ++x) gpu::cdna::mfma_16x16x4(sum.values, b.at[x], a.at[x]);
  }
}

TWINATTN_DEVICE void copy_16(void* shared, const void* global, bool present) {
  using Vector = gpu::Pack<uint32_t, 4>;
  Vector vector{};
  if (present) vector = *static_cast<const Vector*>(global);
  *static_cast<Vector*>(shared) = vector;
}
TWINATTN_DEVICE void wait_for_copies() {}

TWINATTN_DEVICE void add_to_global(float* global, const Accumulator& source) {
#pragma unroll
  for (int x = 0; x < 4; ++x) gpu::atomic_add(global + x * 64 + gpu::lane_index(), source.values[x]);
}

TWINATTN_DEVICE Accumulator from_global(const float* global) {
  Accumulator result;
#pragma unroll
  for (int x = 0; x < 4; ++x) result.values[x] = global[x * 64 + gpu::lane_index()];
  return result;
}

}  // namespace twinattn::attention::portable
