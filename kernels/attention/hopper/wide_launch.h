#pragma once

#include "kernels/attention/hopper/costs.h"
#include "kernels/attention/hopper/wide_kernel.h"
#include "kernels/attention/hopper/wide_latent_kernel.h"
#include "kernels/attention/hopper/wide_merge.h"

// Turns a WidePlan into a forward kernel's arguments, and launches it.
namespace twinattn::attention::hopper {

inline WideSource wide_source(const Params& p, const Rows& rows, int features, int box_rows) {
  WideSource source{{}, rows, RowFormat::of(rows, features, p.kv_dtype)};
  if (p.has_fp8_keys() || (p.indices && p.indices.block_size < box_rows)) return source;
  const bool paged = bool(p.page_table);
  source.map =
      make_matrix_map({rows.data,
                       {features, paged ? p.page_size : p.kv_tokens, p.kv_heads, paged ? p.pages : p.batch},
                       {rows.feature_stride, rows.token_stride, rows.head_stride, rows.batch_stride}},
                      box_rows, 64);
  return source;
}

inline void describe_sources(WideArguments& a, const Params& p, int stored_values) {
  auto describe = [&](int box_rows) {
    a.sources[0] = wide_source(p, p.k, p.head_size, box_rows);
    a.sources[1] = a.p.values_in_keys ? a.sources[0] : wide_source(p, p.v, stored_values, box_rows);
    return a.sources[0].map && a.sources[1].map;
  };
  auto is_full = [](const RowFormat& format) {
    return format.vectorized && (format.features == kWideValueSize || format.features == kWideHeadSize);
  };
  a.loading = WideLoading::whole_boxes;
  if (!p.indices && p.page_size % kWideKeys == 0 && describe(kWideKeys)) return;
  const bool scattered = !describe(16) && p.indices && !p.has_fp8_keys();
  const bool full = is_full(a.sources[0].format) && is_full(a.sources[1].format);
  a.loading = scattered && full ? WideLoading::full_rows : WideLoading::general;
}

// Absent unless a tile's rows are a box of whole tokens.
inline MatrixMap map_queries(const Params& p) {
  const MatrixStack stack{p.q.data,
                          {round_up(p.head_size, 8), p.heads, p.q_tokens, p.cu_seqlens_q ? 1 : p.batch},
                          {1, p.q.head_stride, p.q.token_stride, p.q.batch_stride}};
  for (int axis = 1; axis < 4; ++axis) {
    if (stack.strides[axis] <= 0 && stack.sizes[axis] > 1) return {};
  }
  if (kWideRows % p.group != 0 && int64_t(p.q_tokens) * p.group > kWideRows) return {};
  MatrixMap result{{}, 1, !p.cu_seqlens_q, false};
  gpu::MapShape shape = map_shape(stack, p.group, 64);
  shape.box[2] = kWideRows / p.group;
  result.present = gpu::encode_tensor_map(result.map, stack.data, shape) == CUDA_SUCCESS;
  return result;
}

// An odd count of slabs costs one more, which only many can afford.
inline bool suits_pairs(const Params& p, const WidePlan& plan) {
  constexpr int kManySlabs = 16;
  if (p.has_fp8_keys() || p.indices || plan.skips_tiles || plan.splits > 1) return false;
  const int64_t slabs = plan.rows.tiles<int64_t>(Typical(p).queries);
  return slabs >= kManySlabs || (slabs % 2 == 0 && (!is_ragged(p) || plan.rows.slabs_across % 2 == 0));
}

inline bool suits_latent_kernel(const WideArguments& a) {
  const Params& p = a.p;
  return a.shares_keys && p.values_in_keys && a.loading == WideLoading::whole_boxes && a.queries &&
         !p.is_general() && !p.cu_seqlens_k && !p.q_lengths && !p.q_offsets;
}

template <class T>
void launch_latent(WideArguments a, Context& context) {
  using Block = LatentBlock<T>;
  a.page_tiles = a.p.page_size / kWideKeys;
  a.staggers = a.slabs_across > 2;
  sm90::launch<latent_kernel<Block>>(context, a.shares.blocks(), kWideThreads, sizeof(Block), a);
  merge_wide_partials<T, LatentPartials<T>>(a.p, a.shares, context);
}

template <class T>
void run_wide_forward(const Params& p, int stored_values, const WidePlan& plan, Context& context) {
  using Block = WideBlock<T>;
  constexpr int kLeastSplitTiles = 4;
  WideArguments a{};
  a.p = p;
  a.p.group = plan.rows.slab_heads;
  a.p.kv_heads = p.heads / a.p.group;
  a.slabs_across = plan.rows.slabs_across;
  a.shares_keys = plan.shares_keys;
  if (plan.shares_keys) {
    a.shares = plan_wide_split(a.p, a.slabs_across, context);
    a.aligned = align_shares(a.p, a.shares, a.slabs_across);
    a.shares.filter = plan.filter;
    a.split = {1, nullptr, a.shares.partial_out, a.shares.partial_state, a.shares.partial_stride};
  } else {
    if (plan.skips_tiles) a.tile_map = build_tile_map(p, kWideRows, kWideKeys, context);
    Stream stream{size_of(p.kv_dtype) * (p.head_size + (p.values_in_keys ? 0 : p.value_size)) / plan.splits};
    stream.least_part = kLeastSplitTiles * kWideKeys;
    a.paired = sm90::kHasClusters && suits_pairs(p, plan);
    a.schedule = make_paired_schedule(p, {Axis::queries, plan.rows, plan.filter}, p.kv_heads, plan.splits,
                                      stream, a.paired, context);
    a.split = make_split_kv(p, plan.splits, context);
    a.split.splits_used = a.schedule.parts_used;
  }
  const int blocks = plan.shares_keys ? a.shares.blocks() : a.schedule.blocks;
  if (context.sizing || blocks == 0) return;

  a.changes_every_tile = p.bias || p.alibi_slopes || ((p.mask || p.q_segments) && !a.tile_map);
  a.entry_keys = clamp(p.kv_tokens, 1, p.indices.block_size);
  a.queries = map_queries(a.p);
  a.query_rows = kWideRows / a.p.group * a.p.group;
  a.read_once = plan.shares_keys && a.shares.abreast % a.slabs_across == 0 &&
                int64_t(p.q_tokens) * a.p.group <= kWideRows * int64_t(p.cu_seqlens_q ? p.batch : 1);
  // Only here, since the scratch must not depend on the addresses.
  a.p.values_in_keys = p.values_in_keys || gpu_steps::values_view_keys(p);
  describe_sources(a, p, stored_values);
  if (suits_latent_kernel(a)) return launch_latent<T>(a, context);
  // A late summer holds its buffer longer, which a call that is bound by memory cannot afford.
  a.staggers = !plan.shares_keys || a.slabs_across > 1;
  sm90::launch_clusters<wide_kernel<Block>>(context, blocks, a.paired ? 2 : 1, kWideThreads, sizeof(Block),
                                            a);
  plan.shares_keys ? merge_wide_partials<T, FloatPartials>(a.p, a.shares, context)
                   : merge_splits(p, a.split, context, plan.filter);
}

}  // namespace twinattn::attention::hopper
