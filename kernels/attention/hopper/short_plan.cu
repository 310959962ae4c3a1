// The plans of the kernels whose warps multiply with mma.sync: for few keys, and for few rows.
#include <utility>

#include "kernels/attention/hopper/forward_costs.h"
#include "kernels/attention/hopper/short_tiles.h"
#include "kernels/gpu/sm90/ptx/cluster.h"

namespace twinattn::attention::hopper {
namespace {

// A sequence with more would leave one block of the kernels for few keys running long after the others.
constexpr int kShortPackedRows = 4096;

// A packed batch leaves room for sequences of twice the mean length.
ShortPlan short_sequences(const Params& p, int keys_grain) {
  const Typical typical(p);
  ShortPlan plan{};
  plan.keys = round_up(p.cu_seqlens_q ? std::min(2 * typical.keys, kShortKeys) : typical.keys, 16);
  if (plan.keys > 64) plan.keys = round_up(plan.keys, keys_grain);
  plan.ragged = is_ragged(p);
  plan.wide = std::max(p.head_size, p.value_size) > 32;
  if (p.cu_seqlens_q) plan.filter = {std::max(kShortPackedRows / p.group, 1), plan.keys, true};
  return plan;
}

int short_slabs(const Params& p) { return ceil_div(Typical(p).queries * p.group, 16); }

int padded_bytes(int rows, int features) { return rows * PaddedRows<gpu::Half>::bytes_of_row(features); }

template <class Plan>
int resident_blocks(const Plan& plan, int registers) {
  constexpr int kRegisters = 64 * 1024, kReservedBytes = 1024, kMostBlocks = 32;
  return std::min({kRegisters / (32 * plan.warps * round_up(registers, 8)),
                   (sm90::kSharedBytes + kReservedBytes) / (plan.shared_bytes + kReservedBytes),
                   kMostBlocks});
}

bool batch_shares_terms(const Params& p) {
  return (p.bias || p.mask) && !p.bias.batch_stride && !p.mask.batch_stride && !p.q_segments;
}

// Blocks that keep something from one sequence to the next stay for the whole call. The others come in
// several waves, which evens out their ends.
int sequence_step(const Params& p, const ShortPlan& plan, int slots, bool keeps) {
  constexpr int kWaves = 12;
  const int64_t blocks = int64_t(slots) * (keeps ? 1 : kWaves);
  const int most = int(clamp<int64_t>(blocks / (int64_t(p.kv_heads) * plan.parts), 1, p.batch));
  return ceil_div(p.batch, ceil_div(p.batch, most));
}

ShortPlan short_forward_block(const Params& p, int most_slabs, int multiprocessors) {
  ShortPlan plan = short_sequences(p, 32);
  const int held_bytes = padded_bytes(plan.keys, p.head_size) + padded_bytes(plan.keys, p.value_size);
  const int64_t units = int64_t(p.batch) * p.kv_heads;
  const int slabs = short_slabs(p), rounds = ceil_div(slabs, most_slabs);
  plan.slabs = ceil_div(slabs, rounds);
  // Warps with no slab still load keys.
  plan.warps = std::max(plan.slabs, std::min(plan.keys / 16, held_bytes / (8 * 1024)));
  plan.shared_bytes = held_bytes + padded_bytes(16 * plan.slabs, std::max(p.head_size, p.value_size));
  const int resident = resident_blocks(plan, short_forward_registers(plan.keys, needs_general_forward(p)));
  const int slots = multiprocessors * resident;
  plan.holds_terms = batch_shares_terms(p) && units * rounds > slots;
  plan.parts =
      plan.holds_terms ? rounds : int(std::min<int64_t>(rounds, ceil_div(int64_t{4} * slots, units)));
  plan.parts = ceil_div(rounds, ceil_div(rounds, plan.parts));
  plan.sequence_step = sequence_step(p, plan, slots, plan.holds_terms);
  plan.time = short_forward_time(p, plan, rounds, resident, multiprocessors);
  return plan;
}

// Sizes a block whose strips are at most `widest_strip` blocks wide, as far as its warps allow.
ShortPlan short_backward_block(const Params& p, const Gradients& g, int widest_strip, int multiprocessors) {
  ShortPlan plan = short_sequences(p, 16);
  const int slabs = short_slabs(p), key_blocks = plan.keys / 16;
  const int feature_blocks = ceil_div(std::max(p.head_size, p.value_size), 16);
  const int64_t units = int64_t(p.batch) * p.kv_heads;
  // Where each KV head has a multiprocessor to itself, more warps shorten its rounds.
  const int row_warps = std::min(slabs, units <= multiprocessors ? ShortPlan::kMostWarps : 4);
  plan.warps = std::min(std::max(row_warps, key_blocks * ceil_div(feature_blocks, widest_strip)),
                        ShortPlan::kMostWarps);
  plan.strip_blocks = ceil_div(feature_blocks, plan.warps / key_blocks);
  plan.holds_terms = batch_shares_terms(p) && units > 4 * multiprocessors;

  const int kept_bytes = 16 * round_up(plan.keys, ShortPlan::kStepKeys) * sizeof(float);
  const int held_bytes = padded_bytes(plan.keys, p.head_size) + padded_bytes(plan.keys, p.value_size);
  const int slab_bytes = padded_bytes(16, p.head_size) + padded_bytes(16, p.value_size) +
                         2 * padded_bytes(16, plan.keys) + kept_bytes * (plan.holds_terms + bool(g.dbias));
  const int most_slabs = clamp((sm90::kSharedBytes - held_bytes) / slab_bytes, 1, plan.warps);
  plan.slabs = ceil_div(slabs, ceil_div(slabs, most_slabs));
  plan.shared_bytes = held_bytes + plan.slabs * slab_bytes;
  return plan;
}

}  // namespace

bool has_short_keys(const Params& p, int most_keys) {
  const bool countable = int64_t(p.q_tokens) * p.group <= 1 << 30;
  return countable && p.batch > 0 && p.q_tokens > 0 && p.kv_tokens > 0 && Typical(p).keys <= most_keys;
}

bool may_go_either_way(const Params& p) {
  constexpr int kNarrowFeatures = 128;
  return !p.cu_seqlens_q && !needs_general_forward(p) && p.head_size + p.value_size > kNarrowFeatures &&
         has_short_keys(p, 2 * kShortKeys);
}

// The main loop is the faster one, forward, where its wide tiles are full. Few rows or narrow heads would
// leave them empty even on twice as many keys.
bool suits_short_forward(const Params& p) {
  constexpr int kNarrowFeatures = 64;
  const bool fills_tiles =
      int64_t(p.q_tokens) * p.group > kDecodeRows && p.head_size + p.value_size > kNarrowFeatures;
  return has_short_keys(p, p.cu_seqlens_q || fills_tiles ? kShortKeys : 2 * kShortKeys);
}

ShortPlan plan_short_forward(const Params& p, int multiprocessors) {
  constexpr int kLargeKeyBytes = 32 * 1024;
  const int keys = short_sequences(p, 32).keys;
  const bool large = padded_bytes(keys, p.head_size) + padded_bytes(keys, p.value_size) > kLargeKeyBytes;
  // A small call is spread over all the multiprocessors.
  const int64_t share = ceil_div(int64_t(p.batch) * p.kv_heads * short_slabs(p), multiprocessors);
  ShortPlan best = short_forward_block(p, int(clamp<int64_t>(share, 2, large ? ShortPlan::kMostWarps : 4)),
                                       multiprocessors);
  if (!may_go_either_way(p)) return best;
  for (const int most_slabs : {4, ShortPlan::kMostWarps}) {
    const ShortPlan other = short_forward_block(p, most_slabs, multiprocessors);
    if (other.time < best.time) best = other;
  }
  return best;
}

// Long keys that nearly fill the decoding kernel's tiles of 128 features come faster through its pipeline. A
// second slab reads the keys again, which only the narrowest heads can afford.
bool suits_warp_decode(const Params& p) {
  constexpr int kFewKeys = 48, kLongKeys = 4096;
  const int64_t rows = int64_t(p.q_tokens) * p.group;
  if (is_general_beyond_mask(p) || (p.mask && !p.mask.has_one_row)) return false;
  if (is_ragged(p) || p.batch == 0 || rows == 0 || rows > 32) return false;
  const int keys = Typical(p).keys_seen, features = std::max(p.head_size, p.value_size);
  if (rows > 16) return features <= 32 && keys > 2 * kShortKeys && keys <= kLongKeys;
  return p.kv_tokens > kFewKeys && (keys <= kLongKeys || features <= 96 || features > 128);
}

WarpDecodePlan plan_warp_decode(const Params& p, int multiprocessors) {
  constexpr int kMostSplits = 32, kLargestCluster = 8;
  WarpDecodePlan best{WarpDecodeTilings::first_covering(p)};
  best.slabs = short_slabs(p);
  best.time = INFINITY;
  WarpDecodeTilings::with(best.tiling, [&](auto tiling) {
    best.warp_bytes =
        std::max<int>(padded_bytes(tiling.kKeys, p.head_size) + padded_bytes(tiling.kKeys, p.value_size),
                      16 * sizeof(float) * WarpDecodePlan::floats_of_row(p.value_size));
    const int tiles = std::max(ceil_div(Typical(p).keys_seen, tiling.kKeys), 1);
    const double items = double(p.batch) * p.kv_heads * best.slabs;
    for (const int warps : {1, 2, 4, 8, 12, 16}) {
      WarpDecodePlan plan = best;
      plan.warps = warps;
      plan.shared_bytes = padded_bytes(16, p.head_size) + warps * plan.warp_bytes;
      const int resident = resident_blocks(plan, tiling.kRegisters);
      if (resident == 0 || warps >= 2 * tiles) break;
      // More warps in a block share the keys at less cost than more blocks.
      const int most_splits = warps < 4 ? 1 : std::min(ceil_div(tiles, warps), kMostSplits);
      plan.splits = 0;
      for (const int rounds : {0, 1, resident, 2 * resident}) {
        const int splits = int(clamp<double>(rounds * multiprocessors / items, 1, most_splits));
        if (std::exchange(plan.splits, splits) == splits) continue;
        // A cluster needs multiprocessors that lie together, so a fuller grid would take a second round.
        plan.is_clustered = sm90::kHasClusters && splits > 1 && splits <= kLargestCluster &&
                            2 * items * splits <= multiprocessors;
        plan.time = warp_decode_time(p, plan, tiling.kKeys, tiles, resident, multiprocessors);
        if (plan.time < best.time) best = plan;
      }
    }
  });
  return best;
}

std::optional<ShortPlan> plan_short_backward(const Params& p, const Gradients& g, int multiprocessors) {
  constexpr int kWidestStrip = 8;
  if (!has_short_keys(p) && !is_small_and_short(p, multiprocessors)) return {};
  // With a softcap, the bias and q want different gradients of the scores.
  if (p.block_mask || (g.dbias && p.softcap.narrow != 0)) return {};
  auto resident = [&](const ShortPlan& plan) {
    return resident_blocks(plan, short_backward_registers(plan.strip_blocks, p.is_general()));
  };
  ShortPlan plan = short_backward_block(p, g, kWidestStrip / 2, multiprocessors);
  if (plan.strip_blocks > kWidestStrip) return {};
  // A block that is alone on its multiprocessor leaves it idle while it waits for memory.
  const ShortPlan wide = short_backward_block(p, g, kWidestStrip, multiprocessors);
  if (resident(plan) == 1 && resident(wide) > 1) plan = wide;
  const int slots = multiprocessors * resident(plan), rounds = ceil_div(short_slabs(p), plan.slabs);

  // What a block keeps belongs to one round's rows.
  const bool keeps = plan.holds_terms || g.dbias;
  const double round_cost =
      std::max(kLaunch, kPerByte * slots * 16 * plan.slabs * 4 * (p.head_size + p.value_size));
  const Work work{double(p.batch) * p.kv_heads, double(slots), rounds, 1, round_cost, round_cost / 2,
                  4 * kPerByte * key_bytes(p)};
  plan.parts = keeps ? rounds : p.cu_seqlens_q ? 1 : work.best_parts(rounds);
  plan.sequence_step = g.dbias && g.dbias.batch_stride ? p.batch : sequence_step(p, plan, slots, keeps);
  return plan;
}

}  // namespace twinattn::attention::hopper
