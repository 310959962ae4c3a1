#include "kernels/attention/portable/plan.h"

#include "kernels/attention/portable/atom.h"
#include "kernels/attention/portable/schedule.h"

namespace twinattn::attention::portable {
namespace {

// A split reads at least four times the bytes that a full tile's float32 output takes.
constexpr int kLeastKeysPerSplit = 256;
// What the small kernel is taken to cost, for the same products as the large one.
constexpr double kSmallCost = 1.5;
// Enough blocks for each multiprocessor that the last wave of a bias's gradient is a small share.
constexpr int kBiasBlocks = 8;
// A part of a bias's gradient reads this many tiles of scores, at least, for the one that it writes.
constexpr int kLeastTermsPerPart = 4;

// Grouping a forward pass's rows costs only a coarser map of hidden tiles, so it pays if it leaves this
// share.
constexpr double kGroupedShare = 0.8;

constexpr KernelChoice kLargeAlone{SequenceFilter{}, std::nullopt},
    kSmallAlone{std::nullopt, SequenceFilter{}};

// Packed lengths are on the device. Their mean may hide long sequences among short or empty ones.
int64_t mean_length(const Params& p, int tokens) {
  return std::max(p.cu_seqlens_q ? ceil_div(tokens, std::max(p.batch, 1)) : tokens, 1);
}

// Takes the kernel whose tiles cost less, padding included. `group` heads fill the small kernel's rows.
KernelChoice choose_by_padding(const Params& p, Side side, TileShape large, TileShape small, int group) {
  if (large.rows == 0) return kSmallAlone;
  const int tokens = side == Side::queries ? p.q_tokens : p.kv_tokens;
  const int64_t length = mean_length(p, tokens);
  const double large_cost = double(round_up(length, large.rows)) * group * large.width;
  const double small_cost = double(round_up(length * group, small.rows)) * small.width * kSmallCost;
  if (large_cost <= small_cost) return kLargeAlone;
  if (!p.cu_seqlens_q || tokens <= small.rows) return kSmallAlone;
  SequenceFilter one_tile{kMaxTokens, kMaxTokens, true};
  (side == Side::queries ? one_tile.most_queries : one_tile.most_keys) = small.rows;
  return {one_tile.others(), one_tile};
}

// A KV head's group shares tiles of `rows` where that leaves at most `share` of them.
int choose_group(const Params& p, int rows, double share) {
  if (p.q_tokens == 0 || int64_t(p.q_tokens) * p.group > kMaxTokens) return 1;
  const int64_t queries = mean_length(p, p.q_tokens);
  return ceil_div(queries * p.group, rows) <= share * p.group * ceil_div(queries, rows) ? p.group : 1;
}

}  // namespace

KvSplitPlan plan_kv_splits(const Params& p, bool on_cache, TileShape tile, int multiprocessors) {
  const int group = choose_group(p, tile.rows, kGroupedShare);
  // Where a share ends depends on the other sequences.
  if (p.batch_invariant) return {false, group};
  // Shares always group their rows.
  const double tiles =
      double(p.batch) * (p.heads / group) * ceil_div(mean_length(p, p.q_tokens) * group, tile.rows);
  const bool idle = tiles < multiprocessors * tile.resident_blocks && (group == p.group || !p.is_general());
  if (on_cache || idle) return {true, p.group};
  return {false, group};
}

ForwardPlan plan_forward(const Params& p, TileShape large, TileShape small, int multiprocessors) {
  const int64_t queries = mean_length(p, p.q_tokens), sequences = std::max(p.batch, 1);
  const auto tiles = [&](int rows, int group) { return p.heads / group * ceil_div(queries * group, rows); };

  // Rows.
  const int group = choose_group(p, small.rows, kGroupedShare);

  // Splits. They fill the places that the tiles leave empty, in one wave.
  const int64_t places = int64_t(multiprocessors) * std::max(small.resident_blocks, 2);
  const int64_t keys = std::min(mean_length(p, p.kv_tokens), p.window_left + queries + p.window_right);
  const int64_t splits = std::min(places / sequences / tiles(small.rows, group), keys / kLeastKeysPerSplit);

  // Kernel. Only the small one splits, which pays once the large one would leave half of the GPU idle.
  const bool idle = large.rows == 0 || tiles(large.rows, 1) <= multiprocessors / 2 / sequences;
  const KernelChoice kernels = choose_by_padding(p, Side::queries, large, small, group);
  if (splits > 1 && (idle || kernels.small)) return {kSmallAlone, group, int(splits)};
  return {kernels, group, 1};
}

BackwardPlan plan_backward(const Params& p, const Gradients& g, TileShape large, TileShape small) {
  if (p.is_wide()) return {{}, 1, true};

  // Rows and kernel. Only the small one groups its rows, which must make up for its cost. Grouped rows skip
  // no tile where each head has its own mask, and the keys that a block mask hides may hold NaN.
  const bool must_skip = p.block_mask && (p.block_mask.kept.head_stride || p.mask.head_stride);
  const int group = must_skip ? 1 : choose_group(p, small.streamed_rows, 1 / kSmallCost);
  const KernelChoice kernels = group > 1 ? kSmallAlone : choose_by_padding(p, Side::keys, large, small, 1);

  // Passes. The float32 dQ gives each sequence whole strips. That padding may take as much as q or k does.
  const int rows = p.q_tokens * group;
  const double padding_rows = double(p.batch) * (p.cu_seqlens_q ? kAtom : round_up(rows, kAtom) - rows);
  const double padding_bytes = padding_rows * (p.heads / group) * sizeof(float);
  const double input_rows = std::max(double(p.q_tokens) * p.heads, double(p.kv_tokens) * p.kv_heads);
  const double input_bytes = input_rows * (p.cu_seqlens_q ? 1 : p.batch) * size_of(p.dtype);
  return {kernels, group, g.deterministic || padding_bytes > input_bytes};
}

int plan_bias_parts(int64_t tiles, int64_t terms, int multiprocessors) {
  const int64_t to_fill = int64_t(multiprocessors) * kBiasBlocks / std::max<int64_t>(tiles, 1);
  return int(std::max<int64_t>(std::min(to_fill, terms / kLeastTermsPerPart), 1));
}

}  // namespace twinattn::attention::portable
