#include "kernels/attention/backends.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/gpu/steps.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/gpu/launch.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kThreads = 256;

// Causal items differ in length, so they drift apart with every head that they go through, and stop sharing
// q and dq in L2. With groups of 8 that costs up to 27% on an H100. The deterministic passes do not feel it.
bool would_drift(const Params& p, const Gradients& g) {
  constexpr int kLargestSteadyGroup = 4, kLongQueries = 512;
  const bool causal = p.window_right != kUnbounded && p.window_left == kUnbounded;
  // Behind a long prefix most items are equal, and the parts would dwarf q.
  if (!causal || p.kv_tokens > 2 * p.q_tokens) return false;
  const int mean_queries = p.cu_seqlens_q ? p.q_tokens / greater(p.batch, 1) : p.q_tokens;
  return !g.deterministic && p.group > kLargestSteadyGroup && mean_queries >= kLongQueries;
}

// An item usually takes a KV head's whole group. Where the items would drift, or be too few to fill the GPU,
// the group is dealt out to several items and their gradients are added afterwards.
int heads_per_item(const Params& p, const Gradients& g) {
  constexpr int kEnoughItems = 256, kFewQueries = 256;
  int heads = would_drift(p, g) ? 2 : p.group;
  if (p.cu_seqlens_q || p.q_tokens < kFewQueries) return heads;
  const int64_t tiles = int64_t(p.batch) * ceil_div(p.kv_tokens, 128);
  while (heads > 1 && tiles * p.kv_heads * ceil_div(p.group, heads) < kEnoughItems) --heads;
  // The fewest heads that make as many parts.
  return ceil_div(p.group, ceil_div(p.group, heads));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_parts(const T* parts, int count, Rows sums, int features, int heads, int tokens, int64_t rows) {
  using Chunk = gpu::Pack<T, 8>;
  const int chunks = features / 8;
  const int64_t index = gpu::block_index() * kThreads + threadIdx.x, row = index / chunks;
  if (row >= rows) return;
  float totals[8] = {};
  for (int part = 0; part < count; ++part) {
    const Chunk chunk = reinterpret_cast<const Chunk*>(parts)[(row * count + part) * chunks + index % chunks];
    for (int e = 0; e < 8; ++e) totals[e] += gpu::to_float(chunk.at[e]);
  }
  T* to = sums.row<T>(row / heads / tokens, row / heads % tokens, row % heads);
  reinterpret_cast<Chunk*>(to)[index % chunks] = gpu::pack_from_floats<T, 8>(totals);
}

// `g`, with dk and dv in scratch that has `parts` heads for each KV head.
Gradients in_parts(Params p, Gradients g, int parts, Context& context) {
  p.kv_heads *= parts;
  g.dk = gpu_steps::scratch_rows(gpu_steps::key_extent(p, p.head_size), context);
  g.dv = gpu_steps::scratch_rows(gpu_steps::key_extent(p, p.value_size), context);
  // A packed batch's padding was filled already, and the sums will be written over it.
  if (p.cu_seqlens_q) gpu_steps::fill_unserved_gradients(p, g, context);
  return g;
}

template <class T>
void backward_of(const Params& p, const Gradients& g, Context& context) {
  const int heads = heads_per_item(p, g), parts = ceil_div(p.group, heads);
  auto add = [&](const Rows& from, const Rows& to, int features) {
    const int64_t rows = int64_t(gpu_steps::key_extent(p, features).batch) * p.kv_tokens * p.kv_heads;
    gpu::launch<add_parts<T>>("adding key gradients", {ceil_div(rows * features / 8, kThreads), kThreads},
                              context, static_cast<const T*>(from.data), parts, to, features, p.kv_heads,
                              p.kv_tokens, rows);
  };

  const Gradients written = parts > 1 ? in_parts(p, g, parts, context) : g;
  const QueryTiles query_tiles =
      (needs_general_backward(p) ? run_backward<T, true> : run_backward<T, false>)(p, written, heads,
                                                                                   context);
  if (parts > 1) add(written.dk, g.dk, p.head_size), add(written.dv, g.dv, p.value_size);
  if (g.dbias) write_bias_gradient(p, g, query_tiles, context);
}

}  // namespace

void backward(const Params& p, const Gradients& g, Context& context) {
  with_half_type(p.dtype, [&](auto zero) { backward_of<decltype(zero)>(p, g, context); });
}

}  // namespace twinattn::attention::hopper
