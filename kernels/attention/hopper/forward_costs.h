#pragma once

#include "kernels/attention/hopper/costs.h"

// The estimates of time, in nanoseconds, that choose among the forward kernels and their tiles. The constants
// come from least-squares fits to the times of several choices on about 1,800 random shapes, on an H200.
// Four estimates in five were within 15%. The two for storing split sectors, the main loop's start and its
// gathering were then set by hand.
namespace twinattn::attention::hopper {

// std::hypot would tie the wheel to glibc 2.35.
inline double root_of_squares(double x, double y) { return std::sqrt(x * x + y * y); }

// A kernel takes the longer of its own time and memory's, and somewhat more where the two are close.
inline double beside_memory(const Params& p, double computing) {
  const double moving = (query_bytes(p, p.head_size + p.value_size) + key_bytes(p)) / 3600;
  return std::sqrt(root_of_squares(computing * computing, moving * moving));
}

inline bool splits_sectors(const Params& p) { return (p.head_size | p.value_size) % kSectorFeatures != 0; }

// The main loop's.
template <class Tiling>
struct TileCosts {
  static constexpr double kStart = 3900;
  // A step on keys whose rows split sectors, and copying them into whole ones apart from the bytes.
  static constexpr double kSplitSectorsFactor = Tiling::kHeadSize > 64 ? 1.16 : 1, kAligning = 1100;

  static double step() {
    constexpr int kFeatures = Tiling::kHeadSize + Tiling::kValueSize, kSoftmax = 208, kOverheadKeys = 34;
    // A third warpgroup hides more of the softmax, of which wider heads have less to hide.
    constexpr double kGain = Tiling::kWarpgroups < 3 ? 1 : Tiling::kHeadSize <= 64 ? 1.21 : 1.05;
    return 64 * Tiling::kWarpgroups * (Tiling::kKeys + kOverheadKeys) / kGain *
           (std::max(kFeatures, kSoftmax) + std::min(kFeatures, kSoftmax) / 4) / 4850;
  }

  // Loading and storing a tile that has `rows` real rows.
  static double item(const Params& p, const RowLayout& layout, double rows, int steps) {
    constexpr int kColumns = round_up(Tiling::kHeadSize, Tiling::panel(Tiling::kHeadSize)) +
                             round_up(Tiling::kValueSize, Tiling::panel(Tiling::kValueSize));
    const bool stores_by_tma = layout.slab_heads == 1 && Tiling::kHeadSize <= 128;
    const double per_number = (stores_by_tma ? 0 : 0.007) + (splits_sectors(p) ? 0.02 : 0);
    // One warp gathers an exact layout's queries, which one step, or the short steps of narrow heads, cannot
    // hide.
    const int gathering = (Tiling::kHeadSize <= 64   ? 1300
                           : Tiling::kHeadSize <= 96 ? 600
                                                     : 300) +
                          (steps == 1 ? 400 : 0);
    return 1270 + (layout.is_exact() ? gathering : 0) + 0.7 * Tiling::kWarpgroups * kColumns +
           per_number * rows * p.value_size;
  }
};

// The kernel for few keys, of which `resident` blocks fit a multiprocessor. A block waits for each load, so
// either those waits or the multiprocessor's throughput bound it.
inline double short_forward_time(const Params& p, const ShortPlan& plan, int rounds, int resident,
                                 int multiprocessors) {
  const double features = (p.head_size + p.value_size) / 2.0, products = plan.keys * features;
  const double held_bytes = 4 * plan.keys * (features + 8), moving = splits_sectors(p) ? 1.25 : 1;
  const double blocks = double(p.batch) * p.kv_heads * plan.parts / multiprocessors;
  const int block_rounds = ceil_div(rounds, plan.parts);
  const double waiting = std::max(blocks / resident, 1.0) *
                         (0.087 * held_bytes / plan.warps + block_rounds * (3360 + 0.1 * products));
  const double working =
      std::ceil(blocks) * (0.017 * held_bytes * moving +
                           block_rounds * plan.slabs * (0.017 * products + 1.4 * features * moving));
  return 2900 + beside_memory(p, root_of_squares(waiting, working));
}

// The kernel whose warps decode alone, likewise. A row has `tiles` tiles of `keys` keys.
inline double warp_decode_time(const Params& p, const WarpDecodePlan& plan, int keys, int tiles, int resident,
                               int multiprocessors) {
  const double numbers = keys * (p.head_size + p.value_size) / 2.0;
  const double sums = std::min(p.q_tokens * p.group, 16) * p.value_size;
  const double blocks = double(p.batch) * p.kv_heads * plan.slabs * plan.splits / multiprocessors;
  const int block_tiles = ceil_div(tiles, plan.splits);
  const double waiting = std::ceil(blocks / resident) *
                         (2350 + 0.43 * sums + ceil_div(block_tiles, plan.warps) * (750 + 0.37 * numbers));
  const double working =
      std::ceil(blocks) * (plan.warps * (70 + 0.1 * sums) + block_tiles * (104 + 0.029 * numbers));
  const double merging = 1335 + plan.splits * (70 + 2 * kPerByte * query_bytes(p, p.value_size));
  return 970 + beside_memory(p, root_of_squares(waiting, working)) + (plan.splits > 1 ? merging : 0);
}

}  // namespace twinattn::attention::hopper
