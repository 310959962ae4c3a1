#pragma once

#include "kernels/attention/hopper/store.h"
#include "kernels/attention/hopper/wide.h"
#include "kernels/attention/hopper/wide_pair.h"

// What the wide kernels share. A block is four warpgroups. One loads, and one, the scorer, makes tiles of
// weights. The other two, the summers, each multiply those by half of an operand's columns.
namespace twinattn::attention::hopper {

inline constexpr int kWideThreads = 4 * sm90::kWarpgroupThreads, kSummerRegisters = 160;

template <class T>
using WideHalf = sm90::Tile<T, kWideKeys, kWideValueSize / 2>;

// Whether more tiles follow. If not, the sums are rounded, or stored in float32, or there are none.
struct Handover {
  enum Kind { more, finished, partial, end };
};

// At the end of the sums: where each row goes, if anywhere, and its factor.
struct RowEnds {
  float scale[kWideRows];
  void* target[kWideRows];
};

// What comes with a block's `weight_tile`.
struct Weights : RowEnds {
  sm90::Pipe<1> pipe;
  int kind;
  float2 shrink[kWideRows / 2];  // of the sums so far, for the two rows of each four threads
};

// A summer's half of the columns, in two parts: ptxas refuses a wider product in a block of four warpgroups.
inline constexpr int kSumColumns = kWideValueSize / 4;
using WideSums = float[2][kSumColumns / 2];

TWINATTN_DEVICE void scale_sums(WideSums& out, float2 factors) {
  const float factor[2] = {factors.x, factors.y};
  if (!__any_sync(sm90::kAllLanes, factor[0] != 1 || factor[1] != 1)) return;
#pragma unroll
  for (int e = 0; e < kSumColumns / 2; ++e) out[0][e] *= factor[row_of(e)], out[1][e] *= factor[row_of(e)];
}

// `row` is the first of the thread's two.
template <class Stored>
TWINATTN_DEVICE void store_sums(const WideSums& out, const RowEnds& ends, int half, int row, int features) {
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const int first = (2 * half + part) * kSumColumns;
    auto from_first = [&](void* target) { return target ? static_cast<Stored*>(target) + first : nullptr; };
    const RowPointers<Stored> rows{{from_first(ends.target[row]), from_first(ends.target[row + 8])}};
    if constexpr (std::is_same_v<Stored, float>) {
      store_unrounded(rows, features - first, out[part]);
    } else {
      store_directly(rows, features - first, out[part], {1, 1});
    }
  }
}

// Where a warp's rows of weights go in a tile.
class WeightStore {
 public:
  template <class Tile>
  TWINATTN_DEVICE WeightStore(const Tile&, int warp) {
    // The shuffle keeps the compiler from working this out anew for each tile.
    const int lane = sm90::lane_index();
    offset_ = __shfl_sync(sm90::kAllLanes, Tile::offset(16 * warp + lane % 16, lane / 16 * 8), lane);
  }

  template <class Tile>
  TWINATTN_DEVICE void store(Tile& tile, const uint32_t (&pairs)[kWideKeys / 4]) const {
#pragma unroll
    for (int block = 0; block < kWideKeys / 16; ++block)
      sm90::store_matrices<false>(tile.panel(0) + (offset_ ^ 32 * block), pairs + 4 * block);
  }

 private:
  uint32_t offset_;  // the swizzle makes the next columns an exclusive or away
};

// The scorer's end of Weights, for one warp.
template <class Block>
class WeightWriter {
 public:
  TWINATTN_DEVICE WeightWriter(Block& shared, int warp) : shared_(shared), place_(shared.weight_tile, warp) {}

  TWINATTN_DEVICE void acquire() { shared_.weights.pipe.acquire(at_); }

  // Acquires too.
  TWINATTN_DEVICE void store(const float (&weights)[kWideKeys / 2]) {
    uint32_t pairs[kWideKeys / 4];
    sm90::pack<typename Block::Element>(pairs, weights);
    acquire();
    place_.store(shared_.weight_tile, pairs);
  }

  // The proxy fence is left to the summers, which have more time.
  TWINATTN_DEVICE void publish(Handover::Kind kind) {
    shared_.weights.kind = kind;
    shared_.weights.pipe.full[0].arrive_warp();
    at_.advance();
  }

 private:
  Block& shared_;
  const WeightStore place_;
  sm90::Cursor<1> at_;
};

// One warp of a summer. The block's loads alternate between two `buffers`, whose halves have their own pipes.
template <class Block>
class WideSummer {
 public:
  using Sums = WideSums;

  // `warp` counts through both summers.
  TWINATTN_DEVICE WideSummer(Block& shared, int warp)
      : shared_(shared), half_(warp / 4), row_(warp % 4 * 16 + sm90::lane_index() / 4) {}

  TWINATTN_DEVICE int await() {
    shared_.weights.pipe.wait(weights_at_);
    return sm90::uniform(shared_.weights.kind);
  }

  TWINATTN_DEVICE void release() {
    shared_.weights.pipe.release(weights_at_);
    weights_at_.advance();
  }

  TWINATTN_DEVICE void shrink(Sums& out) const {
    scale_sums(out, shared_.weights.shrink[threadIdx.x % sm90::kWarpgroupThreads / 4]);
  }
  TWINATTN_DEVICE void scale(Sums& out) const {
    scale_sums(out, {shared_.weights.scale[row_], shared_.weights.scale[row_ + 8]});
  }

  // Adds the weights times the next load but `skipped`, which only the scorer reads. It is done with those,
  // so the barrier cannot be a whole phase behind. The product also waits for the `cue`, if there is one.
  TWINATTN_DEVICE void add(Sums& out, int skipped, bool paired = false, sm90::Barrier* cue = nullptr) {
    sm90::Pipe<2>& pipe = shared_.chunk_pipes[half_];
    loads_ += skipped;
    const sm90::Cursor<2> at{loads_ % 2, loads_ / 2 % 2};
    pipe.wait(at);
    sm90::fence_async_proxy();
    if (cue) cue->wait(weights_at_.parity);
    const auto weights = sm90::rows_of(shared_.weight_tile);
    const auto& operand = shared_.buffers[at.stage].halves[half_];
    sm90::pin(out[1]);
    sm90::start_product(out[0], weights, sm90::columns_of(operand), true);
    sm90::start_product(out[1], weights, sm90::columns_of(operand, kSumColumns), true);
    sm90::finish_products<0>(out[0], out[1]);
    release_in_pair(pipe, at, paired);
    ++loads_;
  }

  template <class Stored>
  TWINATTN_DEVICE void store(const Sums& out, int features) const {
    store_sums<Stored>(out, shared_.weights, half_, row_, features);
  }

 private:
  Block& shared_;
  const int half_, row_;
  uint32_t loads_ = 0;
  sm90::Cursor<1> weights_at_;
};

}  // namespace twinattn::attention::hopper
