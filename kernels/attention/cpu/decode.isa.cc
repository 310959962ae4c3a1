// Few queries against many keys. Here the lanes hold keys, and a task takes a stretch of the keys for several
// KV heads, which lie side by side in a cache. The stretches' results are then merged in order.
#include "kernels/attention/cpu/schedule.h"
#include "kernels/attention/online_softmax.h"
#include "kernels/attention/score.h"
#include "kernels/cpu/math.h"

namespace twinattn::attention::cpu {
namespace {

constexpr int kKeyTile = 32;
constexpr int kShortestSplit = 512, kMostSplits = 32;

// How a sequence's keys are cut up. Even one with no keys has a split.
struct Splits {
  Range keys;
  int length, count;

  Splits(const Params& p, const Sequence& s) : keys(keys_of_any(p, s, 0, s.q_length)) {
    if (keys.empty()) keys = {0, 0};
    length = greater(round_up(ceil_div(keys.end - keys.begin, kMostSplits), kKeyTile), kShortestSplit);
    count = greater(ceil_div(keys.end - keys.begin, length), 1);
    if (s.q_length == 0 || s.q_length > most_decoded_queries(p)) count = 0;
  }
  Range at(int split) const {
    const int first = keys.begin + split * length;
    return {first, lesser(first + length, keys.end)};
  }
};

// The most rows that one KV head has, made even for the matrix product.
int rows_per_head(const Params& p) {
  return round_up(lesser(most_decoded_queries(p), p.q_tokens) * p.group, 2);
}

// The online softmax of each (split, KV head, row).
template <class T>
struct Partials {
  Matrix<T> out;
  T *maxima, *sums;
  int64_t head_rows, split_rows;

  Partials(const Params& p, Context& context)
      : head_rows(rows_per_head(p)), split_rows(head_rows * p.kv_heads) {
    const int64_t sequences = p.cu_seqlens_q ? lesser(p.batch, p.q_tokens) : p.batch;
    const int64_t rows =
        sequences * clamp(ceil_div(p.kv_tokens, kShortestSplit), 1, kMostSplits) * split_rows;
    out = allocate_rows<T>(context, p.value_size, rows);
    maxima = context.scratch<T>(rows);
    sums = context.scratch<T>(rows);
  }
  int64_t first_row(int64_t split, int kv_head) const { return split * split_rows + kv_head * head_rows; }
};

template <class Math>
class DecodeWorker {
  using T = typename Math::Real;
  using Word = typename Math::Word;
  static constexpr int kWidth = kLanes<T>, kVectors = kKeyTile / kWidth;

 public:
  DecodeWorker(Context& arena, const Params& p, const Partials<T>& partials)
      : p_(p),
        partials_(partials),
        q_rows_(allocate_rows<Word>(arena, p.head_size, partials.split_rows)),
        k_rows_(allocate_rows<Word>(arena, p.head_size, kKeyTile)),
        v_stacked_(allocate_rows<Word>(arena, p.value_size, kKeyTile)),
        weights_(allocate_rows<Word>(arena, kKeyTile, partials.head_rows)),
        rows_(0) {}

  void run(int b, const Sequence& s, int64_t split, Range keys, Range kv_heads) {
    rows_ = s.q_length * p_.group;
    clear(weights_.data, partials_.head_rows * weights_.row_stride);
    for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) start(b, s, split, kv_head);
    for (int first = keys.begin; first < keys.end; first += kKeyTile) {
      const Range tile{first, lesser(first + kKeyTile, keys.end)};
      for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
        RowList k = key_rows(p_, s, b, kv_head, p_.k, p_.dtype, p_.head_size, first, tile);
        while (k.count < kKeyTile) k.rows[k.count++] = nullptr;
        load_rows<Math>(k, k_rows_);
        const int64_t state = partials_.first_row(split, kv_head);
        for (int row = 0; row < rows_; ++row) weigh(b, s, kv_head, row, tile, state + row);

        const RowList v = key_rows(p_, s, b, kv_head, p_.v, p_.dtype, p_.value_size, first, tile);
        load_stacked<Math>(v, v_stacked_);
        multiply<Math>({weights_,
                        v_stacked_,
                        partials_.out.from(state),
                        round_up(rows_, 2),
                        p_.value_size,
                        v.count / Math::kDepth,
                        {Update<T>::add}});
      }
    }
  }

 private:
  void start(int b, const Sequence& s, int64_t split, int kv_head) const {
    const int64_t state = partials_.first_row(split, kv_head);
    clear(partials_.out.row(state), partials_.head_rows * partials_.out.row_stride);
    for (int row = 0; row < rows_; ++row) {
      partials_.maxima[state + row] = -kInfinity;
      partials_.sums[state + row] = 0;
      RowList q(p_.dtype, p_.head_size, p_.q.feature_stride, 1);
      const int64_t offset = p_.q.offset(b, s.q_start + row / p_.group, kv_head * p_.group + row % p_.group);
      q.rows[0] = element_at(p_.q.data, p_.dtype, offset);
      load_rows<Math>(q, q_rows_.from(partials_.first_row(0, kv_head) + row));
    }
  }

  // A query's products with one vector's worth of keys.
  TWINATTN_INLINE Vec<T> products(const Word* q, Matrix<Word> k) const {
    Vec<T> sums[kWidth] = {};
    const int words = ceil_div(p_.head_size, Math::kDepth);
    int word = 0;
    do {
      const Vec<Word> query = load(q + word);
#pragma GCC unroll 16
      for (int key = 0; key < kWidth; ++key) sums[key] = Math::dot(sums[key], query, load(k.row(key) + word));
    } while ((word += kWidth) < words);
    return reduce_sums(sums);
  }

  // One step of one row's online softmax.
  void weigh(int b, const Sequence& s, int kv_head, int row, Range tile, int64_t state) const {
    const int i = row / p_.group, h = kv_head * p_.group + row % p_.group;
    const Range seen = keys_of_query(p_, s, i);
    const T begin = T(greater(seen.begin, tile.begin) - tile.begin);
    const T end = T(clamp(seen.end, tile.begin, tile.end) - tile.begin), softcap = p_.softcap.as<T>();
    const Word* q = q_rows_.row(partials_.first_row(0, kv_head) + row);

    const T before = partials_.maxima[state];
    Vec<T> scores[kVectors], largest = splat(before);
    for (int v = 0; v < kVectors; ++v) {
      const auto indices = lane_indices<int, kWidth>() + v * kWidth;
      Vec<T> score = products(q, k_rows_.from(v * kWidth)) * p_.scale.as<T>();
      if (softcap != 0) score = softcap_value(vector_tanh(score / softcap), softcap);
      if (p_.alibi_slopes) {
        const Vec<T> distance = __builtin_convertvector(i + s.offset - tile.begin - indices, Vec<T>);
        score = add_alibi(score, p_.alibi_slopes.at<T>(b, h), distance);
      }
      const Vec<T> key = __builtin_convertvector(indices, Vec<T>);
      scores[v] = (key >= begin) & (key < end) ? score : splat(T(-kInfinity));
      largest = maximum(largest, scores[v]);
    }

    const T after = reduce_max(largest), shift = finite_maximum(after);
    if (after != before) {
      const Vec<T> rescale = vector_exp(splat(before - shift));
      T* out = partials_.out.row(state);
      for (int first = 0; first < p_.value_size; first += kWidth)
        store(out + first, load(out + first) * rescale);
      partials_.sums[state] *= rescale[0];
      partials_.maxima[state] = after;
    }
    Vec<T> sum{};
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> weight = vector_exp(scores[v] - shift);
      Math::store_along(weights_.row(row) + v * kWidth / Math::kDepth, weight);
      sum += weight;
    }
    partials_.sums[state] += reduce_sum(sum);
  }

  const Params& p_;
  const Partials<T>& partials_;
  const Matrix<Word> q_rows_, k_rows_, v_stacked_, weights_;
  int rows_;
};

// Ends one query of one head, whose first partial result is row `state`.
template <class T>
void merge(const Params& p, const Partials<T>& partials, int64_t state, int splits, int b, int token, int h) {
  T largest = -kInfinity, sum = 0, shares[kMostSplits];
  for (int split = 0; split < splits; ++split) {
    largest = greater(largest, partials.maxima[state + split * partials.split_rows]);
  }
  for (int split = 0; split < splits; ++split) {
    const int64_t row = state + split * partials.split_rows;
    shares[split] = vector_exp(splat(partials.maxima[row] - finite_maximum(largest)))[0];
    sum += shares[split] * partials.sums[row];
  }
  const FinishedRow<T> finished = finish_row(p, b, h, largest, sum);
  store_stats(p, b, token, h, finished.stats);

  T out[kMaxHeadSize];
  for (int first = 0; first < p.value_size; first += kLanes<T>) {
    Vec<T> total{};
    for (int split = 0; split < splits; ++split) {
      total += load(partials.out.row(state + split * partials.split_rows) + first) * shares[split];
    }
    store(out + first, total * finished.out_scale);
  }
  RowList list(p.dtype, p.value_size, p.out.feature_stride, 1);
  list.rows[0] = element_at(p.out.data, p.dtype, p.out.offset(b, token, h));
  store_rows<T>(list, {out, 0});
}

template <class Math>
void run_decode(const Params& p, Context& context) {
  RaggedTasks splits(p, context);
  const Partials<typename Math::Real> partials(p, context);
  const Workers<DecodeWorker<Math>> workers(context, p, partials);
  if (context.sizing) return;

  const int64_t total = splits.count([&](int b) { return Splits(p, sequence_of(p, b)).count; });
  if (total == 0) return;
  // The heads are shared out only as far as the threads need.
  const int heads = int(clamp<int64_t>(p.kv_heads * total / (4 * context.threads - 3), 1, p.kv_heads));
  const int parts = ceil_div(p.kv_heads, heads);
  parallel_for(context, total * parts, [&](int64_t task, int worker) {
    const int64_t split = task / parts;
    const int b = splits.sequence(split), first = int(task % parts) * heads;
    const Sequence s = sequence_of(p, b);
    workers.get(worker, p, partials)
        .run(b, s, split, Splits(p, s).at(int(split - splits.start(b))),
             {first, lesser(first + heads, p.kv_heads)});
  });
  parallel_for(context, p.batch, [&](int64_t task, int) {
    const int b = int(task), count = int(splits.start(b + 1) - splits.start(b));
    const Sequence s = sequence_of(p, b);
    for (int i = 0; i < (count ? s.q_length : 0); ++i) {
      for (int h = 0; h < p.heads; ++h) {
        const int64_t state = partials.first_row(splits.start(b), h / p.group) + i * p.group + h % p.group;
        merge(p, partials, state, count, b, s.q_start + i, h);
      }
    }
  });
}

}  // namespace

template <>
void decode_pass<kCompiledIsa>(const Params& p, Context& context) {
  if (!p.cu_seqlens_q && p.q_tokens > most_decoded_queries(p)) return;
  with_math(p.dtype, [&](auto math) { run_decode<decltype(math)>(p, context); });
}

}  // namespace twinattn::attention::cpu
