#pragma once

#include <optional>

#include "kernels/attention/gpu/sequence_filter.h"

// Which kernels a call gets, and how its work is cut. It follows from tile counts, bytes and the number of
// multiprocessors alone.
//
// Each pass has a kernel with small tiles, which serves every call. Most calls with no features also have one
// with large tiles, which is faster where they are full. Wide heads have kernels of their own.
namespace twinattn::attention::portable {

// A kernel's tile, for the side that a block owns. A kernel that cannot serve the call has no rows.
struct TileShape {
  int rows = 0, width = 0;
  int resident_blocks = 0;  // on a multiprocessor
  int streamed_rows = 0;    // of the other side, in one step
};

// The sequences that each kernel takes, if it runs.
struct KernelChoice {
  std::optional<SequenceFilter> large, small;
};

struct ForwardPlan {
  KernelChoice kernels;
  // For the small kernel: the query heads that share a tile, and the splits of the keys.
  int group, splits;
};

// For the kernels of kv_splits.h.
struct KvSplitPlan {
  bool in_shares;  // blocks take even shares of the keys, instead of whole tiles of rows
  int group;
};

struct BackwardPlan {
  KernelChoice kernels;    // for dk and dv
  int group;               // the query heads that share a tile there
  bool dq_in_second_pass;  // instead of atomic additions to a float32 copy
};

KvSplitPlan plan_kv_splits(const Params& p, bool on_cache, TileShape tile, int multiprocessors);
ForwardPlan plan_forward(const Params& p, TileShape large, TileShape small, int multiprocessors);
BackwardPlan plan_backward(const Params& p, const Gradients& g, TileShape large, TileShape small);

// Into how many parts to cut each sum, where a bias has `tiles` and each of them sums `terms` tiles of
// scores.
int plan_bias_parts(int64_t tiles, int64_t terms, int multiprocessors);

}  // namespace twinattn::attention::portable
