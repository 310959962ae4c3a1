#include "kernels/attention/backends.h"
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
  // Behind a long prefix most items are equal, and the parts would dwarf q.
  const bool causal =
      p.window_right != kUnbounded && p.window_left == kUnbounded && p.kv_tokens <= 2 * p.q_tokens;
  const int mean_queries = p.cu_seqlens_q ? p.q_tokens / greater(p.batch, 1) : p.q_tokens;
  return causal && !g.deterministic && p.group > kLargestSteadyGroup && mean_queries >= kLongQueries;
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

template <class T>
void backward_of(const Params& p, const Gradients& g, Context& context) {
  const int heads = heads_per_item(p, g), parts = ceil_div(p.group, heads);
  const bool packed = bool(p.cu_seqlens_q);
  const int64_t rows = int64_t(packed ? 1 : p.batch) * p.kv_tokens * p.kv_heads;
  auto scratch_rows = [&](int features) {
    const int64_t token_stride = int64_t(p.kv_heads) * parts * features;
    return Rows{context.scratch<T>(rows * parts * features), packed ? 0 : p.kv_tokens * token_stride,
                token_stride, features, 1};
  };
  auto add = [&](const Rows& from, const Rows& to, int features) {
    gpu::launch<add_parts<T>>("adding key gradients", {ceil_div(rows * features / 8, kThreads), kThreads},
                              context, static_cast<const T*>(from.data), parts, to, features, p.kv_heads,
                              p.kv_tokens, rows);
  };

  Gradients written = g;
  if (parts > 1) written.dk = scratch_rows(p.head_size), written.dv = scratch_rows(p.value_size);
  if (parts > 1 && packed) {
    // A packed batch's padding was filled already, and the sums will be written over it.
    Params in_parts = p;
    in_parts.kv_heads *= parts;
    gpu_steps::fill_unserved_gradients(in_parts, written, context);
  }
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
