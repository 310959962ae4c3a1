#pragma once

#include <new>

#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/hopper/wide.h"
#include "kernels/gpu/divisor.h"
#include "kernels/gpu/sm90/sync.h"

// How the blocks of a wide decoding step divide the keys. A KV split that ends inside a unit costs several
// tiles' time, since its sums go through memory. So sequences of about one length keep the shares aligned
// with the units, even if a few blocks stay idle. Other batches take CacheWalk's equal shares.
namespace twinattn::attention::hopper {

TWINATTN_DEVICE void sync_loader() { sm90::named_barrier_wait(1, sm90::kWarpgroupThreads); }

// Each unit is cut into `parts`, or else each share takes whole units. A unit here has a set of KV heads.
struct AlignedShares {
  int units;  // 0 if the shares cannot be aligned
  gpu::Divisor parts, abreast, row_tiles, head_sets;
  // The longest sequence may have `per_key` times all the keys, and `spare` more.
  float per_key, spare;
  int most_keys;  // that a sequence's queries see

  // Whether they beat equal shares. Every warp comes to the same answer, and either gives right results.
  TWINATTN_DEVICE bool suit(const Params& p) const {
    constexpr int kAtOnce = 4;
    if (units == 0) return false;
    // The low half of a length is enough, and needs no branch between the loads.
    const Integers& lengths = p.kv_lengths;
    const int32_t* const words = static_cast<const int32_t*>(lengths.data);
    float total = 0, longest = 0;
#pragma unroll 1
    for (int first = sm90::lane_index(); first < p.batch; first += 32 * kAtOnce) {
      int keys[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int b = first + 32 * n;
        keys[n] = b < p.batch ? most_keys : 0;
        if (b < p.batch && lengths) keys[n] = words[b * lengths.row_stride << lengths.wide];
      }
#pragma unroll
      for (int own : keys) {
        const float seen = clamp(own, 0, most_keys);
        total += seen, longest = fmaxf(longest, seen);
      }
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      total += __shfl_xor_sync(sm90::kAllLanes, total, distance);
    return __all_sync(sm90::kAllLanes, longest <= per_key * total + spare);
  }
};

// `slabs` KV heads in a row read the same keys. They take each share side by side, so that all but one find
// the keys in L2, also where the plan gives each unit some blocks of its own.
inline CacheSplit plan_wide_split(const Params& p, int slabs, Context& context) {
  CacheSplit split = plan_cache_split(p, kWideRows, kWideKeys, 1, context);
  if (split.unit_blocks > 1) {
    split.unit_blocks = 0;
    split.abreast = slabs;
    split.shares /= slabs;
    split.head_sets = p.kv_heads / slabs;
  }
  return split;
}

inline AlignedShares align_shares(const Params& p, const CacheSplit& split, int slabs) {
  const int rows = p.q_tokens * p.group, row_tiles = ceil_div(rows, kWideRows);
  const int64_t units = int64_t(p.batch) * split.head_sets * row_tiles;
  if (p.cu_seqlens_q || p.cu_seqlens_k || p.q_lengths || split.unit_blocks || units == 0 || units > 1 << 30)
    return {};
  const int parts = std::max(split.shares / int(units), 1);
  // What an aligned share takes of the longest sequence, and what an equal share takes of all.
  const double aligned = double(ceil_div(int(units), split.shares)) / parts;
  const double equal = double(units) / p.batch / split.shares;
  // Idle blocks leave the others more bandwidth, or at least a higher clock.
  const double speedup = slabs == 1 ? 1.25 : 1.05;
  // Whole units also save the merge.
  const double saved_tiles = (parts == 1 ? 14 : 4) * std::min(rows, kWideRows) / double(kWideRows);
  return {int(units),
          parts,
          split.abreast,
          row_tiles,
          split.head_sets,
          float(speedup * equal / aligned),
          float(saved_tiles * kWideKeys / aligned),
          int(std::min<int64_t>(p.kv_tokens, int64_t(p.window_left) + p.q_tokens))};
}

// A block's KV splits, in shared memory.
template <bool kCached>
class WideWalk {
  using Equal = CacheWalk<sm90::kWarpgroupThreads, kWideRows, kWideKeys, kCached>;

 public:
  // By one thread.
  TWINATTN_DEVICE void start_aligned(const AlignedShares& aligned) {
    place_ = aligned.abreast.quotient(blockIdx.x);
  }

  // By the whole loader. Only its first thread may go on without a barrier.
  TWINATTN_DEVICE void start_equal(const Params& p, const CacheSplit& split) {
    const Equal walk(p, split, scratch_, threadIdx.x == 0, [] { sync_loader(); });
    if (threadIdx.x == 0) place_ = -1, new (&equal_) Equal(walk);
  }

  // By one thread. A KV split with no rows is the end.
  TWINATTN_DEVICE void next(const Params& p, const CacheSplit& split, const AlignedShares& aligned,
                            KvSplit& kv_split) {
    if (!(place_ >= 0 ? next_aligned(p, split, aligned, kv_split) : equal_.next(p, split, kv_split)))
      kv_split.rows = 0;
  }

 private:
  TWINATTN_DEVICE bool next_aligned(const Params& p, const CacheSplit& split, const AlignedShares& aligned,
                                    KvSplit& result) {
    const int place = place_, parts = aligned.parts, unit = aligned.parts.quotient(place),
              part = place - unit * parts;
    SplitUnit& record = split.split_units[blockIdx.x];
    place_ = place + split.shares;
    if (unit >= aligned.units) {
      if (place < split.shares) record.rank = 0;
      return false;
    }
    KvSplit kv_split;
    const int set = aligned.row_tiles.quotient(unit), share = aligned.abreast.quotient(blockIdx.x);
    kv_split.b = aligned.head_sets.quotient(set);
    kv_split.kv_head = (set - kv_split.b * split.head_sets - share) * split.abreast + blockIdx.x;
    kv_split.sequence = sequence_of<kCached>(p, kv_split.b);
    kv_split.first_row = (unit - set * aligned.row_tiles) * kWideRows;
    kv_split.rows = lesser(kWideRows, p.q_tokens * p.group - kv_split.first_row);
    const Range seen = aligned.row_tiles == 1 ? keys_of_any(p, kv_split.sequence, 0, p.q_tokens)
                                              : keys_of_any(p, kv_split.sequence, kv_split.query(p, 0),
                                                            kv_split.query(p, kv_split.rows - 1) + 1);
    const int first = seen.begin & -kWideKeys,
              tiles = seen.empty() ? 0 : ceil_div(seen.end - first, kWideKeys);
    const int each = aligned.parts.quotient(tiles), longer = tiles - each * parts;
    auto start_of = [&](int n) { return first + (n * each + lesser(n, longer)) * kWideKeys; };
    kv_split.keys = {greater(start_of(part), seen.begin), lesser(start_of(part + 1), seen.end)};
    kv_split.slot = parts == 1 ? -1 : 2 * int(blockIdx.x) + (part == 0);
    result = kv_split;
    record = {kv_split.b, kv_split.kv_head, kv_split.first_row, kv_split.rows, 0, kv_split.sequence.valid,
              part,       parts - 1};
    return true;
  }

  int place_;  // among the aligned KV splits, or negative
  typename Equal::Scratch scratch_;
  Equal equal_;
};

}  // namespace twinattn::attention::hopper
