#pragma once

#include "kernels/attention/hopper/cache_loader.h"
#include "kernels/attention/hopper/softmax.h"

// The consumer of the cached kernel. The query heads of a KV head are packed into the rows of its tile.
namespace twinattn::attention::hopper {

// A warp's 16 rows of a piece, and what the keys so far have made of them.
template <class T, int kHeadSize>
struct RunningRows {
  Range visible[2];
  float slope[2];
  int position[2];  // of the row, less the thread's first column
  RunningSoftmax softmax;
  float out[kHeadSize / 2] = {};

  TWINATTN_DEVICE RunningRows(const Params& p, const CachePiece& piece, int first_row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int real = lesser(first_row + sm90::lane_index() / 4 + 8 * r, piece.rows - 1);
      const int i = piece.query(p, real);
      visible[r] = keys_of_query(p, piece.sequence, i);
      visible[r].end = lesser(visible[r].end, piece.keys.end);
      slope[r] = p.alibi_slopes ? p.alibi_slopes.at<float>(piece.b, piece.head(p, real)) : 0;
      position[r] = i + piece.sequence.offset - sm90::lane_index() % 4 * 2;
    }
  }

  // Turns q.k into the weights of the values, and rescales `out` to go with them.
  template <int kCount>
  TWINATTN_DEVICE void weigh(const CachedArguments& a, float (&scores)[kCount], int first_key,
                             uint32_t (&weights)[kCount / 2]) {
    if (a.p.softcap.narrow != 0) squash(scores, a.scaling);
    if (a.scaling.converts) convert(scores, a.scaling);
    if (a.p.alibi_slopes)
      add_alibi_tile(scores, slope, {float(position[0] - first_key), float(position[1] - first_key)});
    const int stop = first_key + 2 * kCount;
    if (__any_sync(sm90::kAllLanes,
                   !visible[0].covers(first_key, stop) || !visible[1].covers(first_key, stop)))
      hide_outside(scores, visible, first_key);
    if (softmax.absorb<true>(scores, a.scaling)) softmax.rescale(out);
    sm90::pack<T>(weights, scores);
  }
};

// With 64 query rows, the warps divide the rows and multiply as one warpgroup. With 16 they divide each
// tile's keys, so that one warp's softmax does not hold up the reading, and join their sums at the end.
template <class T, class Storage>
class CacheReader {
  static constexpr int kHeadSize = Storage::Tile::kColumns;
  // That frees q's buffer for the next piece.
  static constexpr bool kQueriesInRegisters = kHeadSize <= 128;
  using Rows = RunningRows<T, kHeadSize>;

 public:
  TWINATTN_DEVICE CacheReader(const CachedArguments& a, Storage& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp) {}

  // Returns false when the pieces have run out.
  TWINATTN_DEVICE bool read_piece() {
    shared_.q_pipe.wait(q_at_);
    const CachePiece& piece = shared_.pieces[q_at_.parity];
    if (sm90::uniform(piece.rows) == 0) return false;
    const int first_row = Storage::kDividesKeys ? 0 : 16 * warp_;
    Rows rows(p_, piece, first_row);
    if constexpr (kQueriesInRegisters) {
      sm90::load_rows(queries_, shared_.q, first_row);
      sm90::pin(queries_);
      shared_.q_pipe.release(q_at_);
    }
    const bool has_rows = first_row < sm90::uniform(piece.rows);
    const int end = sm90::uniform(piece.keys.end);
    uint32_t bad_pages = 0;
    for (int first = sm90::uniform(piece.keys.begin); first < end; first += kCacheKeys) {
      shared_.pipe.wait(at_);
      bad_pages |= shared_.bad_pages[at_.stage];
      if constexpr (Storage::kDividesKeys) {
        attend_own_keys(rows, first);
      } else {
        attend_all_keys(rows, first, has_rows);
      }
      shared_.pipe.release(at_);
      at_.advance();
    }
    if constexpr (!kQueriesInRegisters) shared_.q_pipe.release(q_at_);
    q_at_.advance();
    if constexpr (Storage::kDividesKeys) {
      join_and_write(rows, piece, bad_pages != 0);
    } else if (has_rows) {
      write(rows, piece, bad_pages != 0);
    }
    return true;
  }

 private:
  TWINATTN_DEVICE void attend_all_keys(Rows& rows, int first_key, bool has_rows) {
    float scores[kCacheKeys / 2];
    uint32_t weights[kCacheKeys / 4] = {};
    sm90::fence_async_proxy();
    if constexpr (kQueriesInRegisters) {
      sm90::start_product<T>(scores, queries_, sm90::rows_of(shared_.k[at_.stage]), false);
    } else {
      sm90::start_product<T>(scores, sm90::rows_of(shared_.q), sm90::rows_of(shared_.k[at_.stage]), false);
    }
    sm90::finish_products<0>(scores);
    if (has_rows) rows.weigh(a_, scores, first_key, weights);
    sm90::pin(weights);
    sm90::start_product<T>(rows.out, weights, sm90::columns_of(shared_.v[at_.stage]), true);
    sm90::finish_products<0>(rows.out, weights);
  }

  TWINATTN_DEVICE void attend_own_keys(Rows& rows, int first_key) {
    const int lane = sm90::lane_index(), own = 16 * warp_;
    // Two sums halve the chain of products that wait for each other.
    float scores[2][8] = {};
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      uint32_t* queries = queries_ + 4 * step;
      uint32_t keys[4];
      if constexpr (!kQueriesInRegisters)
        sm90::load_matrices<false>(queries, shared_.q.address(lane % 16, 16 * step + lane / 16 * 8));
      sm90::load_matrices<false>(
          keys, shared_.k[at_.stage].address(own + lane % 8 + lane / 16 * 8, 16 * step + (lane & 8)));
      multiply_add(scores[step % 2], queries, keys);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) scores[0][e] += scores[1][e];
    uint32_t weights[4];
    rows.weigh(a_, scores[0], first_key + own, weights);
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      uint32_t values[4];
      sm90::load_matrices<true>(values,
                                shared_.v[at_.stage].address(own + lane % 16, 16 * step + lane / 16 * 8));
      multiply_add(rows.out + 8 * step, weights, values);
    }
    // The copy engine writes this tile next.
    sm90::fence_async_proxy();
  }

  // d += a * b, all 16 x 16.
  static TWINATTN_DEVICE void multiply_add(float* d, const uint32_t* a, const uint32_t* b) {
    gpu::sm80::mma<T>(d, a, b);
    gpu::sm80::mma<T>(d + 4, a, b + 2);
  }

  TWINATTN_DEVICE void write(const Rows& rows, const CachePiece& piece, bool spoiled) const {
    const int first = sm90::lane_index() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + sm90::lane_index() / 4 + 8 * r;
      const float sum = rows.softmax.row_sum(r);
      if (row >= piece.rows) continue;
      const CacheRowWriter writer(p_, a_.split, piece, row, rows.softmax.reference(r), spoiled ? NAN : sum,
                                  first == 0);
      writer.write_all<T>([&](auto store) {
#pragma unroll
        for (int e = 0; e < kHeadSize / 2; ++e) {
          if (row_of(e) == r && first + column_of(e) < p_.value_size)
            store(first + column_of(e), rows.out[e]);
        }
      });
    }
  }

  TWINATTN_DEVICE void join_and_write(const Rows& rows, const CachePiece& piece, bool spoiled) {
    const int lane = sm90::lane_index(), count = sm90::uniform(piece.rows);
    sm90::named_barrier_wait(kReaderBarrier, sm90::kWarpgroupThreads);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = rows.softmax.row_sum(r);
      if (lane / 4 + 8 * r >= count) continue;
      auto& part = shared_.parts[lane / 4 + 8 * r][warp_];
#pragma unroll
      for (int e = 2 * r; e < kHeadSize / 2; e += 4)
        *reinterpret_cast<float2*>(&part.out[lane % 4 * 2 + column_of(e)]) = {rows.out[e], rows.out[e + 1]};
      if (lane % 4 == 0) part.maximum = rows.softmax.reference(r), part.sum = spoiled ? NAN : sum;
    }
    sm90::named_barrier_wait(kReaderBarrier, sm90::kWarpgroupThreads);
    const int log_threads = count <= 4 ? 5 : count <= 8 ? 4 : 3, threads = 1 << log_threads;
    const int row = (32 * warp_ + lane) >> log_threads;
    if (row < count)
      write_joined<4>(p_, a_.split, piece, row, shared_.parts[row], lane & (threads - 1), threads);
  }

  const CachedArguments& a_;
  const Params& p_;
  Storage& shared_;
  const int warp_;
  sm90::Cursor<1> q_at_;
  sm90::Cursor<Storage::kStages> at_;
  uint32_t queries_[kHeadSize / 4];
};

}  // namespace twinattn::attention::hopper
