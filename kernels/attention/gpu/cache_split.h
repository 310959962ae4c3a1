#pragma once

#include "kernels/attention/mask.h"
#include "kernels/attention/online_softmax.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

// Shares the reading of a KV cache evenly among the blocks of a grid, whatever the lengths on the device.
//
// A unit is one tile of query rows of one sequence and KV head; the rows run over (query, head in the group).
// The units' key tiles, laid end to end, are cut into equal shares. So a block has at most two units that it
// shares with others, its first and its last, and merge_partials() joins those pieces. A few neighbouring
// KV heads take each share side by side, so that they read the same DRAM pages at the same time.
namespace twinattn::attention {

// A unit that goes on in `followers` later shares.
struct SplitUnit {
  int b, kv_head, first_row, followers;
};

struct CacheSplit {
  int tile_rows, tile_keys;
  int shares, abreast;
  // Two slots a block. A slot has, for each of `tile_rows`, the unnormalised output and (maximum, sum).
  float* partial_out;
  float* partial_state;
  SplitUnit* split_units;  // one a block

  TWINATTN_HOST_DEVICE int blocks() const { return shares * abreast; }
};

// Takes scratch. The kernel is then launched with blocks(), which may be 0.
CacheSplit plan_cache_split(const Params& p, int tile_rows, int tile_keys, int blocks_per_multiprocessor,
                            Context& context);
// `early` lets it start up while the kernel before it runs, which needs a build for sm_90.
void merge_partials(const Params& p, const CacheSplit& split, Context& context, bool early = false);

// The keys of one unit that one block reads.
struct CachePiece {
  int b, kv_head;
  int first_row, rows;
  Range keys;  // may be empty; its rows must be written all the same
  int slot;    // negative when the piece is the whole unit
  Sequence sequence;

  TWINATTN_DEVICE int query(const Params& p, int row) const { return (first_row + row) / p.group; }
  TWINATTN_DEVICE int head(const Params& p, int row) const {
    return kv_head * p.group + (first_row + row) % p.group;
  }
};

// Writes one row of a piece, a number at a time.
class CacheRowWriter {
 public:
  // `sum` is that of exp(score - maximum) over the piece, or NaN if the row sees a bad page. One of the row's
  // threads, its leader, also writes what the row has once.
  TWINATTN_DEVICE CacheRowWriter(const Params& p, const CacheSplit& split, const CachePiece& piece, int row,
                                 float maximum, float sum, bool leader) {
    if (piece.slot >= 0) {
      const int64_t at = int64_t(piece.slot) * split.tile_rows + row;
      data_ = split.partial_out + at * p.value_size;
      if (leader) split.partial_state[2 * at] = maximum, split.partial_state[2 * at + 1] = sum;
      return;
    }
    const int token = piece.sequence.q_start + piece.query(p, row), h = piece.head(p, row);
    const FinishedRow<float> finished =
        finish_row<float>(p, piece.b, h, maximum, piece.sequence.valid ? sum : NAN);
    if (leader) store_stats(p, piece.b, token, h, finished.stats);
    data_ = static_cast<char*>(p.out.data) + p.out.offset(piece.b, token, h) * size_of(p.dtype);
    stride_ = p.out.feature_stride;
    scale_ = finished.out_scale;
    dtype_ = p.dtype;
  }

  // `value` is the sum of exp(score - maximum) * v, for a feature below value_size.
  TWINATTN_DEVICE void operator()(int feature, float value) const {
    gpu::store_float(data_, dtype_, feature * stride_, value * scale_);
  }

 private:
  void* data_;
  int64_t stride_ = 1;
  float scale_ = 1;
  DType dtype_ = DType::float32;
};

// A block's pieces, in order. Each thread that holds one walks the same list.
template <int kThreads>
class CacheWalk {
 public:
  struct Scratch {
    int64_t warp_totals[kThreads / gpu::kWarpSize];
    int64_t first_before;
    int first_sequence;
  };

  // Every thread of the block must take part. `scratch` is shared memory.
  TWINATTN_DEVICE CacheWalk(const Params& p, const CacheSplit& split, Scratch& scratch) {
    const int run = ceil_div(p.batch, kThreads), first = lesser(int(threadIdx.x) * run, p.batch);
    const int stop = lesser(first + run, p.batch), lane = gpu::lane_index();
    int64_t own = 0;
    for (int b = first; b < stop; ++b) own += work_of(p, split, sequence_of(p, b)).total;
    int64_t through = own, total = 0;
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      const int64_t below = gpu::shuffle(through, greater(lane - distance, 0));
      if (lane >= distance) through += below;
    }
    if (lane == gpu::kWarpSize - 1) scratch.warp_totals[gpu::warp_index()] = through;
    __syncthreads();
    for (int warp = 0; warp < kThreads / gpu::kWarpSize; ++warp) {
      if (warp == gpu::warp_index()) through += total;
      total += scratch.warp_totals[warp];
    }
    share_size_ = greater<int64_t>(ceil_div(total, split.shares), 1);
    position_ = blockIdx.x / split.abreast * share_size_;
    end_ = lesser(position_ + share_size_, total);
    if (through - own <= position_ && position_ < through) {
      scratch.first_sequence = first;
      scratch.first_before = through - own;
    }
    if (threadIdx.x == 0) split.split_units[blockIdx.x].followers = 0;
    __syncthreads();
    b_ = scratch.first_sequence;
    before_ = scratch.first_before;
  }

  // One thread of the block passes `leader`, on every call.
  TWINATTN_DEVICE bool next(const Params& p, const CacheSplit& split, bool leader, CachePiece& piece) {
    if (position_ >= end_) return false;
    Work work;
    for (;; before_ += work.total, ++b_) {
      piece.sequence = sequence_of(p, b_);
      work = work_of(p, split, piece.sequence);
      if (position_ < before_ + work.total) break;
    }
    const int64_t unit = (position_ - before_) / work.key_tiles;
    const int tile = int(position_ - before_ - unit * work.key_tiles);
    const int tiles = int(lesser<int64_t>(work.key_tiles - tile, end_ - position_));
    piece.b = b_;
    piece.kv_head = int(unit) / work.row_tiles * split.abreast + blockIdx.x % split.abreast;
    piece.first_row = int(unit) % work.row_tiles * split.tile_rows;
    piece.rows = lesser(split.tile_rows, work.rows - piece.first_row);
    const Range seen = keys_of_any(p, piece.sequence, piece.query(p, 0), piece.query(p, piece.rows - 1) + 1);
    piece.keys = {greater(work.first_key + tile * split.tile_keys, seen.begin),
                  lesser(work.first_key + (tile + tiles) * split.tile_keys, seen.end)};
    piece.slot = tiles == work.key_tiles ? -1 : 2 * int(blockIdx.x) + (tile == 0);
    if (leader && tile == 0 && piece.slot >= 0) {
      split.split_units[blockIdx.x] = {b_, piece.kv_head, piece.first_row,
                                       int(ceil_div(work.key_tiles - tiles, share_size_))};
    }
    position_ += tiles;
    return true;
  }

  // A packed sequence that is not valid has no rows here: fill_unserved_rows marks it.
  static TWINATTN_DEVICE int rows_of(const Params& p, const Sequence& s) {
    return (p.cu_seqlens_q ? s.q_length : s.q_extent) * p.group;
  }

 private:
  struct Work {
    int rows, row_tiles, first_key, key_tiles;
    int64_t total;
  };

  static TWINATTN_DEVICE Work work_of(const Params& p, const CacheSplit& split, const Sequence& s) {
    const Range keys = keys_of_any(p, s, 0, s.q_length);
    Work work;
    work.rows = rows_of(p, s);
    work.row_tiles = ceil_div(work.rows, split.tile_rows);
    work.first_key = keys.begin;
    work.key_tiles = keys.empty() ? 1 : ceil_div(keys.end - keys.begin, split.tile_keys);
    work.total = int64_t(work.row_tiles) * work.key_tiles * (p.kv_heads / split.abreast);
    return work;
  }

  int64_t position_, end_, share_size_, before_;
  int b_;
};

}  // namespace twinattn::attention
