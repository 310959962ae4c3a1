#include "kernels/attention/gpu/gradient_parts.h"

#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/core/schedules.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention {
namespace {

constexpr int kThreads = 256;

struct Sum {
  const float* parts;
  Rows total;
  gpu_steps::Extent extent;
  int count;
  int sharers;  // the lanes that divide a vector's parts among them
  int64_t blocks = 0;
};

struct Sums {
  Sum at[3];
};

template <class T>
TWINATTN_DEVICE void add_vector(const Sums& sums) {
  constexpr int kWidth = gpu_steps::kVectorBytes / sizeof(T);
  using Vector = gpu::Pack<T, kWidth>;
  using Four = gpu::Pack<float, 4>;
  int64_t block = gpu::block_index();
  int which = 0;
  for (; which < 2 && block >= sums.at[which].blocks; ++which) block -= sums.at[which].blocks;
  const Sum& sum = sums.at[which];
  const gpu_steps::Extent& extent = sum.extent;

  const int vectors = extent.features / kWidth, abreast = gpu::kWarpSize / sum.sharers;
  const int64_t index =
      (block * (kThreads / gpu::kWarpSize) + gpu::warp_index()) * abreast + gpu::lane_index() % abreast;
  const int64_t row = index / vectors;
  const int vector = int(index - row * vectors), sharer = gpu::lane_index() / abreast;
  const bool real = row < int64_t(extent.batch) * extent.tokens * extent.heads;
  float totals[kWidth] = {};
#pragma unroll 4
  for (int part = sharer; real && part < sum.count; part += sum.sharers) {
    const float* first = sum.parts + ((row * sum.count + part) * vectors + vector) * kWidth;
    for (int at = 0; at < kWidth; at += 4) {
      const Four values = *reinterpret_cast<const Four*>(first + at);
      for (int e = 0; e < 4; ++e) totals[at + e] += values.at[e];
    }
  }
  for (int distance = abreast; distance < gpu::kWarpSize; distance *= 2) {
    for (float& total : totals) total += gpu::shuffle_xor(total, distance);
  }
  if (!real || sharer > 0) return;
  const int64_t token = row / extent.heads, b = token / extent.tokens;
  T* to = sum.total.row<T>(b, token - b * extent.tokens, row - token * extent.heads);
  reinterpret_cast<Vector*>(to)[vector] = gpu::pack_from_floats<T, kWidth>(totals);
}

template <class T>
TWINATTN_KERNEL(kThreads, 1)
void add_parts(const TWINATTN_GRID_CONSTANT Sums sums, bool beside_previous) {
  gpu::let_next_kernel_start();
  if (!beside_previous) gpu::wait_for_previous_kernel();
  add_vector<T>(sums);
  // Later kernels wait for this one alone.
  if (gpu::block_index() == 0) gpu::wait_for_previous_kernel();
}

Sum sum_of(const Rows& parts, const Rows& total, const gpu_steps::Extent& extent, int count) {
  constexpr int kFewParts = 8, kMostSharers = 16;
  Sum sum{static_cast<const float*>(parts.data), total, extent, count, 1};
  while (sum.sharers < kMostSharers && count > kFewParts * sum.sharers) sum.sharers *= 2;
  const int64_t bytes =
      int64_t(extent.batch) * extent.tokens * extent.heads * extent.features * extent.element_bytes;
  if (count > 1) sum.blocks = ceil_div(bytes / gpu_steps::kVectorBytes * sum.sharers, kThreads);
  return sum;
}

}  // namespace

GradientParts::GradientParts(const Params& p, const Gradients& g, int query_parts, int key_parts,
                             Context& context)
    : p_(p), g_(g), written_(g), query_parts_(query_parts), key_parts_(key_parts) {
  if (query_parts == 1 && key_parts == 1) return;
  record_schedule(ScheduleKind::gradient_parts, context);
  Params wide = p;
  wide.dtype = DType::float32;
  wide.heads *= query_parts;
  wide.kv_heads *= key_parts;
  if (query_parts > 1)
    written_.dq = gpu_steps::scratch_rows(gpu_steps::query_extent(wide, p.head_size), context);
  if (key_parts > 1) {
    written_.dk = gpu_steps::scratch_rows(gpu_steps::key_extent(wide, p.head_size), context);
    written_.dv = gpu_steps::scratch_rows(gpu_steps::key_extent(wide, p.value_size), context);
  }
  // A packed batch's padding was filled already, and the sums will be written over it.
  Gradients unfilled;
  if (query_parts > 1) unfilled.dq = written_.dq;
  if (key_parts > 1) unfilled.dk = written_.dk, unfilled.dv = written_.dv;
  if (p.cu_seqlens_q) gpu_steps::fill_unserved_gradients(wide, unfilled, context);
}

void GradientParts::add_up(bool beside_previous, Context& context) const {
  const Sums sums{{sum_of(written_.dq, g_.dq, gpu_steps::query_extent(p_, p_.head_size), query_parts_),
                   sum_of(written_.dk, g_.dk, gpu_steps::key_extent(p_, p_.head_size), key_parts_),
                   sum_of(written_.dv, g_.dv, gpu_steps::key_extent(p_, p_.value_size), key_parts_)}};
  const int64_t blocks = sums.at[0].blocks + sums.at[1].blocks + sums.at[2].blocks;
  gpu::with_float_type(p_.dtype, [&](auto zero) {
    gpu::launch<add_parts<decltype(zero)>>("adding parts of the gradients",
                                           {blocks, kThreads, 0, gpu::Start::early}, context, sums,
                                           beside_previous);
  });
}

}  // namespace twinattn::attention
