#include <numeric>

#include "kernels/attention/hopper/costs.h"
#include "kernels/attention/hopper/stored_ds.h"

namespace twinattn::attention::hopper {
namespace {

// Causal items differ in length, so they drift apart with every head that they go through, and stop sharing
// q and dq in L2. With groups of 8 that costs up to 27% on an H100. The deterministic passes do not feel it.
bool would_drift(const Params& p, const Gradients& g) {
  constexpr int kLargestSteadyGroup = 4, kLongQueries = 512;
  // Behind a long prefix most items are equal, and the parts would dwarf q.
  if (!p.bounded_right() || p.bounded_left() || p.kv_tokens > 2 * p.q_tokens) return false;
  return !g.deterministic && p.group > kLargestSteadyGroup && Typical(p).queries >= kLongQueries;
}

// A step is this many streamed rows, near enough for every tiling.
constexpr int kStepRows = 64;

template <class Buckets>
int held_keys_in(const Params& p) {
  int keys = 0;
  Buckets::with(Buckets::first_covering(p), [&](auto bucket) { keys = decltype(bucket)::DkDv::kHeld; });
  return keys;
}

int held_keys(const Params& p) {
  if (p.is_wide()) return kBackwardHeldRows;
  return p.is_general() ? held_keys_in<BackwardBuckets<true>>(p) : held_keys_in<BackwardBuckets<false>>(p);
}

// The multiply-adds of that many products, for one score.
int features_of(const Params& p, int products) { return products * (p.head_size + p.value_size) / 2; }

int steps_over(int rows) { return std::max(ceil_div(rows, kStepRows), 1); }

Work key_pass_work(const Params& p, int features, int multiprocessors) {
  const Typical typical(p);
  const int held = held_keys(p);
  const double step_cost = held * kStepRows * score_cost(features);
  return {double(p.batch) * p.kv_heads * ceil_div(typical.keys, held),
          double(multiprocessors),
          int64_t(steps_over(typical.queries_seen)) * p.group,
          typical.evenness,
          step_cost,
          2 * step_cost,
          4 * kPerByte * key_bytes(p)};
}

Work query_pass_work(const Params& p, int features, int multiprocessors) {
  const Typical typical(p);
  const double step_cost = kBackwardHeldRows * kStepRows * score_cost(features);
  return {double(p.batch) * p.heads * ceil_div(p.q_tokens, kBackwardHeldRows),
          double(multiprocessors),
          steps_over(typical.keys_seen),
          typical.evenness,
          step_cost,
          2 * step_cost,
          4 * kPerByte * query_bytes(p, p.head_size)};
}

BackwardSplit plan_key_pass(const Params& p, const Gradients& g, int multiprocessors) {
  const Work work = key_pass_work(p, features_of(p, 5), multiprocessors);
  const int row_steps = int(work.steps / p.group);
  int parts = work.best_parts(multiprocessors);
  if (would_drift(p, g)) parts = std::max(parts, ceil_div(p.group, 2));
  // Parts take whole heads, or equal runs of one head's rows.
  BackwardSplit best;
  double least = INFINITY;
  for (const int heads : {ceil_div(p.group, parts), std::max(p.group / parts, 1), p.group}) {
    if (would_drift(p, g) && heads > 2) continue;
    const int head_parts = ceil_div(p.group, heads), row_parts = clamp(parts / head_parts, 1, row_steps);
    Work split = work;
    split.steps = int64_t(heads) * ceil_div(row_steps, row_parts) * head_parts * row_parts;
    const double time = split.time(head_parts * row_parts);
    if (time < least) least = time, best = {heads, row_parts, head_parts * row_parts};
  }
  return best;
}

BackwardSplit plan_query_pass(const Params& p, int multiprocessors) {
  if (p.cu_seqlens_q) return {};
  const int parts = query_pass_work(p, features_of(p, 3), multiprocessors).best_parts(multiprocessors);
  return {1, parts, parts};
}

// Storing dS saves two products of seven, unless the slices that fit its buffer leave the GPU idle.
int plan_slice_groups(const Params& p, const PassesPlan& plan, int multiprocessors) {
  // Writing and reading a score's dS take as long as this many multiply-adds.
  constexpr int kWriteFeatures = 32, kReadFeatures = 304;
  // The buffer may be as large as a float32 dq, and a little more for a triangle's diagonal.
  const double most_bytes = 2.25 * query_bytes(p, p.head_size);
  // Masks leave tiles unwritten, and only the device knows ragged lengths.
  if (p.is_wide() || is_ragged(p) || p.mask || p.q_segments || p.block_mask) return 0;
  if (plan.query_pass.parts > 1 || features_of(p, 3) <= kWriteFeatures + kReadFeatures) return 0;
  const double group_bytes = double(StoredDs(p).head_chunks()) * sizeof(StoredDs::Chunk) * p.group;
  if (group_bytes == 0) return 0;

  auto time = [&](const Params& sizes, int key_features, int query_features) {
    return key_pass_work(sizes, key_features, multiprocessors).time(plan.key_pass.parts) +
           query_pass_work(sizes, query_features, multiprocessors).time(1) + 2 * kLaunch;
  };
  auto slice_time = [&](int groups) {
    return groups ? time(slice_sizes(p, groups), features_of(p, 4) + kWriteFeatures, kReadFeatures) : 0;
  };
  const int groups = p.batch * p.kv_heads, most = int(std::min<double>(most_bytes / group_bytes, groups));
  int best = 0;
  double least = time(p, features_of(p, 4), features_of(p, 3));
  // A smaller slice may end on a fuller round of blocks.
  for (int size = most; 2 * size > most; size -= ceil_div(most, 16)) {
    const double total = groups / size * slice_time(size) + slice_time(groups % size);
    if (total < least) least = total, best = size;
  }
  return best;
}

// Keepers need groups that the blocks reach one after another, over several rounds of items. The general
// kernels have none.
DqKeeping plan_keeping(const Params& p, int multiprocessors) {
  constexpr int kFewest = 4;
  const int key_tiles = ceil_div(p.kv_tokens, kBackwardHeldRows);
  const double groups = double(p.batch) * p.kv_heads,
               query_tiles = double(p.group) * ceil_div(p.q_tokens, kStepRows);
  if (is_ragged(p) || p.is_general() || groups < kFewest ||
      groups * std::min<double>(key_tiles, query_tiles) < kFewest * multiprocessors)
    return DqKeeping::by_kernels;
  // On few keys, dq's trips to memory and back cost up to a fifth of the pass. On many they cost nothing, and
  // clearing late only risks a wait.
  constexpr int kMostKeys = 1536, kMostBytes = 13 << 20;
  const double group_bytes = double(sizeof(float)) * p.group * p.q_tokens * p.head_size;
  const bool fits_l2 = multiprocessors * group_bytes <= double(kMostBytes) * key_tiles;
  return p.kv_tokens <= kMostKeys && fits_l2 ? DqKeeping::as_needed : DqKeeping::at_once;
}

// Short steps cost more for each row, but waste fewer at a sequence's end and along a diagonal.
bool suits_short_steps(const Params& p) {
  constexpr double kShortRowCost = 1.05;
  if (p.is_general()) return false;
  const Typical typical(p);
  auto rows = [&](int step) {
    const int padded = p.cu_seqlens_q || p.q_lengths || p.bounded_left()
                           ? typical.queries_seen + step / 2
                           : round_up(typical.queries_seen, step);
    const int hidden = p.bounded_right() ? (step - std::gcd(step, kBackwardHeldRows)) / 2 : 0;
    return padded + hidden - (1 - typical.evenness) * typical.queries_seen;
  };
  bool suits = false;
  BackwardBuckets<false>::with(BackwardBuckets<false>::first_covering(p), [&](auto bucket) {
    using Bucket = decltype(bucket);
    if constexpr (kHasShortSteps<Bucket>)
      suits = kShortRowCost * rows(Bucket::AllShort::kStreamed) < rows(Bucket::All::kStreamed);
  });
  return suits;
}

// Up to a few tiles of keys, clearing and rounding a float32 dq that outgrows L2 costs more than computing
// the scores twice: two passes gain about 20%. That buffer also gives each sequence whole tiles, which many
// short ones would leave empty.
bool suits_one_pass(const Params& p, const Gradients& g, SequenceFilter filter, int multiprocessors) {
  constexpr int kFewKeys = 384, kMostPadding = 2;
  if (g.deterministic || std::max(p.head_size, p.value_size) > kWidestOnePass) return false;
  const double tiles = Tiles{Axis::queries, RowLayout::of_tokens(kStepRows), filter}.most(p, 1);
  const double bytes = sizeof(float) * (tiles - 1) * kStepRows * p.heads * p.head_size;
  const double unpadded = 2 * query_bytes(p, p.head_size);
  if (p.cu_seqlens_q) return bytes <= kMostPadding * unpadded;
  constexpr int kCachedBytes = 32 << 20, kLargeHead = 96, kFewKeysOfLargeHeads = 576;
  const Typical typical(p);
  const bool is_large = p.head_size > kLargeHead && !p.is_general();
  const bool is_filled = bytes <= kMostPadding * std::max(unpadded, key_bytes(p));
  // Where the part of dq in use stays in L2, the passes tie on 400 to 500 keys, with or without a diagonal.
  if (bytes > kCachedBytes && plan_keeping(p, multiprocessors) == DqKeeping::as_needed) {
    const int keys_at_tie = is_large ? 496 : p.head_size > 64 ? 448 : kFewKeys;
    return is_filled && typical.keys_seen > keys_at_tie;
  }
  // Otherwise what counts is the keys that a typical query sees. The plain kernels for the largest heads gain
  // 9% from two passes at 512 of them, and in a smaller call 8% at 256.
  const double seen = typical.keys_seen * typical.evenness;
  if (bytes > kCachedBytes && seen <= (is_large ? kFewKeysOfLargeHeads : kFewKeys)) return false;
  if (is_large && seen <= kFewKeys) return false;
  // A small plain call gains 8% from one pass on any number of keys. Past head size 64 it must be smaller.
  const bool is_small = !p.is_general() && bytes <= (p.head_size <= 64 ? kCachedBytes : kCachedBytes / 3);
  return (p.kv_tokens > kFewKeys || is_small) && is_filled;
}

}  // namespace

BackwardPlan plan_backward(const Params& p, const Gradients& g, int multiprocessors) {
  BackwardPlan plan;
  if (!p.is_wide()) plan.short_keys = plan_short_backward(p, g, multiprocessors);
  if (plan.short_keys && !p.cu_seqlens_q) return plan;
  const SequenceFilter filter = plan.short_keys ? plan.short_keys->filter.others() : SequenceFilter{};
  plan.passes = {filter, suits_one_pass(p, g, filter, multiprocessors), {p.group}, {}};
  if (plan.passes->one_pass) {
    plan.passes->keeping = plan_keeping(p, multiprocessors);
    plan.passes->has_short_steps = suits_short_steps(p);
  }
  if (plan.short_keys) return plan;
  plan.passes->key_pass = plan_key_pass(p, g, multiprocessors);
  if (plan.passes->one_pass) return plan;
  plan.passes->query_pass = plan_query_pass(p, multiprocessors);
  plan.passes->slice_groups = plan_slice_groups(p, *plan.passes, multiprocessors);
  return plan;
}

bool folds_groups(const Params& p, const Gradients& g, int multiprocessors) {
  constexpr int kCopies = 4;
  const bool rows_differ = is_banded(p) || p.cu_seqlens_q || p.q_lengths || p.q_segments || p.bias ||
                           p.alibi_slopes || p.dropout || p.block_mask || (p.mask && !p.mask.has_one_row);
  if (rows_differ || p.group == 1 || int64_t(p.q_tokens) * p.group > kMaxTokens || has_short_keys(p))
    return false;
  const int tile = suits_one_pass(p, g, {}, multiprocessors) ? kStepRows : kBackwardHeldRows;
  const double spared_rows =
      double(round_up(p.q_tokens, tile)) * p.group - round_up(p.q_tokens * p.group, tile);
  const double spared = spared_rows * p.batch * p.kv_heads * p.kv_tokens *
                        score_cost(3 * (p.head_size + p.value_size)) / multiprocessors;
  return spared > kCopies * (kLaunch + kPerByte * query_bytes(p, p.head_size + p.value_size));
}

int plan_bias_parts(int64_t tiles, int64_t terms, int tile_scores, int multiprocessors) {
  const double step_cost = tile_scores * score_cost(3 * kSoftmaxFeatures);
  const Work work{double(tiles), double(multiprocessors),           terms, 1, step_cost,
                  2 * step_cost, kPerByte * 8 * tile_scores * tiles};
  return work.best_parts(4 * multiprocessors);
}

}  // namespace twinattn::attention::hopper
