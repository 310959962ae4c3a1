// The sinks' gradient, as two sums in a fixed order.
#include "kernels/attention/gpu/row_dot.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/online_softmax.h"
#include "kernels/attention/sequence.h"

namespace twinattn::attention::gpu_steps {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / gpu::kWarpSize, kRows = kThreads / kLanesPerRow;
constexpr int kEnoughBlocks = 2048;

// `partials` is (head, sequence, share, warp).
template <class T>
TWINATTN_KERNEL(kThreads, 1)
void sum_rows(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT Gradients g, int shares,
              float* partials) {
  const int64_t block = gpu::block_index(), pair = block / shares;
  if (pair >= int64_t(p.batch) * p.heads) return;
  const int b = int(pair % p.batch), h = int(pair / p.batch);
  const Sequence s = sequence_of(p, b);
  const float sink = p.sinks.at<float>(b, h);
  float sum = 0;
  for (int first = int(block % shares) * kRows; first < s.q_length; first += shares * kRows) {
    const int i = first + threadIdx.x / kLanesPerRow, token = s.q_start + i;
    const float dot = row_dot<T>(p, g, b, token, h, i < s.q_length);
    if (i >= s.q_length) continue;
    const RowStats<float> saved = load_stats<float>(p, b, token, h), stats = saved.for_weights();
    sum -= expf((sink - stats.maximum) - stats.log_sum) * row_delta(g, b, token, h, saved, dot);
  }
  sum = gpu::warp_sum<gpu::kWarpSize, kLanesPerRow>(sum);
  if (gpu::lane_index() == 0) partials[block * kWarps + gpu::warp_index()] = sum;
}

// A warp sums the `terms` partials of one element.
TWINATTN_KERNEL(gpu::kWarpSize, 1)
void sum_partials(const float* partials, int64_t terms, PerHead dsinks, int batch, int heads) {
  const int64_t element = gpu::block_index();
  if (element >= int64_t(batch) * heads) return;
  float sum = 0;
  for (int64_t term = threadIdx.x; term < terms; term += gpu::kWarpSize)
    sum += partials[element * terms + term];
  sum = gpu::warp_sum(sum);
  if (threadIdx.x == 0) dsinks.at<float>(element % batch, element / batch) = sum;
}

}  // namespace

void write_dsinks(const Params& p, const Gradients& g, Context& context) {
  if (!g.dsinks) return;
  const int64_t pairs = int64_t(p.batch) * p.heads;
  const int shares =
      int(clamp<int64_t>(kEnoughBlocks / std::max<int64_t>(pairs, 1), 1, p.q_tokens / kRows + 1));
  float* partials = context.scratch<float>(pairs * shares * kWarps);
  const char* action = "computing the sinks' gradient";
  gpu::with_float_type(p.dtype, [&](auto type) {
    gpu::launch<sum_rows<decltype(type)>>(action, {pairs * shares, kThreads}, context, p, g, shares,
                                          partials);
  });
  const bool summed = g.dsinks.batch_stride == 0;
  const int batch = summed ? 1 : p.batch;
  gpu::launch<sum_partials>(action, {int64_t(batch) * p.heads, gpu::kWarpSize}, context, partials,
                            int64_t(summed ? p.batch : 1) * shares * kWarps, g.dsinks, batch, p.heads);
}

}  // namespace twinattn::attention::gpu_steps
