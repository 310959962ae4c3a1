// The whole backward pass for few keys, in one kernel with no atomics.
//
// In each round, a warp turns its slab into P and dS in shared memory. Then each warp adds all the slabs to
// its own strip of dk and dv, which is 16 keys by some features. Last, each warp finishes its slab's dq.
#include "kernels/attention/gpu/bias_parts.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/score_gradient.h"
#include "kernels/attention/hopper/short_tiles.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kStepKeys = ShortPlan::kStepKeys, kCount = kStepKeys / 2;
// Their four pointers a row would cost more in registers than they gain.
constexpr bool kWideRequests = false;

struct ShortArguments {
  Params p;
  Gradients g;
  ShortPlan plan;
  BiasParts dbias;
};

// `kWidth` is the most blocks of 16 features in a strip.
template <class T, int kWidth, bool kGeneral>
class ShortBackward {
  using Strip = float[kWidth][8];
  using Terms = PairTerms<T, kCount>;

 public:
  TWINATTN_DEVICE explicit ShortBackward(const ShortArguments& a)
      : a_(a),
        p_(a.p),
        plan_(a.plan),
        place_(a.p, a.plan.parts),
        warp_(sm90::uniform(threadIdx.x / 32)),
        scaling_(a.p) {
    uint8_t* memory = reinterpret_cast<uint8_t*>(gpu::dynamic_shared());
    const int rows = 16 * plan_.slabs;
    k_ = PaddedRows<T>::take(memory, plan_.keys, p_.head_size);
    v_ = PaddedRows<T>::take(memory, plan_.keys, p_.value_size);
    q_ = PaddedRows<T>::take(memory, rows, p_.head_size);
    dout_ = PaddedRows<T>::take(memory, rows, p_.value_size);
    weights_ = PaddedRows<T>::take(memory, rows, plan_.keys);
    ds_ = PaddedRows<T>::take(memory, rows, plan_.keys);
    kept_ = reinterpret_cast<float4*>(memory) + threadIdx.x;
    strip_key_ = warp_ % (plan_.keys / 16) * 16;
    strip_feature_ = warp_ / (plan_.keys / 16) * 16 * plan_.strip_blocks;
  }

  TWINATTN_DEVICE void run() {
    const bool sums_bias = kGeneral && a_.dbias && warp_ < plan_.slabs;
    for (int key = 0; sums_bias && key < plan_.keys; key += kStepKeys) keep(kBiasSums, key, Terms{}.at);
    for (int b = place_.first_sequence; b < p_.batch; b += plan_.sequence_step) {
      const Sequence s = short_sequence(p_, plan_.ragged, b);
      if (plan_.filter.takes(s) && (s.q_length > 0 || s.k_length > 0)) differentiate_sequence(b, s);
    }
    if (sums_bias) write_bias_sums();
  }

 private:
  enum Kept { kBiasSums, kPairTerms };

  TWINATTN_DEVICE void differentiate_sequence(int b, const Sequence& s) {
    const int rows = s.q_length * p_.group, keys = round_up(s.k_length, 16), step = 16 * plan_.slabs;
    Strip dk = {}, dv = {};
    start_keys(p_, b, s, place_.kv_head, keys, k_, v_, kWideRequests);
    for (int round = step * place_.part; round < rows; round += step * plan_.parts) {
      const ShortSlab slab(p_, s, place_.kv_head, round + 16 * warp_);
      const int round_rows = lesser(rows - round, step);
      const bool has_rows = 16 * warp_ < round_rows;
      HeldRowTerms row_terms;
      if (has_rows) row_terms = load_slab(b, s, slab);
      gpu::sm80::cp_async_wait_all();
      if (round == step * place_.part) __syncthreads();  // for the keys
      __syncwarp();
      if (has_rows) differentiate_scores(b, s, slab, row_terms, keys);
      __syncthreads();
      if (strip_key_ < keys) {
        for (int row = 0; row < round_rows; row += 16) {
          add_to_strip(dv, weights_.from(row), dout_.from(row), p_.value_size);
          add_to_strip(dk, ds_.from(row), q_.from(row), p_.head_size);
        }
      }
      __syncthreads();
      if (has_rows) write_dq(b, s, slab, keys);
    }
    gpu::sm80::cp_async_wait_all();
    __syncthreads();
    if (strip_key_ < keys) {
      const Span span{b, place_.kv_head * plan_.parts + place_.part, s.k_start, s.k_length};
      write_strip(dv, v_, a_.g.dv, span, p_.value_size, p_.dropout.keep_scale.narrow);
      write_strip(dk, k_, a_.g.dk, span, p_.head_size, scaling_.scale);
    }
    __syncthreads();
  }

  // Starts to load q and dout, and returns once delta has been made from dout and the output.
  TWINATTN_DEVICE HeldRowTerms load_slab(int b, const Sequence& s, const ShortSlab& slab) const {
    constexpr int kAtOnce = kWidth == 2 ? 2 : 4;
    const PaddedRows<T> dout = dout_.from(16 * warp_);
    const RowPointers<T> out = slab.in<T>(p_.out, b, s);
    const int own = sm90::lane_index() % 4;
    dout.start_load(slab.in<T>(a_.g.dout, b, s), p_.value_size, kWideRequests);
    q_.from(16 * warp_).start_load(slab.in<T>(p_.q, b, s), p_.head_size, kWideRequests);
    RowStats<float> stats[2] = {{-kInfinity, 0}, {-kInfinity, 0}};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!slab.real[r]) continue;
      stats[r] = load_stats<float>(p_, b, s.q_start + slab.i[r], slab.h[r]);
      if (32 * kAtOnce + 64 * own < p_.value_size) sm90::prefetch_line(out.at[r] + 32 * kAtOnce + 64 * own);
    }
    float dots[2] = {};
    for (int first = 8 * own; first - 8 * own < p_.value_size; first += 32 * kAtOnce) {
      uint4 chunks[2 * kAtOnce] = {};
#pragma unroll
      for (int n = 0; n < 2 * kAtOnce; ++n) {
        if (slab.real[n % 2] && first + n / 2 * 32 < p_.value_size)
          chunks[n] = *reinterpret_cast<const uint4*>(out.at[n % 2] + first + n / 2 * 32);
      }
      gpu::sm80::cp_async_wait_all();
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 2 * kAtOnce; ++n) {
        if (first + n / 2 * 32 < p_.value_size)
          dots[n % 2] += dot<T>(chunks[n], dout.chunk(n % 2, first + n / 2 * 32));
      }
    }
    HeldRowTerms terms;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float delta =
          row_delta(a_.g, b, s.q_start + slab.i[r], slab.h[r], stats[r], gpu::warp_sum<4>(dots[r]));
      terms.set(r, QueryTerms(stats[r], delta));
    }
    return terms;
  }

  TWINATTN_DEVICE void differentiate_scores(int b, const Sequence& s, const ShortSlab& slab,
                                            const HeldRowTerms& row_terms, int keys) {
    const int first_row = 16 * warp_;
    RowRules<kGeneral> rules(p_, b, s, slab);
#pragma unroll
    for (int r = 0; r < 2; ++r) rules.visible[r].end = slab.real[r] ? rules.visible[r].end : 0;
    if (kGeneral && plan_.holds_terms && !has_terms_) {
      for (int key = 0; key < plan_.keys; key += kStepKeys) {
        Terms terms;
        terms.read(p_, b, slab, key);
        keep(kPairTerms, key, terms.at);
      }
      has_terms_ = true;
    }
    for (int key = 0; key < keys; key += kStepKeys) {
      Terms terms;
      if (kGeneral && plan_.holds_terms) recall(kPairTerms, key, terms.at);
      if (kGeneral && !plan_.holds_terms && terms.exist(p_)) terms.read(p_, b, slab, key);
      float scores[kCount], dp[kCount];
      multiply_rows(scores, q_.from(first_row), k_.from(key), keys - key, p_.head_size);
      multiply_rows(dp, dout_.from(first_row), v_.from(key), keys - key, p_.value_size);
      const GroupedScores<T, kCount, kGeneral> view{p_, slab, rules, key};
      const ScoreGradient rule(p_, scaling_, scaling_.unit_log2e, view, row_terms,
                               view.clipped() || (!kGeneral && scaling_.converts));
      if constexpr (kGeneral) {
        rule.general(scores, dp, false, terms);
        if (a_.dbias) add_to_bias_sums(key, dp);
      } else {
        rule.weigh(scores);
        rule.differentiate(scores, dp);
      }
#pragma unroll
      for (int block = 0; block < kStepKeys / 16; ++block) {
        if (key + 16 * block >= keys) break;
        stage_block<T>(weights_.from(first_row, key + 16 * block).down(), scores + 8 * block, {1, 1});
        stage_block<T>(ds_.from(first_row, key + 16 * block).down(), dp + 8 * block, {1, 1});
      }
    }
  }

  // strip += transpose(left) * right, over one slab.
  TWINATTN_DEVICE void add_to_strip(Strip& strip, PaddedRows<T> left, PaddedRows<T> right,
                                    int features) const {
    uint32_t keys[4], columns[kWidth][4];
    const uint32_t first = right.from(0, strip_feature_).down();
    const int blocks = strip_blocks(features);
    sm90::load_matrices<true>(keys, left.from(0, strip_key_).across());
#pragma unroll
    for (int block = 0; block < kWidth; ++block) {
      if (block < blocks) sm90::load_matrices<true>(columns[block], first + right.skip(0, 16 * block));
    }
#pragma unroll
    for (int block = 0; block < kWidth; ++block) {
      if (block < blocks) multiply_add<T>(strip[block], keys, columns[block]);
    }
  }

  TWINATTN_DEVICE int strip_blocks(int features) const {
    return lesser(plan_.strip_blocks, (features + 15 - strip_feature_) >> 4);
  }

  // It goes through the slab's queries, which nothing reads any more.
  TWINATTN_DEVICE void write_dq(int b, const Sequence& s, const ShortSlab& slab, int keys) const {
    const PaddedRows<T> own = q_.from(16 * warp_);
    const uint32_t ds = ds_.from(16 * warp_).down();
    multiply_columns(own, k_, p_.head_size, {scaling_.scale, scaling_.scale}, [&](auto use) {
#pragma unroll 2
      for (int key = 0; key < keys; key += 16) {
        uint32_t block[4];
        sm90::load_matrices<false>(block, ds + ds_.skip(0, key));
        use(key, block);
      }
    });
    own.store(slab.in<T>(a_.g.dq, b, s), p_.head_size, kWideRequests);
  }

  TWINATTN_DEVICE void write_strip(const Strip& strip, PaddedRows<T> staging, const Rows& tensor, Span span,
                                   int features, float scale) const {
    if (plan_.parts > 1) return write_part(strip, tensor, span, features, scale);
    const PaddedRows<T> own = staging.from(strip_key_, strip_feature_);
#pragma unroll
    for (int block = 0; block < kWidth; ++block) {
      if (block < strip_blocks(features))
        stage_block<T>(own.down() + own.skip(0, 16 * block), strip[block], {scale, scale});
    }
    Rows from_strip = tensor;
    from_strip.data = static_cast<T*>(tensor.data) + strip_feature_;
    own.store(RowPointers<T>::in_span(from_strip, span, strip_key_),
              lesser(features - strip_feature_, 16 * plan_.strip_blocks), kWideRequests);
  }

  TWINATTN_DEVICE void write_part(const Strip& strip, Rows tensor, Span span, int features,
                                  float scale) const {
    float* const start = static_cast<float*>(tensor.data);
#pragma unroll
    for (int block = 0; block < kWidth; ++block) {
      if (block >= strip_blocks(features)) break;
      const int first = strip_feature_ + 16 * block;
      tensor.data = start + first;
      store_unrounded(RowPointers<float>::in_span(tensor, span, strip_key_), features - first, strip[block],
                      scale);
    }
  }

  // Each thread of a slab keeps a number for each of its scores, from one sequence to the next.
  TWINATTN_DEVICE float4& kept(Kept what, int key, int quad) const {
    const int steps = ceil_div(plan_.keys, kStepKeys), before = what == kPairTerms && a_.dbias ? steps : 0;
    return kept_[((before + key / kStepKeys) * (kCount / 4) + quad) * 32 * plan_.slabs];
  }
  TWINATTN_DEVICE void keep(Kept what, int key, const float (&values)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; e += 4)
      kept(what, key, e / 4) = {values[e], values[e + 1], values[e + 2], values[e + 3]};
  }
  TWINATTN_DEVICE void recall(Kept what, int key, float (&values)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; e += 4) {
      const float4 quad = kept(what, key, e / 4);
      values[e] = quad.x, values[e + 1] = quad.y, values[e + 2] = quad.z, values[e + 3] = quad.w;
    }
  }

  TWINATTN_DEVICE void add_to_bias_sums(int key, const float (&ds)[kCount]) const {
    float sums[kCount];
    recall(kBiasSums, key, sums);
#pragma unroll
    for (int e = 0; e < kCount; ++e) sums[e] += ds[e];
    keep(kBiasSums, key, sums);
  }

  // The plan gives such a block one round, and one sequence unless the bias is shared by the batch.
  TWINATTN_DEVICE void write_bias_sums() const {
    const ShortSlab slab(p_, whole_sequence(p_), place_.kv_head, 16 * (plan_.slabs * place_.part + warp_));
    const Pairs part = a_.dbias.part(a_.dbias.count > 1 ? place_.first_sequence : 0);
    for (int key = 0; key < plan_.keys; key += kStepKeys) {
      float sums[kCount];
      recall(kBiasSums, key, sums);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        const int r = row_of(e), j = key + sm90::lane_index() % 4 * 2 + column_of(e);
        if (slab.real[r] && j < p_.kv_tokens)
          static_cast<float*>(part.data)[part.offset(place_.first_sequence, slab.h[r], slab.i[r], j)] =
              sums[e];
      }
    }
  }

  const ShortArguments& a_;
  const Params& p_;
  const ShortPlan& plan_;
  const ShortPlace place_;
  const int warp_;
  const Scaling scaling_;
  PaddedRows<T> k_, v_, q_, dout_, weights_, ds_;
  float4* kept_;
  int strip_key_, strip_feature_;
  bool has_terms_ = false;
};

template <class T, int kWidth, bool kGeneral>
__global__ void __maxnreg__(short_backward_registers(kWidth, kGeneral))
    short_backward_kernel(const __grid_constant__ ShortArguments a) {
  gpu::let_next_kernel_start();
  gpu::wait_for_previous_kernel();
  ShortBackward<T, kWidth, kGeneral>(a).run();
}

template <class T, int kWidth>
void launch(const ShortArguments& a, Context& context) {
  const int64_t blocks = int64_t(a.p.kv_heads) * a.plan.parts * a.plan.sequence_step;
  (a.p.is_general()
       ? sm90::launch<short_backward_kernel<T, kWidth, true>, ShortArguments>
       : sm90::launch<short_backward_kernel<T, kWidth, false>, ShortArguments>)(context, blocks,
                                                                                32 * a.plan.warps,
                                                                                a.plan.shared_bytes, a);
}

}  // namespace

void run_short_backward(const Params& p, const Gradients& g, const ShortPlan& plan, Context& context) {
  ShortArguments a{p, g, plan, {}};
  if (g.dbias)
    a.dbias = make_bias_parts(p, g.dbias, g.dbias.batch_stride ? 1 : plan.sequence_step, true, context);
  with_half_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (plan.strip_blocks <= 2) return launch<T, 2>(a, context);
    if (plan.strip_blocks <= 4) return launch<T, 4>(a, context);
    launch<T, 8>(a, context);
  });
  if (g.dbias) sum_bias_parts(a.dbias, g.dbias, context);
}

}  // namespace twinattn::attention::hopper
