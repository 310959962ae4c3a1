#include "kernels/attention/portable/schedule.h"
#include "kernels/attention/portable/split.h"

namespace twinattn::attention::portable {
namespace {

constexpr int kMostParts = 64;
// Limits on the grid and on scratch. Blocks that a short sequence does not need return at once.
constexpr int64_t kMostBlocks = 1 << 14, kMostPartials = 1 << 16;
// With this many blocks a GPU is busy anyway, and only caches that would hold up the rest are cut.
constexpr int64_t kBusyBlocks = 256;

// A block merges one row, and a thread one feature of it.
TWINATTN_KERNEL(kMaxHeadSize, 1)
void merge_kernel(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT Split split,
                  const TWINATTN_GRID_CONSTANT Schedule schedule) {
  const Assignment work = schedule.assignment();
  if (!work.exists) return;
  const Sequence s = sequence_of(p, work.b);
  const int count = split.parts_of(p, s).count, token = s.q_start + work.tile, feature = threadIdx.x;
  if (work.tile >= s.q_length || count == 1) return;

  const float* partials = split.partial(p, work.b, token, work.h, 0);
  const int stride = p.value_size + 2;
  float maximum = -kInfinity, sum = 0, out = 0;
  for (int part = gpu::lane_index(); part < count; part += gpu::kWarpSize) {
    maximum = fmaxf(maximum, partials[part * stride + p.value_size]);
  }
  maximum = gpu::warp_max(maximum);
  if (feature >= p.value_size) return;
#pragma unroll 8
  for (int part = 0; part < count; ++part) {
    const float* partial = partials + part * stride;
    const float weight = gpu::fast_exp2((partial[p.value_size] - finite_maximum(maximum)) * kLog2E);
    sum += weight * partial[p.value_size + 1];
    out += weight * partial[feature];
  }
  const FinishedRow<float> row = finish_row(p, work.b, work.h, maximum, sum);
  const int64_t offset = p.out.offset(work.b, token, work.h) + feature * p.out.feature_stride;
  gpu::store_float(p.out.data, p.dtype, offset, out * row.out_scale);
  if (feature == 0) store_stats(p, work.b, token, work.h, row.stats);
}

}  // namespace

Split plan_split(const Params& p, int64_t blocks, Context& context) {
  const int64_t rows = int64_t(p.cu_seqlens_q ? 1 : p.batch) * p.q_tokens * p.heads;
  Split split{1, blocks < kBusyBlocks ? 256 : 1024, nullptr};
  if (rows == 0 || blocks == 0) return split;
  const int64_t wanted = std::min(ceil_div(p.kv_tokens, split.least_keys), kMostParts);
  split.most_parts =
      int(std::max<int64_t>(std::min({wanted, kMostBlocks / blocks, kMostPartials / rows}), 1));
  if (split.most_parts > 1)
    split.partials = context.scratch<float>(rows * split.most_parts * (p.value_size + 2));
  return split;
}

void merge_parts(const Params& p, const Split& split, Context& context) {
  if (split.most_parts == 1) return;
  const Schedule schedule = plan_schedule(p, Side::queries, 1, context);
  gpu::launch<merge_kernel>("merging the parts of a cache",
                            {schedule.blocks(), round_up(p.value_size, gpu::kWarpSize)}, context, p, split,
                            schedule);
}

}  // namespace twinattn::attention::portable
