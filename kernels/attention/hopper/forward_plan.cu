#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/hopper/forward_costs.h"
#include "kernels/attention/hopper/key_source.h"

namespace twinattn::attention::hopper {
namespace {

// Batch invariance needs one kernel, one tiling and no split-KV. It is not promised with the general
// features.
bool is_invariant(const Params& p) { return p.batch_invariant && !needs_general_forward(p); }

// The layout with the fewest tiles. One head to a tile wins unless another has `worthwhile` times as many or
// fewer, as TMA then stores the output.
RowLayout plan_rows(const Params& p, int queries, int warpgroups, double worthwhile = 0.95) {
  constexpr int kMemoryBoundKeys = 256;
  RowLayout best(64, 1, 1, warpgroups);
  if (needs_general_forward(p) || p.block_mask || p.group == 1) return best;
  // Few keys leave a call bound by memory, which prefers a group's heads to be read and written together.
  if (p.kv_tokens <= kMemoryBoundKeys) best = {64, 1, p.group, warpgroups};
  double least = worthwhile * (p.group / best.heads()) * best.tiles<int64_t>(queries);
  for (int heads = 1; heads <= std::min(p.group, 64); ++heads) {
    if (p.group % heads != 0) continue;
    const RowLayout layout(64 / heads, heads, p.group / heads, warpgroups);
    if (layout.tiles<int64_t>(queries) < least)
      least = worthwhile * layout.tiles<int64_t>(queries), best = layout;
  }
  return best;
}

// A box of a group that divides 64 is already full.
bool has_exact_layout(const Params& p) {
  return 64 % p.group != 0 && p.group < 128 && int64_t(p.q_tokens) * p.group <= 1 << 30;
}

// The mean item's share of the longest one's `steps`.
template <ForwardKind kKind>
double evenness_of(const Typical& typical, const RowLayout& rows, int queries, int tile_keys, int steps) {
  if (typical.evenness == 1 || steps == 1) return 1;
  // Along a diagonal, a tile that spans more tokens computes more scores that it then hides.
  const int tokens = rows.slab_tokens * ceil_div(rows.tile_slabs, int(rows.slabs_across));
  const double spanned = tokens + tile_keys - std::gcd(std::gcd(tokens, tile_keys), typical.keys);
  // The plain kernels leave the shortest tile partly empty, where that costs next to nothing.
  const double room = std::max(double(rows.tile_slabs) * rows.tiles<int64_t>(queries), 1.0);
  const double filled = kKind == ForwardKind::plain ? rows.slabs<int64_t>(queries) / room : 1;
  return std::min(filled * (typical.evenness + spanned / 2 / (double(steps) * tile_keys)), 0.99);
}

// `sequences` of `queries` queries are the least work that the main loop may be left with.
template <ForwardKind kKind>
TilesPlan plan_tiles_of(const Params& p, int sequences, int queries, bool gathers, int multiprocessors) {
  constexpr double kMostPartialBytes = 64 << 20;
  constexpr int kChoices = kKind == ForwardKind::irregular ? 1 : 4;
  const Typical typical(p);
  const double part_bytes = 2 * query_bytes(p, p.value_size);
  const int most_splits =
      is_invariant(p) ? 1
                      : int(clamp<double>(kMostPartialBytes / std::max(part_bytes, 1.0), 1, multiprocessors));
  // Only a call on a cache has offsets that follow lengths without packed keys, and a cache is never copied.
  const bool may_align = (!p.offset_from_lengths || p.cu_seqlens_k) && kKind != ForwardKind::irregular;
  // A window's first tile is gathered, as the keys before it must not be read.
  const bool suits_lean = !gathers && !p.bounded_left() && !p.block_mask && p.softcap.narrow == 0;
  TilesPlan best{};
  best.time = INFINITY;
  auto consider = [&](auto tiling, int index, const RowLayout& rows) {
    using Costs = TileCosts<decltype(tiling)>;
    const int steps = std::max(ceil_div(typical.keys_seen, tiling.kKeys), 1);
    const double items = double(sequences) * (p.heads / rows.heads()) * rows.tiles<int64_t>(queries);
    const double all_rows = double(sequences) * queries * p.heads;
    const bool loads_slowly = splits_sectors(p) && !fits_ring(steps, tiling.kStages);
    for (const bool aligns : {false, true}) {
      const Work work{items,
                      double(multiprocessors),
                      steps,
                      evenness_of<kKind>(typical, rows, queries, tiling.kKeys, steps),
                      Costs::step() * (loads_slowly && !aligns ? Costs::kSplitSectorsFactor : 1),
                      Costs::item(p, rows, all_rows / std::max(items, 1.0), steps),
                      2 * kPerByte * 4 * all_rows * p.value_size};
      const int splits = work.best_parts(most_splits);
      const double time = Costs::kStart + beside_memory(p, work.time(splits)) +
                          (aligns ? Costs::kAligning + 2 * kPerByte * key_bytes(p) : 0);
      if (time < best.time) best = {kKind, index, {Axis::queries, rows, {}}, splits, aligns, false, time};
      if (!loads_slowly || !may_align) break;
    }
  };
  int choices = 0;
  ForwardTilings<kKind>::find([&](auto tiling, int index) {
    if (!tiling.covers(p) || (tiling.kIsLean && !suits_lean)) return false;
    const RowLayout usual = plan_rows(p, queries, tiling.kWarpgroups);
    consider(tiling, index, usual);
    // A few tiles fewer may save a whole round of blocks.
    const RowLayout densest = plan_rows(p, queries, tiling.kWarpgroups, 1);
    if (densest.slab_heads != usual.slab_heads || densest.heads() != usual.heads())
      consider(tiling, index, densest);
    if (kKind == ForwardKind::plain && has_exact_layout(p))
      consider(tiling, index, RowLayout::exact(p.group, tiling.kWarpgroups));
    return ++choices == kChoices;
  });
  return best;
}

TilesPlan plan_tiles(const Params& p, int sequences, int queries, SequenceFilter filter, int multiprocessors,
                     bool gathers = false) {
  const bool irregular = gathers || is_invariant(p) || p.draft_mask || p.block_mask;
  const auto plan_kind = needs_general_forward(p) ? plan_tiles_of<ForwardKind::general>
                         : irregular              ? plan_tiles_of<ForwardKind::irregular>
                                                  : plan_tiles_of<ForwardKind::plain>;
  TilesPlan plan = plan_kind(p, sequences, queries, gathers, multiprocessors);
  plan.tiles.filter = filter;
  plan.gathers = gathers;
  return plan;
}

int most_decoded_rows(const Params& p) { return p.has_fp8_keys() ? 16 : kDecodeRows; }

// The queries that the decoding kernel takes of a sequence. The general main loop cannot group rows, so there
// it also takes several tiles of rows from few tokens.
int decoded_queries(const Params& p) {
  constexpr int kFewGeneralQueries = 32;
  return std::max(most_decoded_rows(p) / p.group, needs_general_forward(p) ? kFewGeneralQueries : 1);
}

// The decoding kernel takes the sequences with few rows, and the main loop the others.
ForwardPlan plan_by_rows(const Params& p, bool has_main_loop, bool gathers, int multiprocessors) {
  const int most = decoded_queries(p);
  const int64_t rows = int64_t(p.q_tokens) * p.group;
  // With at most a token a sequence on average, the decoded ones have one each or are few.
  const bool one_token = p.cu_seqlens_q && p.q_tokens <= p.batch && p.group <= 16;
  ForwardPlan plan;
  if (p.q_tokens <= most || !has_main_loop) {
    plan.decode = {rows <= 16 || one_token ? 16 : most_decoded_rows(p), {}};
  } else if (!p.cu_seqlens_q) {
    plan.tiles = plan_tiles(p, p.batch, p.q_tokens, {}, multiprocessors, gathers);
  } else {
    plan.decode = {one_token ? 16 : most_decoded_rows(p), {most, kMaxTokens, true}};
    const int64_t prefilled = std::max<int64_t>(p.q_tokens - int64_t(p.batch) * most, most + 1);
    plan.tiles = plan_tiles(p, 1, int(prefilled), plan.decode->filter.others(), multiprocessors, gathers);
    // The layout suits the longest chunk that there can be, and the splits the shortest.
    plan.tiles->tiles.rows = plan_rows(p, Typical(p).queries + most, plan.tiles->tiles.rows.tile_slabs);
  }
  return plan;
}

}  // namespace

ForwardPlan plan_forward(const Params& p, int multiprocessors) {
  const Typical typical(p);
  ForwardPlan plan;
  const bool only_tiles = is_invariant(p) || p.block_mask;
  if (!only_tiles && suits_warp_decode(p)) {
    plan.warp_decode = plan_warp_decode(p, multiprocessors);
    return plan;
  }
  // On more of the GPU, the main loop gains about what it costs the host.
  const bool is_small = is_small_and_short(p, multiprocessors / 8);
  if (!only_tiles && !is_small && may_go_either_way(p)) {
    plan.short_keys = plan_short_forward(p, multiprocessors);
    plan.tiles = plan_tiles(p, p.batch, p.q_tokens, {}, multiprocessors);
    plan.short_keys->time < plan.tiles->time ? plan.tiles.reset() : plan.short_keys.reset();
    return plan;
  }
  if (!only_tiles && (is_small || suits_short_forward(p))) {
    plan.short_keys = plan_short_forward(p, multiprocessors);
    if (!p.cu_seqlens_q) return plan;
    plan.tiles = plan_tiles(p, p.batch, typical.queries, plan.short_keys->filter.others(), multiprocessors);
    plan.tiles->splits = 1;
    return plan;
  }
  // The plain main loop keeps up with memory on half a tile of rows, unless the heads are narrow. Past head
  // size 128 it does on any, as a multiprocessor then holds only one block of the decoding kernel.
  const int64_t rows = int64_t(typical.queries) * p.group;
  const bool suits_tiles = !needs_general_forward(p) && p.head_size > (rows > 16 ? 32 : 128);
  const bool decodes =
      typical.queries <= decoded_queries(p) && p.q_tokens > 0 && p.kv_tokens > 0 && !suits_tiles;
  if (decodes && !only_tiles) return plan_by_rows(p, true, false, multiprocessors);
  plan.tiles = plan_tiles(p, p.batch, typical.queries, {}, multiprocessors);
  return plan;
}

ForwardPlan plan_cached(const Params& p, int multiprocessors) {
  // A cache is never copied, so the main loop gathers what TMA cannot read.
  auto readable = [&](const Rows& rows, int features, int tokens) {
    return gpu_steps::is_vectorized(rows, features, 2) && (rows.token_stride > 0 || tokens <= 1);
  };
  const int slots = p.page_table ? p.page_size : p.kv_tokens;
  const bool in_place =
      !p.has_fp8_keys() && readable(p.k, p.head_size, slots) && readable(p.v, p.value_size, slots);
  // A box of a page can be cut at one end only, and left padding may hold NaN.
  const bool whole_boxes = !p.page_table || (p.page_size % kPageGrain == 0 && p.pages > 0 && !p.kv_starts);
  const bool gathers = !in_place || !whole_boxes;
  if (is_invariant(p))
    return {{}, {}, plan_tiles(p, p.batch, Typical(p).queries, {}, multiprocessors, gathers)};
  const bool has_main_loop =
      readable(p.out, p.value_size, p.q_tokens) && !(needs_general_forward(p) && (gathers || p.draft_mask));
  return plan_by_rows(p, has_main_loop, gathers, multiprocessors);
}

}  // namespace twinattn::attention::hopper
