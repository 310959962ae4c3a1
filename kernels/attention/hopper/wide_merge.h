#pragma once

#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/gpu/partial_row.h"
#include "kernels/attention/hopper/wide_partials.h"
#include "kernels/gpu/sm90/launch.h"

// merge_partials() for rows of whole vectors, in one wave of blocks. For 64 wide rows that one needs several
// waves, which take 6 us on an H200 even when no unit was split.
namespace twinattn::attention::hopper {

inline constexpr int kMergeWarps = 24;

// A lane takes kRuns runs of a row, from kAtOnce KV splits at a time. The 2^group_bits groups of a warp's
// lanes divide the KV splits.
template <class T, class Partials, int kRuns, int kAtOnce>
TWINATTN_DEVICE void merge_unit(const Params& p, const CacheSplit& split, const SplitUnit& unit, int follower,
                                int group_bits) {
  constexpr int kRun = 8, kWarpFeatures = 32 * kRun;
  static_assert(kWideValueSize == 2 * kWarpFeatures && kRuns <= 2);
  using Part = PartialRow<kRuns * kRun>;
  KvSplit whole{unit.b, unit.kv_head, unit.first_row, unit.rows, {}, -1, {}};
  whole.sequence.q_start = unit.q_start;
  whole.sequence.valid = unit.valid;

  const int lane = gpu::lane_index();
  const int groups = 1 << group_bits, lanes = 32 >> group_bits, group = lane >> (5 - group_bits);
  // A warp takes one of a row's slices at a time.
  const int slice_bits = group_bits + (kRuns == 1);
#pragma unroll 1
  for (int slice = gpu::warp_index() * unit.followers + unit.rank - 1; slice >> slice_bits < unit.rows;
       slice += kMergeWarps * unit.followers) {
    const int row = slice >> slice_bits;
    const int feature = (slice * lanes + (lane & (lanes - 1))) * kRun % (kWideValueSize / kRuns);
    Part total;
#pragma unroll 1
    for (int first = group; first <= unit.followers; first += groups * kAtOnce) {
      Part parts[kAtOnce];
      typename Partials::Run runs[kAtOnce][kRuns] = {};
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const int kv_split = first + n * groups, block = follower + (kv_split - unit.rank) * split.abreast;
        const int at = (2 * block + (kv_split == 0)) * kWideRows + row;
        if (kv_split > unit.followers) continue;
        const float2 state = reinterpret_cast<const float2*>(split.partial_state)[at];
        parts[n].maximum = state.x, parts[n].sum = state.y;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          runs[n][run] =
              Partials::load(split.partial_out + at * split.partial_stride,
                             lesser(feature + run * kWarpFeatures, p.value_size - kRun), p.value_size);
        }
      }
#pragma unroll
      for (int n = 0; n < kAtOnce * kRuns; ++n)
        Partials::unpack(runs[n / kRuns][n % kRuns], parts[n / kRuns].out + n % kRuns * kRun);
      total.join(parts);
    }
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2) {
      auto other = [&](float own) { return __shfl_xor_sync(sm90::kAllLanes, own, distance); };
      Part parts[1] = {{other(total.maximum), other(total.sum)}};
#pragma unroll
      for (int e = 0; e < kRuns * kRun; ++e) parts[0].out[e] = other(total.out[e]);
      total.join(parts);
    }
    if (group > 0 || feature >= p.value_size) continue;
    const CacheRowWriter writer(p, split, whole, row, total.maximum, total.sum, feature == 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (feature + run * kWarpFeatures < p.value_size)
        writer.template write_run<T, kRun>(feature + run * kWarpFeatures, total.out + run * kRun);
    }
  }
}

// A unit's followers bring a block each.
template <class T, class Partials>
__global__ void __launch_bounds__(32 * kMergeWarps, 1)
    merge_wide_rows(const __grid_constant__ Params p, const __grid_constant__ CacheSplit split) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  const int follower = split.abreast + blockIdx.x;
  const SplitUnit unit = split.split_units[follower];
  if (unit.rank == 0) return;
  // With few KV splits, most of the work is in finishing the rows, which each slice does anew.
  if (unit.followers < 4) return merge_unit<T, Partials, 2, 2>(p, split, unit, follower, 0);
  merge_unit<T, Partials, 1, 4>(p, split, unit, follower,
                                1 + (unit.followers >= 16) + (unit.followers >= 48));
}

template <class T, class Partials>
void merge_wide_partials(const Params& p, const CacheSplit& split, Context& context) {
  // The first share follows none.
  const int followers = split.unit_blocks == 1 ? 0 : split.blocks() - split.abreast;
  sm90::launch<merge_wide_rows<T, Partials>>(context, followers, 32 * kMergeWarps, 0, p, split);
}

}  // namespace twinattn::attention::hopper
