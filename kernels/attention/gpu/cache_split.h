#pragma once

#include "kernels/attention/gpu/split_kv.h"
#include "kernels/attention/online_softmax.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/numeric.h"

// Shares the reading of a KV cache evenly among the blocks of a grid, whatever the lengths on the device.
//
// A unit is one tile of query rows of one sequence and KV head; the rows run over (query, head in the group).
// The units' key tiles, laid end to end, are cut into equal shares. So a block has at most two units that it
// shares with others, its first and its last, and merge_partials() joins those KV splits. A few neighbouring
// KV heads take each share side by side, so that they read the same DRAM pages at the same time.
//
// Finding a share takes about 1.6 us on an H100. So where few units cannot differ much, each gets the same
// number of blocks instead.
namespace twinattn::attention {

// The unit that a block's share begins in the middle of. That share is the `rank`th of the `followers` that
// come after the unit's first. If there is no such unit, `rank` is 0 and the rest means nothing.
struct alignas(16) SplitUnit {
  int b, kv_head, first_row, rows;
  int q_start, valid;  // of its sequence
  int rank, followers;
};

struct CacheSplit {
  int tile_rows;
  int shares, abreast, head_sets;  // a set is `abreast` KV heads
  int unit_blocks;                 // if not 0, the blocks that each unit gets
  // Two slots a block. A slot has, for each of `tile_rows`, the unnormalised output and (maximum, sum).
  float* partial_out;
  float* partial_state;
  int partial_stride;      // from one row of `partial_out` to the next, in whole vectors of 4
  SplitUnit* split_units;  // one a block
  SequenceFilter filter;

  TWINATTN_HOST_DEVICE int blocks() const { return shares * abreast; }
};

// Takes scratch. The kernel is then launched with blocks(), which may be 0.
CacheSplit plan_cache_split(const Params& p, int tile_rows, int tile_keys, int blocks_per_multiprocessor,
                            Context& context);
void merge_partials(const Params& p, const CacheSplit& split, Context& context);

// The keys of one unit that one block reads.
struct KvSplit {
  int b, kv_head;
  int first_row, rows;
  Range keys;  // may be empty; its rows must be written all the same
  int slot;    // negative when the KV split is the whole unit
  Sequence sequence;

  TWINATTN_DEVICE int query(const Params& p, int row) const { return (first_row + row) / p.group; }
  TWINATTN_DEVICE int head(const Params& p, int row) const {
    return kv_head * p.group + (first_row + row) % p.group;
  }
};

// Writes one row of a KV split, a number at a time.
class CacheRowWriter {
 public:
  // `sum` is that of exp(score - maximum) over the KV split, or NaN if the row sees a bad page. One of the
  // row's threads, its leader, also writes what the row has once. `Split` places rows as KvSplit does.
  template <class Split>
  TWINATTN_DEVICE CacheRowWriter(const Params& p, const CacheSplit& split, const Split& kv_split, int row,
                                 float maximum, float sum, bool leader) {
    if (kv_split.slot >= 0) {
      const int64_t at = int64_t(kv_split.slot) * split.tile_rows + row;
      data_ = split.partial_out + at * split.partial_stride;
      if (leader) split.partial_state[2 * at] = maximum, split.partial_state[2 * at + 1] = sum;
      return;
    }
    const int token = kv_split.sequence.q_start + kv_split.query(p, row), h = kv_split.head(p, row);
    const FinishedRow<float> finished =
        finish_row<float>(p, kv_split.b, h, maximum, kv_split.sequence.valid ? sum : NAN);
    if (leader) store_stats(p, kv_split.b, token, h, finished.stats);
    data_ = static_cast<char*>(p.out.data) + p.out.offset(kv_split.b, token, h) * size_of(p.dtype);
    stride_ = p.out.feature_stride;
    scale_ = finished.out_scale;
    dtype_ = p.dtype;
  }

  // `value` is the sum of exp(score - maximum) * v, for a feature below value_size.
  TWINATTN_DEVICE void operator()(int feature, float value) const {
    gpu::store_float(data_, dtype_, feature * stride_, value * scale_);
  }

  // The same for N features, which must be one aligned vector. T is the output's type.
  template <class T, int N>
  TWINATTN_DEVICE void write_run(int feature, const float* values) const {
    float scaled[N];
#pragma unroll
    for (int e = 0; e < N; ++e) scaled[e] = gpu::rounded_product(values[e], scale_);
    const auto store = [&](auto type) {
      using Stored = decltype(type);
      Stored* first = static_cast<Stored*>(data_) + (N == 1 ? feature * stride_ : feature);
      *reinterpret_cast<gpu::Pack<Stored, N>*>(first) = gpu::pack_from_floats<Stored, N>(scaled);
    };
    sizeof(T) == 4 || dtype_ == DType::float32 ? store(float{}) : store(T{});
  }

  // Calls write(store), where store does the same with less code. T is the output's type, of 16 bits.
  template <class T, class Write>
  TWINATTN_DEVICE void write_all(Write write) const {
    if (dtype_ == DType::float32)
      return write([&](int feature, float value) { static_cast<float*>(data_)[feature] = value; });
    write([&](int feature, float value) {
      static_cast<T*>(data_)[feature * stride_] = gpu::from_float<T>(value * scale_);
    });
  }

 private:
  void* data_;
  int64_t stride_ = 1;
  float scale_ = 1;
  DType dtype_ = DType::float32;
};

// What one warp has made of a row.
template <int kFeatures>
struct alignas(8) RowPart {
  float out[kFeatures], maximum, sum;
};

// Joins the parts of a row, and writes it. `thread` is one of the `threads` that take part.
template <int kParts, int kFeatures>
TWINATTN_DEVICE void write_joined(const Params& p, const CacheSplit& split, const KvSplit& kv_split, int row,
                                  const RowPart<kFeatures>* parts, int thread, int threads) {
  float maximum = -kInfinity, sum = 0, weights[kParts];
  for (int n = 0; n < kParts; ++n) maximum = fmaxf(maximum, parts[n].maximum);
  for (int n = 0; n < kParts; ++n) {
    weights[n] = expf(parts[n].maximum - finite_maximum(maximum));
    sum += parts[n].sum * weights[n];
  }
  const CacheRowWriter write(p, split, kv_split, row, maximum, sum, thread == 0);
#pragma unroll 1
  for (int first = thread; first < p.value_size; first += 4 * threads) {
    // All four loads go first, since the compiler cannot move them past a store.
    float values[4] = {};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int feature = lesser(first + e * threads, p.value_size - 1);
      for (int n = 0; n < kParts; ++n) values[e] += parts[n].out[feature] * weights[n];
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (first + e * threads < p.value_size) write(first + e * threads, values[e]);
    }
  }
}

// A block's KV splits, in order. Each thread that holds one walks the same list. `kCached` is as for
// sequence_of().
template <int kThreads, int kTileRows, int kTileKeys, bool kCached = true>
class CacheWalk {
 public:
  struct Scratch {
    int64_t warp_totals[kThreads / gpu::kWarpSize];
    int64_t first_before;
    int first_sequence;
    int tiles_before, tiles_from;  // of the SplitUnit, counted from the start of the share
  };

  // kThreads neighbours take part, and `sync()` is their barrier. `scratch` is shared memory. One thread of
  // the block, its leader, tells merge_partials() what to join.
  template <class Sync>
  TWINATTN_DEVICE CacheWalk(const Params& p, const CacheSplit& split, Scratch& scratch, bool leader,
                            Sync sync)
      : scratch_(scratch), leader_(leader) {
    position_ = 0;
    if (split.unit_blocks) return;
    head_in_set_ = blockIdx.x % split.abreast;
    const int thread = threadIdx.x % kThreads, own_warp = thread / gpu::kWarpSize, lane = gpu::lane_index();
    const int run = ceil_div(p.batch, kThreads), first = lesser(thread * run, p.batch);
    const int stop = lesser(first + run, p.batch);
    int64_t own = 0;
#pragma unroll 1
    for (int b = first; b < stop; ++b) own += work_of(p, split, sequence_of<kCached>(p, b)).total;
    int64_t through = own, total = 0;
    for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) {
      const int64_t below = gpu::shuffle(through, greater(lane - distance, 0));
      if (lane >= distance) through += below;
    }
    if (lane == gpu::kWarpSize - 1) scratch.warp_totals[own_warp] = through;
    sync();
    for (int warp = 0; warp < kThreads / gpu::kWarpSize; ++warp) {
      if (warp == own_warp) through += total;
      total += scratch.warp_totals[warp];
    }
    share_size_ = greater<int64_t>(ceil_div(total, split.shares), 1);
    position_ = blockIdx.x / split.abreast * share_size_;
    end_ = lesser(position_ + share_size_, total);
    if (through - own <= position_ && position_ < through) {
      scratch.first_sequence = first;
      scratch.first_before = through - own;
    }
    if (leader) scratch.tiles_before = scratch.tiles_from = 0;
    sync();
    b_ = scratch.first_sequence;
    before_ = scratch.first_before;
  }

  TWINATTN_DEVICE bool next(const Params& p, const CacheSplit& split, KvSplit& kv_split) {
    if (split.unit_blocks) return position_++ == 0 && equal_kv_split(p, split, kv_split);
    Work work;
    for (;; before_ += work.total, ++b_) {
      if (position_ >= end_ || b_ == p.batch) {
        if (leader_) count_followers(split.split_units[blockIdx.x]);
        return false;
      }
      kv_split.sequence = sequence_of<kCached>(p, b_);
      work = work_of(p, split, kv_split.sequence);
      if (position_ < before_ + work.total) break;
    }
    const int unit = int((position_ - before_) / work.key_tiles);
    const int tile = int(position_ - before_ - int64_t(unit) * work.key_tiles);
    const int tiles = int(lesser<int64_t>(work.key_tiles - tile, end_ - position_));
    int head_set = unit;
    Range seen = work.keys;
    kv_split.b = b_;
    kv_split.first_row = 0;
    kv_split.rows = work.rows;
    // A decoding step waits for this code before its first load, and has no need of these divisions.
    if (work.rows > kTileRows) {
      const int row_tiles = ceil_div(work.rows, kTileRows);
      head_set = unit / row_tiles;
      kv_split.first_row = unit % row_tiles * kTileRows;
      kv_split.rows = lesser(kTileRows, work.rows - kv_split.first_row);
      seen =
          keys_of_any(p, kv_split.sequence, kv_split.query(p, 0), kv_split.query(p, kv_split.rows - 1) + 1);
    }
    kv_split.kv_head = head_set * split.abreast + head_in_set_;
    kv_split.keys = {greater(work.keys.begin + tile * kTileKeys, seen.begin),
                     lesser(work.keys.begin + (tile + tiles) * kTileKeys, seen.end)};
    kv_split.slot = tiles == work.key_tiles ? -1 : 2 * int(blockIdx.x) + (tile == 0);
    if (leader_ && tile > 0) {
      split.split_units[blockIdx.x] = {b_,
                                       kv_split.kv_head,
                                       kv_split.first_row,
                                       kv_split.rows,
                                       kv_split.sequence.q_start,
                                       kv_split.sequence.valid,
                                       0,
                                       0};
      scratch_.tiles_before = tile;
      scratch_.tiles_from = work.key_tiles - tile;
    }
    position_ += tiles;
    return true;
  }

 private:
  struct Work {
    Range keys;
    int rows, key_tiles;
    int64_t total;
  };

  static TWINATTN_DEVICE Work work_of(const Params& p, const CacheSplit& split, const Sequence& s) {
    Work work;
    work.keys = keys_of_any(p, s, 0, s.q_length);
    // A packed sequence that is not valid has no rows here: fill_unserved_rows marks it.
    const int queries = p.cu_seqlens_q || (!kCached && p.q_lengths) ? s.q_length : s.q_extent;
    work.rows = split.filter.takes(s) ? queries * p.group : 0;
    work.key_tiles = work.keys.empty() ? 1 : ceil_div(work.keys.end - work.keys.begin, kTileKeys);
    work.total = int64_t(ceil_div(work.rows, kTileRows) * split.head_sets) * work.key_tiles;
    return work;
  }

  // Each sequence has one tile of rows.
  TWINATTN_DEVICE bool equal_kv_split(const Params& p, const CacheSplit& split, KvSplit& kv_split) const {
    const uint32_t parts = split.unit_blocks, unit = blockIdx.x / parts, part = blockIdx.x - unit * parts;
    kv_split.b = unit / uint32_t(p.kv_heads);
    kv_split.kv_head = unit - kv_split.b * p.kv_heads;
    kv_split.sequence = sequence_of<kCached>(p, kv_split.b);
    const Work work = work_of(p, split, kv_split.sequence);
    const Range tiles = part_of(work.key_tiles, part, parts);
    kv_split.first_row = 0;
    kv_split.rows = work.rows;
    kv_split.keys = {work.keys.begin + tiles.begin * kTileKeys,
                     lesser(work.keys.begin + tiles.end * kTileKeys, work.keys.end)};
    kv_split.slot = parts == 1 ? -1 : 2 * int(blockIdx.x) + (part == 0);
    if (leader_) {
      split.split_units[blockIdx.x] = {
          kv_split.b, kv_split.kv_head, 0, kv_split.rows, kv_split.sequence.q_start, kv_split.sequence.valid,
          int(part),  int(parts) - 1};
    }
    return kv_split.rows > 0;
  }

  // Left to the end, where no load waits for its divisions.
  TWINATTN_DEVICE void count_followers(SplitUnit& unit) const {
    const int share = int(lesser<int64_t>(share_size_, kMaxTokens));
    unit.rank = ceil_div(scratch_.tiles_before, share);
    unit.followers = unit.rank - 1 + ceil_div(scratch_.tiles_from, share);
  }

  Scratch& scratch_;
  int64_t position_, end_, share_size_, before_;
  int b_, head_in_set_;
  bool leader_;
};

}  // namespace twinattn::attention
