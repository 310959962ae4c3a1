#pragma once

#include "kernels/attention/gpu/split_kv.h"
#include "kernels/attention/hopper/plan.h"
#include "kernels/attention/hopper/short_tiles.h"
#include "kernels/gpu/sm90/ptx/cluster.h"

// How the warps that decode alone join their sums: within a block, and then within its cluster if it has one.
namespace twinattn::attention::hopper {

// A block's rows, and the split of their keys that it takes.
struct BlockRows {
  int b, kv_head, first_row, count, split;
};

// The parts of one row. part(n) points at a part's sums, and its maximum and total lie `state_at` floats on.
template <class Part>
class JoinedRow {
 public:
  float maximum = -kInfinity, sum = 0;

  TWINATTN_DEVICE JoinedRow(Part part, int parts, int state_at)
      : part_(part), parts_(parts), state_at_(state_at) {
    for (int n = 0; n < parts; ++n) maximum = fmaxf(maximum, state(n).x);
    for (int n = 0; n < parts; ++n) sum += state(n).y * weight(n);
  }

  // By a power of two of neighbouring lanes, each with four features at a time.
  template <class Stored>
  TWINATTN_DEVICE void write(Stored* to, int lanes, int features, float scale) const {
    for (int feature = 4 * (threadIdx.x & (lanes - 1)); feature < features; feature += 4 * lanes) {
      float total[4] = {};
      for (int n = 0; n < parts_; ++n) {
        const auto sums = *reinterpret_cast<const gpu::Pack<float, 4>*>(part_(n) + feature);
        for (int e = 0; e < 4; ++e) total[e] += sums.at[e] * weight(n);
      }
      multiply(total, scale);
      *reinterpret_cast<gpu::Pack<Stored, 4>*>(to + feature) = gpu::pack_from_floats<Stored, 4>(total);
    }
  }

 private:
  TWINATTN_DEVICE float2 state(int n) const { return *reinterpret_cast<const float2*>(part_(n) + state_at_); }
  TWINATTN_DEVICE float weight(int n) const {
    return gpu::fast_exp2((state(n).x - finite_maximum(maximum)) * kLog2E);
  }

  const Part part_;
  const int parts_, state_at_;
};

// Each warp's sums pass through its own tiles, and the block's through the first warp's.
template <class T>
struct RowJoiner {
  const Params& p;
  const WarpDecodePlan& plan;
  const SplitKv& split;
  const BlockRows& block;
  uint8_t* tiles;

  // Writes the rows, or their split for a second kernel.
  template <int kCount>
  TWINATTN_DEVICE void join(int warp, const RunningSoftmax& softmax, const float (&out)[kCount]) const {
    share(warp, softmax, out);
    __syncthreads();
    // As many threads to a row as leave one pass over the rows, from 2 to 32.
    const int log_lanes = clamp(__clz(2 * block.count - 1) - __clz(blockDim.x), 1, 5);
    if (const int row = threadIdx.x >> log_lanes; row < block.count) join_warps(row, 1 << log_lanes);
    if (!plan.is_clustered) return;
    sm90::sync_cluster();
    for (int row = warp * plan.splits + block.split; row < block.count; row += plan.warps * plan.splits) {
      auto of_block = [&](int rank) { return sm90::pointer_in(rank, sums_of(0, row)); };
      finish(row, 32, JoinedRow(of_block, plan.splits, p.value_size + 2));
    }
    sm90::sync_cluster_relaxed();  // a block's memory must outlast the others' reads
  }

 private:
  TWINATTN_DEVICE float* sums_of(int warp, int row) const {
    return reinterpret_cast<float*>(tiles + warp * plan.warp_bytes) +
           row * WarpDecodePlan::floats_of_row(p.value_size);
  }
  TWINATTN_DEVICE int token_of(int row) const { return uint32_t(block.first_row + row) / uint32_t(p.group); }
  TWINATTN_DEVICE int head_of(int row) const {
    return (block.kv_head - token_of(row)) * p.group + block.first_row + row;
  }
  static TWINATTN_DEVICE bool is_first_of(int lanes) { return (threadIdx.x & (lanes - 1)) == 0; }

  template <int kCount>
  TWINATTN_DEVICE void share(int warp, const RunningSoftmax& softmax, const float (&out)[kCount]) const {
    const int lane = sm90::lane_index();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = softmax.row_sum(r);
      if (lane / 4 + 8 * r >= block.count) continue;
      float* row = sums_of(warp, lane / 4 + 8 * r);
#pragma unroll
      for (int e = 2 * r; e < kCount; e += 4) {
        if (column_of(e) < p.value_size)
          *reinterpret_cast<float2*>(row + lane % 4 * 2 + column_of(e)) = {out[e], out[e + 1]};
      }
      if (lane % 4 == 0) *reinterpret_cast<float2*>(row + p.value_size) = {softmax.reference(r), sum};
    }
  }

  TWINATTN_DEVICE void join_warps(int row, int lanes) const {
    const JoinedRow joined([&](int warp) { return sums_of(warp, row); }, plan.warps, p.value_size);
    if (plan.splits == 1) return finish(row, lanes, joined);
    if (plan.is_clustered) {
      float* const to = sums_of(0, row);
      if (is_first_of(lanes))
        *reinterpret_cast<float2*>(to + p.value_size + 2) = {joined.maximum, joined.sum};
      return joined.write(to, lanes, p.value_size, 1);
    }
    const int64_t slot = split.slot(p, block.b, token_of(row), head_of(row), block.split);
    if (is_first_of(lanes)) split.store_state(slot, joined.maximum, joined.sum);
    joined.write(split.out(slot), lanes, p.value_size, 1);
  }

  template <class Joined>
  TWINATTN_DEVICE void finish(int row, int lanes, const Joined& joined) const {
    const int token = token_of(row), h = head_of(row);
    const FinishedRow<float> finished = finish_row(p, block.b, h, joined.maximum, joined.sum);
    if (is_first_of(lanes)) store_stats(p, block.b, token, h, finished.stats);
    joined.write(p.out.row<T>(block.b, token, h), lanes, p.value_size, finished.out_scale);
  }
};

}  // namespace twinattn::attention::hopper
