#pragma once

#include "kernels/attention/hopper/decode_loader.h"
#include "kernels/attention/hopper/short_tiles.h"

// The consumer of the decoding kernel. The query heads of a KV head are packed into the rows of its tile.
namespace twinattn::attention::hopper {

// A warp's 16 rows of a KV split, and what the keys so far have made of them.
template <int kHeadSize, bool kGeneral>
struct RunningRows {
  GroupedRows rows;
  RowRules<kGeneral> rules;
  RunningSoftmax softmax;
  float out[kHeadSize / 2] = {};

  TWINATTN_DEVICE RunningRows(const Params& p, const KvSplit& kv_split, int first_row)
      : rows(p, kv_split.kv_head, kv_split.first_row + first_row, kv_split.first_row + kv_split.rows - 1),
        rules(p, kv_split.b, kv_split.sequence, rows) {
#pragma unroll
    for (Range& keys : rules.visible) keys.end = lesser(keys.end, kv_split.keys.end);
  }
};

// With 64 query rows, the warps divide the rows and multiply as one warpgroup. With 16 they divide each
// tile's keys, so that one warp's softmax does not hold up the reading, and join their sums at the end.
template <class Block>
class DecodeReader {
  using T = typename Block::Element;
  static constexpr int kHeadSize = Block::Tile::kColumns, kWarpKeys = Block::kKeys / 4;
  // That frees q's buffer for the next KV split.
  static constexpr bool kQueriesInRegisters = kHeadSize <= 128 || Block::kFloat8;
  // Keeps small weights normal in float16, and the largest, about e^3, finite.
  static constexpr float kWeightBoost = 1024;
  using Rows = RunningRows<kHeadSize, Block::kGeneral>;
  using Terms = PairTerms<T, Block::kDividesKeys ? 8 : kDecodeKeys / 2>;

 public:
  TWINATTN_DEVICE DecodeReader(const DecodeArguments& a, Block& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp), scaling_(a.p) {}

  // Returns false when the KV splits have run out.
  TWINATTN_DEVICE bool read_kv_split() {
    shared_.q_pipe.wait(q_at_);
    const KvSplit& kv_split = shared_.kv_splits[q_at_.parity];
    if (sm90::uniform(kv_split.rows) == 0) return false;
    Rows rows(p_, kv_split, first_row());
    float units[2] = {1, 1};
    if constexpr (kQueriesInRegisters) {
      if constexpr (Block::kFloat8) {
        load_queries_for_float8(units);
        multiply(units, p_.k_scale(kv_split.b, kv_split.kv_head));
      } else {
        sm90::load_rows(queries_, shared_.q, first_row());
      }
      sm90::pin(queries_);
      shared_.q_pipe.release(q_at_);
    }
    const bool has_rows = first_row() < sm90::uniform(kv_split.rows);
    const int end = sm90::uniform(kv_split.keys.end), b = kv_split.b;
    const float v_scale = Block::kFloat8 ? p_.v_scale(b, kv_split.kv_head) : 1;
    const Range plain = Block::kFloat8 ? plain_keys(rows, kv_split) : Range{};
    uint32_t bad_pages = 0;
    for (int first = sm90::uniform(kv_split.keys.begin); first < end; first += Block::kKeys) {
      Terms terms;
      if (Block::kGeneral && has_rows && terms.exist(p_))
        terms.read(p_, b, rows.rows, first + (Block::kDividesKeys ? 16 * warp_ : 0));
      shared_.pipe.wait(at_);
      bad_pages |= shared_.bad_pages[at_.stage];
      if constexpr (Block::kFloat8) {
        attend_own_float8(rows, first + kWarpKeys * warp_, plain, units);
      } else if constexpr (Block::kDividesKeys) {
        attend_own_keys(rows, first, terms);
      } else {
        attend_all_keys(rows, first, terms, has_rows);
      }
      shared_.pipe.release(at_);
      at_.advance();
    }
    if constexpr (!kQueriesInRegisters) shared_.q_pipe.release(q_at_);
    q_at_.advance();
    if constexpr (Block::kFloat8) order_float8_sums(rows.out, v_scale / kWeightBoost);
    if constexpr (Block::kDividesKeys) {
      join_and_write(rows, kv_split, bad_pages != 0);
    } else if (has_rows) {
      write(rows, kv_split, bad_pages != 0);
    }
    return true;
  }

 private:
  TWINATTN_DEVICE int first_row() const { return Block::kDividesKeys ? 0 : 16 * warp_; }

  // Turns q.k into the weights of the values, and rescales `out` to go with them.
  template <int kCount>
  TWINATTN_DEVICE void weigh(Rows& rows, float (&scores)[kCount], int first_key, const Terms& terms,
                             uint32_t (&weights)[kCount / 2]) const {
    const GroupedScores<T, kCount, Block::kGeneral> view{p_, rows.rows, rows.rules, first_key};
    auto change = [&] {
      if (p_.draft_mask) apply_rare_rules(scores, first_key);
    };
    if (view.template weigh<true>(scores, scaling_, terms, rows.softmax, change))
      rows.softmax.rescale(rows.out);
    sm90::pack<T>(weights, scores);
  }

  // They find their rows anew, so that the usual step keeps no registers for them.
  template <int kCount>
  TWINATTN_DEVICE void apply_rare_rules(float (&scores)[kCount], int first_key) const {
    const KvSplit& kv_split = shared_.kv_splits[q_at_.parity];
    const Sequence& s = kv_split.sequence;
    const bool adds_alibi = Block::kFloat8 && p_.alibi_slopes;
    const bool drafts = p_.draft_mask && first_key + 2 * kCount > s.offset;
    if (!adds_alibi && !drafts) return;
    const GroupedRows rows(p_, kv_split.kv_head, kv_split.first_row + first_row(),
                           kv_split.first_row + kv_split.rows - 1);
    if (adds_alibi) {
      const RowRules<true> rules(p_, kv_split.b, s, rows);
      add_alibi_tile(scores, rules.alibi_slope,
                     {float(rules.position[0] - first_key), float(rules.position[1] - first_key)});
    }
    if (drafts) hide_drafts(scores, p_, s, kv_split.b, rows.i, first_key);
  }

  TWINATTN_DEVICE void attend_all_keys(Rows& rows, int first_key, const Terms& terms, bool has_rows) {
    float scores[kDecodeKeys / 2];
    uint32_t weights[kDecodeKeys / 4] = {};
    sm90::fence_async_proxy();
    if constexpr (kQueriesInRegisters) {
      sm90::start_product(scores, queries_, sm90::rows_of(shared_.k[at_.stage]), false);
    } else {
      sm90::start_product(scores, sm90::rows_of(shared_.q), sm90::rows_of(shared_.k[at_.stage]), false);
    }
    sm90::finish_products<0>(scores);
    if (has_rows) weigh(rows, scores, first_key, terms, weights);
    sm90::pin(weights);
    sm90::start_product(rows.out, weights, sm90::columns_of(shared_.v[at_.stage]), true);
    sm90::finish_products<0>(rows.out, weights);
  }

  TWINATTN_DEVICE void attend_own_keys(Rows& rows, int first_key, const Terms& terms) {
    const int lane = sm90::lane_index(), own = 16 * warp_;
    // One sum, in wgmma's order, so that the backward pass finds the same scores.
    float scores[8] = {};
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      uint32_t* queries = queries_ + 4 * step;
      uint32_t keys[4];
      if constexpr (!kQueriesInRegisters)
        sm90::load_matrices<false>(queries, shared_.q.address(lane % 16, 16 * step + lane / 16 * 8));
      sm90::load_matrices<false>(
          keys, shared_.k[at_.stage].address(own + lane % 8 + lane / 16 * 8, 16 * step + (lane & 8)));
      multiply_add<T>(scores, queries, keys);
    }
    uint32_t weights[4];
    weigh(rows, scores, first_key + own, terms, weights);
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; ++step) {
      uint32_t values[4];
      sm90::load_matrices<true>(values,
                                shared_.v[at_.stage].address(own + lane % 16, 16 * step + lane / 16 * 8));
      multiply_add<T>(rows.out + 8 * step, weights, values);
    }
    // TMA writes this tile next.
    sm90::fence_async_proxy();
  }

  // ldmatrix gives a lane four neighbouring bytes of a key, so it takes the same four features of its
  // queries.
  TWINATTN_DEVICE void load_queries_for_float8(float (&units)[2]) {
    const int lane = sm90::lane_index();
#pragma unroll
    for (int e = 0; e < kHeadSize / 8; ++e) {
      const int step = e / 2, r = e % 2;
      const uint2 four = *reinterpret_cast<const uint2*>(
          shared_.q.bytes + shared_.q.offset(lane / 4 + 8 * r, 16 * step + lane % 4 * 4));
      queries_[4 * step + r] = four.x, queries_[4 * step + 2 + r] = four.y;
    }
    units[0] = fit_to_float16(0), units[1] = fit_to_float16(1);
  }

  // Converts a query, in a unit that puts its largest feature at the top of float16's range. That is exact
  // for bfloat16 features within 2^-31 of the largest. Returns the unit.
  TWINATTN_DEVICE float fit_to_float16(int r) {
    auto pair_at = [&](int e) {
      return p_.dtype == DType::float16 ? sm90::unpack<gpu::Half>(queries_[e])
                                        : sm90::unpack<gpu::BFloat16>(queries_[e]);
    };
    float largest = 0;
#pragma unroll
    for (int e = r; e < kHeadSize / 4; e += 2) {
      const float2 pair = pair_at(e);
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    const int exponent = greater(int(__float_as_uint(gpu::warp_max<4>(largest)) >> 23) - 127 - 14, -126);
    const float inverse = __uint_as_float((127 - exponent) << 23);
#pragma unroll
    for (int e = r; e < kHeadSize / 4; e += 2) {
      const float2 pair = pair_at(e);
      queries_[e] = sm90::pack<T>(pair.x * inverse, pair.y * inverse);
    }
    return __uint_as_float((127 + exponent) << 23);
  }

  // Calls use(step, first, second) for each 16 features, with a lane's bytes of two runs of 8 keys.
  template <bool kTranspose, class Use>
  TWINATTN_DEVICE void for_float8_steps(const typename Block::Tile& tile, int first_key, Use use) const {
    const int lane = sm90::lane_index(), row = kWarpKeys * warp_ + first_key + lane % 16;
#pragma unroll
    for (int step = 0; step < kHeadSize / 16; step += 2) {
      uint32_t words[4];
      sm90::load_matrices<kTranspose>(words, tile.address(row, 16 * (step + lane / 16)));
      use(step, words[0], words[1]);
      use(step + 1, words[2], words[3]);
    }
  }

  // The keys whose scores no rule changes. Half the bytes leave time for only one test a tile.
  TWINATTN_DEVICE Range plain_keys(const Rows& rows, const KvSplit& kv_split) const {
    if (p_.softcap.narrow != 0 || scaling_.converts) return {};
    const Range* visible = rows.rules.visible;
    const int end = lesser(visible[0].end, visible[1].end);
    return {greater(visible[0].begin, visible[1].begin),
            p_.draft_mask ? lesser(end, kv_split.sequence.offset) : end};
  }

  TWINATTN_DEVICE void attend_own_float8(Rows& rows, int first_key, Range plain, const float (&units)[2]) {
    constexpr int kRuns = kWarpKeys / 16, kCount = 8 * kRuns;
    const bool changes = __any_sync(sm90::kAllLanes, !plain.covers(first_key, first_key + kWarpKeys));
    float scores[kCount] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      for_float8_steps<false>(shared_.k[at_.stage], 16 * run, [&](int step, uint32_t first, uint32_t second) {
        const uint32_t keys[4] = {widen_pair<T>(first), widen_pair<T>(first >> 16), widen_pair<T>(second),
                                  widen_pair<T>(second >> 16)};
        multiply_add<T>(scores + 8 * run, queries_ + 4 * step, keys);
      });
    }
    scale_rows(scores, units);
    if (changes) {
      if (p_.softcap.narrow != 0) scaling_.apply_softcap(scores);
      if (scaling_.converts) scaling_.convert(scores);
      hide_outside(scores, rows.rules.visible, first_key);
      apply_rare_rules(scores, first_key);
    }
    if (rows.softmax.template absorb<true>(scores, scaling_, scaling_.unit_log2e))
      rows.softmax.rescale(rows.out);
    multiply(scores, kWeightBoost);
    uint32_t weights[kCount / 2];
    sm90::pack<T>(weights, scores);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      // A lane gets two features of two keys. The even features go into one product, and the odd into the
      // other.
      for_float8_steps<true>(shared_.v[at_.stage], 16 * run, [&](int step, uint32_t first, uint32_t second) {
        first = __byte_perm(first, 0, 0x3120), second = __byte_perm(second, 0, 0x3120);
        const uint32_t values[4] = {widen_pair<T>(first), widen_pair<T>(second), widen_pair<T>(first >> 16),
                                    widen_pair<T>(second >> 16)};
        multiply_add<T>(rows.out + 8 * step, weights + 4 * run, values);
      });
    }
    sm90::fence_async_proxy();
  }

  // Scales the sums, and leaves a lane's four neighbouring features of each step in order.
  static TWINATTN_DEVICE void order_float8_sums(float (&out)[kHeadSize / 2], float v_scale) {
#pragma unroll
    for (int e = 0; e < kHeadSize / 2; e += 2) {
      if (e % 8 >= 4) continue;
      const float third = out[e + 1];
      out[e] *= v_scale, out[e + 1] = out[e + 4] * v_scale;
      out[e + 4] = third * v_scale, out[e + 5] *= v_scale;
    }
  }

  // Where a lane's pair of sums from element e on lies in its row.
  static TWINATTN_DEVICE int feature_of(int e) {
    const int quad_lane = sm90::lane_index() % 4;
    return Block::kFloat8 ? e / 8 * 16 + 4 * quad_lane + e / 4 % 2 * 2 : 2 * quad_lane + column_of(e);
  }

  TWINATTN_DEVICE void write(const Rows& rows, const KvSplit& kv_split, bool spoiled) const {
    const int first = sm90::lane_index() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + sm90::lane_index() / 4 + 8 * r;
      const float sum = rows.softmax.row_sum(r);
      if (row >= kv_split.rows) continue;
      const CacheRowWriter writer(p_, a_.split, kv_split, row, rows.softmax.reference(r), spoiled ? NAN : sum,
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

  TWINATTN_DEVICE void join_and_write(const Rows& rows, const KvSplit& kv_split, bool spoiled) {
    const int lane = sm90::lane_index(), count = sm90::uniform(kv_split.rows);
    sm90::named_barrier_wait(kReaderBarrier, sm90::kWarpgroupThreads);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = rows.softmax.row_sum(r);
      if (lane / 4 + 8 * r >= count) continue;
      auto& part = shared_.parts[lane / 4 + 8 * r][warp_];
#pragma unroll
      for (int e = 2 * r; e < kHeadSize / 2; e += 4)
        *reinterpret_cast<float2*>(&part.out[feature_of(e)]) = {rows.out[e], rows.out[e + 1]};
      if (lane % 4 == 0) part.maximum = rows.softmax.reference(r), part.sum = spoiled ? NAN : sum;
    }
    sm90::named_barrier_wait(kReaderBarrier, sm90::kWarpgroupThreads);
    const int log_threads = count <= 4 ? 5 : count <= 8 ? 4 : 3, threads = 1 << log_threads;
    const int row = (32 * warp_ + lane) >> log_threads;
    if (row < count)
      write_joined<4>(p_, a_.split, kv_split, row, shared_.parts[row], lane & (threads - 1), threads);
  }

  const DecodeArguments& a_;
  const Params& p_;
  Block& shared_;
  const int warp_;
  const Scaling scaling_;
  sm90::Cursor<1> q_at_;
  sm90::Cursor<Block::kStages> at_;
  uint32_t queries_[kHeadSize / 4];
};

}  // namespace twinattn::attention::hopper
