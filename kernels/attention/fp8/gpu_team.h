#pragma once

#include "kernels/attention/fp8/passes.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention::fp8 {

// A block of threads as a team. Neighbouring lanes share a row.
struct GpuTeam {
  static constexpr int kThreads = 256, kHeld = 16;
  static constexpr bool kHoldsRows = false;

  DType dtype;
  int width;

  static TWINATTN_DEVICE constexpr int held() { return kHeld; }
  TWINATTN_DEVICE int thread() const { return threadIdx.x; }
  TWINATTN_DEVICE int first_feature() const { return threadIdx.x * kHeld & (width - 1); }
  TWINATTN_DEVICE int rows() const { return in_rows(kThreads); }
  TWINATTN_DEVICE int own_row() const { return in_rows(threadIdx.x); }
  TWINATTN_DEVICE void synchronize() const { __syncthreads(); }
  // A float for each row of a block.
  TWINATTN_DEVICE float* row_memory() const {
    __shared__ float memory[kBlockTokens];
    return memory;
  }

  // The value of the feature whose index differs by the bit `distance`.
  TWINATTN_DEVICE float exchange(float x, int distance) const {
    return gpu::shuffle_xor(x, distance / kHeld);
  }
  // It passes over a NaN in x.
  static TWINATTN_DEVICE float raised(float largest, float x) { return fmaxf(largest, x); }
  TWINATTN_DEVICE float row_max(float x) const {
    for (int distance = kHeld; distance < width; distance *= 2) x = fmaxf(x, exchange(x, distance));
    return x;
  }
  TWINATTN_DEVICE float row_sum(float x) const {
    for (int distance = kHeld; distance < width; distance *= 2) x += exchange(x, distance);
    return x;
  }
  // A task calls one of these two, once.
  TWINATTN_DEVICE float block_max(float x) const {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }
  TWINATTN_DEVICE float block_sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }

  TWINATTN_DEVICE float element(const void* data, int64_t offset) const {
    return widened(static_cast<const uint16_t*>(data)[offset]);
  }

  // The thread's share of a row that has `features` features, and zeros past them.
  template <class Bits, int kPerWord = 4 / sizeof(Bits), class Words = gpu::Pack<uint32_t, kHeld / kPerWord>>
  TWINATTN_DEVICE Words load_words(const Rows& tensor, int64_t offset, int features) const {
    const Bits* own =
        static_cast<const Bits*>(tensor.data) + offset + first_feature() * tensor.feature_stride;
    const int count = features - first_feature();
    if (is_whole(own, tensor, count)) return *reinterpret_cast<const Words*>(own);
    Words words{};
    if (count <= 0) return words;
#pragma unroll
    for (int e = 0; e < kHeld; ++e, own += tensor.feature_stride) {
      if (e < count) words.at[e / kPerWord] |= uint32_t(*own) << e % kPerWord * (32 / kPerWord);
    }
    return words;
  }

  TWINATTN_DEVICE void load(float* values, const Rows& tensor, int64_t offset, int features) const {
    unpack(values, load_words<uint16_t>(tensor, offset, features));
  }

  TWINATTN_DEVICE void unpack(float* values, const gpu::Pack<uint32_t, kHeld / 2>& words) const {
    if (dtype == DType::float16) {
#pragma unroll
      for (int e = 0; e < kHeld; ++e)
        values[e] = gpu::to_float(gpu::bit_cast<gpu::Half>(uint16_t(words.at[e / 2] >> e % 2 * 16)));
    } else {
#pragma unroll
      for (int e = 0; e < kHeld; ++e)
        values[e] = gpu::bit_cast<float>(e % 2 ? words.at[e / 2] & 0xffff0000 : words.at[e / 2] << 16);
    }
  }

  TWINATTN_DEVICE void load_float8(float* values, const Rows& tensor, int64_t offset, int features) const {
    const auto words = load_words<uint8_t>(tensor, offset, features);
#pragma unroll
    for (int e = 0; e < kHeld; ++e) values[e] = from_e4m3(uint8_t(words.at[e / 4] >> e % 4 * 8));
  }

  TWINATTN_DEVICE void store(const float* values, const Rows& tensor, int64_t offset, int features) const {
    using Bits = gpu::Pack<uint16_t, kHeld>;
    const Bits bits = dtype == DType::float16
                          ? gpu::bit_cast<Bits>(gpu::pack_from_floats<gpu::Half, kHeld>(values))
                          : gpu::bit_cast<Bits>(gpu::pack_from_floats<gpu::BFloat16, kHeld>(values));
    uint16_t* own = static_cast<uint16_t*>(tensor.data) + offset + first_feature() * tensor.feature_stride;
    const int count = features - first_feature();
    if (is_whole(own, tensor, count)) {
      *reinterpret_cast<Bits*>(own) = bits;
      return;
    }
#pragma unroll
    for (int e = 0; e < kHeld; ++e) {
      if (e < count) own[e * tensor.feature_stride] = bits.at[e];
    }
  }

 private:
  TWINATTN_DEVICE int in_rows(unsigned threads) const {
    return threads * kHeld / kLeastWidth >> width / (2 * kLeastWidth);
  }

  TWINATTN_DEVICE float widened(uint16_t bits) const {
    return dtype == DType::float16 ? gpu::to_float(gpu::bit_cast<gpu::Half>(bits))
                                   : gpu::to_float(gpu::bit_cast<gpu::BFloat16>(bits));
  }

  static TWINATTN_DEVICE bool is_whole(const void* own, const Rows& tensor, int count) {
    return count >= kHeld && tensor.feature_stride == 1 && reinterpret_cast<uintptr_t>(own) % 16 == 0;
  }

  template <class Combine>
  TWINATTN_DEVICE float reduce(float x, Combine combine) const {
    constexpr int kWarps = kThreads / gpu::kWarpSize;
    __shared__ float of_warps[kWarps];
    x = gpu::warp_reduce(x, combine);
    if (gpu::lane_index() == 0) of_warps[gpu::warp_index()] = x;
    __syncthreads();
    x = of_warps[0];
    for (int warp = 1; warp < kWarps; ++warp) x = combine(x, of_warps[warp]);
    return x;
  }
};

template <class Pass, int kResidentBlocks>
TWINATTN_KERNEL(GpuTeam::kThreads, kResidentBlocks)
void run_pass(const TWINATTN_GRID_CONSTANT Pass pass, DType dtype) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  if (gpu::block_index() < pass.tasks()) pass.run(GpuTeam{dtype, kLeastWidth}, gpu::block_index());
}

template <int kResidentBlocks = 3, class Pass>
void launch_pass(const Pass& pass, DType dtype, const Context& context, int shared_bytes = 0) {
  gpu::launch<run_pass<Pass, kResidentBlocks>>(
      "converting FP8 operands", {pass.tasks(), GpuTeam::kThreads, shared_bytes, gpu::Start::early}, context,
      pass, dtype);
}

}  // namespace twinattn::attention::fp8
