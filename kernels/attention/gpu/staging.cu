#include "kernels/attention/gpu/staging.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention::gpu_steps {
namespace {

constexpr int kThreads = 256;

// A thread moves 16 bytes of the staged tensor, which is contiguous.
template <class Bits>
TWINATTN_KERNEL(kThreads, 1)
void copy_rows(Rows caller, void* staged, Extent extent, int64_t vectors, bool inward) {
  constexpr int kWidth = kVectorBytes / sizeof(Bits);
  const int64_t index = gpu::block_index() * kThreads + threadIdx.x;
  if (index >= vectors) return;
  const int per_row = ceil_div(extent.features, kWidth);
  const int64_t row = index / per_row, position = row / extent.heads, b = position / extent.tokens;
  const int first = int(index - row * per_row) * kWidth;
  Bits* elements = caller.row<Bits>(b, position - b * extent.tokens, row - position * extent.heads);

  auto& slot = static_cast<gpu::Pack<Bits, kWidth>*>(staged)[index];
  gpu::Pack<Bits, kWidth> vector{};
  if (!inward) vector = slot;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    if (first + e >= extent.features) continue;
    Bits& element = elements[(first + e) * caller.feature_stride];
    if (inward) {
      vector.at[e] = element;
    } else {
      element = vector.at[e];
    }
  }
  if (inward) slot = vector;
}

int64_t staged_bytes(const Extent& extent) {
  return int64_t(extent.batch) * extent.tokens * extent.heads * extent.padded_features() *
         extent.element_bytes;
}

void copy(const Rows& caller, const Rows& staged, const Extent& extent, bool inward, const Context& context) {
  const int64_t vectors = staged_bytes(extent) / kVectorBytes;
  const gpu::Launch shape{ceil_div(vectors, kThreads), kThreads};
  const char* action = "copying a strided tensor";
  if (extent.element_bytes == 2) {
    gpu::launch<copy_rows<uint16_t>>(action, shape, context, caller, staged.data, extent, vectors, inward);
  } else {
    gpu::launch<copy_rows<uint32_t>>(action, shape, context, caller, staged.data, extent, vectors, inward);
  }
}

bool is_usable(const Rows& rows, const Extent& extent) {
  return is_vectorized(rows, extent.features, extent.element_bytes) &&
         (rows.token_stride > 0 || extent.tokens <= 1);
}

}  // namespace

Rows scratch_rows(const Extent& extent, Context& context) {
  const int64_t head_stride = extent.padded_features(), token_stride = head_stride * extent.heads;
  void* data = context.scratch<char>(std::max<int64_t>(staged_bytes(extent), 1));
  return {data, extent.batch > 1 ? token_stride * extent.tokens : 0, token_stride, head_stride, 1};
}

void Staging::input(Rows& rows, const Extent& extent) {
  if (is_usable(rows, extent)) return;
  const Rows staged = scratch_rows(extent, context_);
  copy(rows, staged, extent, true, context_);
  rows = staged;
}

void Staging::output(Rows& rows, const Extent& extent) {
  if (is_usable(rows, extent)) return;
  const Rows staged = scratch_rows(extent, context_);
  outputs_[output_count_++] = {rows, staged, extent};
  rows = staged;
}

void Staging::write_back() const {
  for (int index = 0; index < output_count_; ++index) {
    const Output& output = outputs_[index];
    copy(output.caller, output.staged, output.extent, false, context_);
  }
}

}  // namespace twinattn::attention::gpu_steps
