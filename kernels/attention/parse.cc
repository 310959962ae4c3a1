#include "kernels/attention/parse.h"

#include <cfloat>
#include <climits>
#include <cmath>

namespace twinattn::attention {
namespace {

// Which axis of a tensor is which. Packed tokens have no batch axis.
struct Axes {
  int batch, token, head, feature;

  int rank() const { return feature + 1; }
};

constexpr Axes kLayouts[] = {{0, 1, 2, 3}, {1, 0, 2, 3}, {0, 2, 1, 3}};
constexpr Axes kPacked = {-1, 0, 1, 2};
constexpr Axes kPackedStats = {-1, 1, 0, 2};
constexpr Axes kStats = kLayouts[2];

Axes axes_of(const Arguments& arguments, bool packed) {
  const Axes layout = kLayouts[arguments.integer("layout", 0, 2).value_or(0)];
  return packed ? kPacked : layout;
}

// `features` is negative for a tensor with one number a row.
Rows rows_of(const Tensor& tensor, Axes axes, int64_t batch, int64_t tokens, int64_t heads,
             int64_t features) {
  Tensor expected = tensor;
  expected.rank = axes.rank() - (features < 0);
  if (axes.batch >= 0) expected.shape[axes.batch] = batch;
  expected.shape[axes.token] = tokens;
  expected.shape[axes.head] = heads;
  expected.shape[axes.feature] = features;
  require(
      std::equal(tensor.shape, tensor.shape + tensor.rank, expected.shape, expected.shape + expected.rank),
      tensor.name, " must have shape ", expected, ", got ", tensor);
  return {present_data(tensor), axes.batch < 0 ? 0 : tensor.broadcast_stride(axes.batch),
          tensor.broadcast_stride(axes.token), tensor.broadcast_stride(axes.head),
          features > 1 ? tensor.strides[axes.feature] : 1};
}

Rows query_rows(const Tensor& tensor, DType dtype, Axes axes, const Params& p, int features) {
  return rows_of(tensor.expect_dtype({dtype}), axes, p.batch, p.q_tokens, p.heads, features);
}

Rows key_rows(const Tensor& tensor, Axes axes, const Params& p, int features) {
  return rows_of(tensor.expect_dtype({p.kv_dtype}), axes, p.page_table ? p.pages : p.batch,
                 p.page_table ? p.page_size : p.kv_tokens, p.kv_heads, features);
}

int size_within(const Tensor& tensor, int axis, const char* what, int64_t low, int64_t high) {
  require(tensor.shape[axis] >= low && tensor.shape[axis] <= high, tensor.name, "'s ", what,
          " must be between ", low, " and ", high, ", got shape ", tensor);
  return int(tensor.shape[axis]);
}

Integers per_sequence(const Arguments& arguments, const char* name, const Params& p) {
  const Tensor* tensor = arguments.find(name);
  return tensor ? integers_of(tensor->expect_broadcastable({p.batch})) : Integers{};
}

Pairs view_of_pairs(const Tensor& tensor) {
  return {present_data(tensor),
          tensor.broadcast_stride(0),
          tensor.broadcast_stride(1),
          tensor.broadcast_stride(2),
          tensor.broadcast_stride(3),
          tensor.dtype,
          tensor.shape[1] == 1 && tensor.shape[2] == 1};
}

Pairs pairs_of(const Tensor& tensor, const Params& p) {
  require(!p.cu_seqlens_q, tensor.name, " cannot be used with packed sequences");
  return view_of_pairs(tensor.expect_broadcastable({p.batch, p.heads, p.q_tokens, p.kv_tokens}));
}

PerHead per_head(const Tensor* tensor, const Params& p) {
  if (!tensor) return {};
  tensor->expect_dtype({accumulator_of(p.dtype)}).expect_broadcastable({p.batch, p.heads});
  tensor->expect_shape({tensor->shape[0], p.heads});
  return {present_data(*tensor), tensor->broadcast_stride(0), tensor->broadcast_stride(1)};
}

Integers segments_of(const Tensor& tensor, const Params& p, int tokens) {
  require(!p.cu_seqlens_q, tensor.name, " cannot be used with packed sequences");
  return integers_of(tensor.expect_broadcastable({p.batch, tokens}));
}

void parse_types(const Arguments& arguments, Pass pass, const Tensor& q, const Tensor& k, Params& p) {
  constexpr DType kFp8 = DType::float8_e4m3fn;
  const bool dense = pass != Pass::cached && !arguments.find("indices");
  const bool all_fp8 = dense && pass == Pass::forward && q.dtype == kFp8;
  p.dtype = all_fp8 ? DType::bfloat16 : q.expect_floating().dtype;
  p.q_dtype = q.dtype;
  p.kv_dtype = pass == Pass::cached && k.dtype == kFp8 ? kFp8 : q.dtype;
  p.quantizes = dense && arguments.flag("fp8") && !all_fp8;
  require(!p.quantizes || size_of(q.dtype) == 2, "fp8 needs q of type float16 or bfloat16, got ", q.dtype);
}

void parse_operand_scales(const Arguments& arguments, const Tensor& q, const Tensor& k, const Tensor* v,
                          Params& p) {
  p.q_scale = parse_operand_scale(arguments, "q_scale", "q_scales", q, p.batch, p.kv_heads);
  p.k_scale = parse_operand_scale(arguments, "k_scale", "k_scales", k, p.batch, p.kv_heads);
  require(v || !(arguments.number("v_scale") || arguments.find("v_scales")),
          "v_scale cannot be given where the values are part of the keys, which have k_scale");
  p.v_scale = v ? parse_operand_scale(arguments, "v_scale", "v_scales", *v, p.batch, p.kv_heads) : p.k_scale;
}

void parse_indices(const Arguments& arguments, Axes axes, Params& p) {
  const Tensor* indices = arguments.find("indices");
  if (!indices) return;
  indices->expect_dtype({DType::int32, DType::int64}).expect_rank(axes.rank());
  p.indices.count = size_within(*indices, axes.feature, "entries per query", 0, kMaxTokens);
  const int heads = indices->shape[axes.head] == 1 ? 1 : p.kv_heads;
  p.indices.entries = rows_of(*indices, axes, p.batch, p.q_tokens, heads, p.indices.count);
  p.indices.wide = indices->dtype == DType::int64;
  p.indices.block_size = int(arguments.integer("block_size", 1, kMaxTokens).value_or(1));
  require(int64_t{p.indices.count} * p.indices.block_size <= kMaxTokens,
          "a query's indices must name at most ", kMaxTokens, " keys, got ", p.indices.count, " blocks of ",
          p.indices.block_size);
}

void parse_tensors(const Arguments& arguments, Pass pass, Params& p) {
  const Tensor* cu_q = arguments.find("cu_seqlens_q");
  const bool packed_keys = cu_q && pass != Pass::cached;
  const Axes q_axes = axes_of(arguments, cu_q), k_axes = axes_of(arguments, packed_keys);
  const Tensor& q = arguments.input("q").expect_rank(q_axes.rank());
  const Tensor& k = arguments.input("k").expect_rank(k_axes.rank());
  p.values_in_keys = !arguments.find("v") && (pass == Pass::cached || arguments.find("indices"));
  const Tensor* v = p.values_in_keys ? nullptr : &arguments.input("v").expect_rank(k_axes.rank());

  parse_types(arguments, pass, q, k, p);
  p.batch = cu_q ? size_within(cu_q->expect_rank(1), 0, "length", 1, kMaxTokens + 1) - 1
                 : size_within(q, q_axes.batch, "batch size", 0, kMaxTokens);
  p.q_tokens = size_within(q, q_axes.token, "length", 0, kMaxTokens);
  p.kv_tokens = size_within(k, k_axes.token, "length", 0, kMaxTokens);
  p.heads = size_within(q, q_axes.head, "head count", 0, kMaxTokens);
  p.kv_heads = size_within(k, k_axes.head, "head count", p.heads > 0, kMaxTokens);
  p.head_size = size_within(q, q_axes.feature, "head size", 1, kMaxHeadSize);
  p.value_size = v ? size_within(*v, k_axes.feature, "head size", 1, kMaxHeadSize)
                   : int(arguments.integer("value_size", 1, p.head_size).value_or(p.head_size));
  p.group = p.kv_heads ? p.heads / p.kv_heads : 0;
  require(p.group * p.kv_heads == p.heads && (p.heads > 0 || p.kv_heads == 0),
          "k's head count must divide q's, got ", p.kv_heads, " and ", p.heads);

  if (cu_q) p.cu_seqlens_q = integers_of(*cu_q);
  if (packed_keys) p.cu_seqlens_k = integers_of(arguments.input("cu_seqlens_k").expect_shape({p.batch + 1}));
  if (const Tensor* table = pass == Pass::cached ? arguments.find("page_table") : nullptr) {
    table->expect_rank(2).expect_shape({p.batch, table->shape[1]});
    p.page_table = integers_of(*table);
    p.pages = size_within(k, k_axes.batch, "page count", 0, INT_MAX);
    p.page_size = size_within(k, k_axes.token, "page size", 1, kMaxTokens);
    p.kv_tokens = p.page_size * size_within(*table, 1, "pages per sequence", 0, kMaxTokens / p.page_size);
  }

  p.q = query_rows(q, p.q_dtype, q_axes, p, p.head_size);
  p.k = key_rows(k, k_axes, p, p.head_size);
  p.v = v ? key_rows(*v, k_axes, p, p.value_size) : p.k;
  parse_operand_scales(arguments, q, k, v, p);
  parse_indices(arguments, q_axes, p);

  const bool backward = pass == Pass::backward;
  const DType real = accumulator_of(p.dtype);
  p.out = query_rows(backward ? arguments.input("out") : arguments.output("out"), p.dtype, q_axes, p,
                     p.value_size);
  if (const Tensor* lse = backward ? nullptr : arguments.find_output("lse")) {
    p.lse = query_rows(*lse, real, q_axes, p, -1);
  }
  if (const Tensor* stats = backward ? &arguments.input("stats") : arguments.find_output("stats")) {
    p.stats = query_rows(*stats, real, cu_q ? kPackedStats : kStats, p, 2);
  }
}

void parse_ranges(const Arguments& arguments, Pass pass, Params& p) {
  auto side = [&](const char* name) {
    return int(
        std::min<int64_t>(arguments.integer(name, 0, int64_t{1} << 62).value_or(kUnbounded), kUnbounded));
  };
  p.window_left = side("window_left");
  p.window_right = side("window_right");
  if (arguments.flag("causal")) p.window_right = 0;
  p.window_lefts = per_sequence(arguments, "window_lefts", p);
  p.window_rights = per_sequence(arguments, "window_rights", p);

  p.kv_lengths = per_sequence(arguments, "kv_lengths", p);
  if (pass == Pass::cached) {
    require(bool(p.kv_lengths), "kv_lengths is required");
    p.kv_starts = per_sequence(arguments, "kv_starts", p);
    p.offset_from_lengths = true;
    return;
  }
  p.q_lengths = per_sequence(arguments, "q_lengths", p);
  p.q_offsets = per_sequence(arguments, "q_offsets", p);
  require(!p.cu_seqlens_q || !(p.q_lengths || p.kv_lengths), "lengths cannot be used with packed sequences");
  const std::optional<int64_t> offset = arguments.integer("q_offset", -kMaxTokens, kMaxTokens);
  p.q_offset = int(offset.value_or(p.kv_tokens - p.q_tokens));
  p.offset_from_lengths = !offset && p.cu_seqlens_q;
}

void parse_scores(const Arguments& arguments, Params& p) {
  const double largest = p.dtype == DType::float64 ? DBL_MAX : FLT_MAX;
  p.scale = arguments.number("scale").value_or(1 / std::sqrt(double(p.head_size)));
  require(std::abs(p.scale.wide) <= largest, "scale must be finite, got ", p.scale.wide);
  if (const Tensor* scale = arguments.find("scale_array")) {
    require(!arguments.number("scale"), "scale and scale_array cannot both be given");
    p.scale_array = present_data(scale->expect_dtype({accumulator_of(p.dtype)}).expect_shape({1}));
    p.scale = NAN;
  }
  if (const std::optional<double> softcap = arguments.number("softcap")) {
    require(*softcap >= FLT_MIN && *softcap <= FLT_MAX, "softcap must be positive and finite, got ",
            *softcap);
    p.softcap = *softcap;
  }
  p.alibi_slopes = per_head(arguments.find("alibi_slopes"), p);
  p.sinks = per_head(arguments.find("sinks"), p);
}

void parse_pairs(const Arguments& arguments, Params& p) {
  if (const Tensor* mask = arguments.find("mask")) p.mask = pairs_of(mask->expect_dtype({DType::boolean}), p);
  if (const Tensor* bias = arguments.find("bias")) {
    p.bias = pairs_of(bias->expect_dtype({DType::float32, p.dtype}), p);
  }
  if (const Tensor* segments = arguments.find("q_segments")) {
    p.q_segments = segments_of(*segments, p, p.q_tokens);
    p.kv_segments = segments_of(arguments.input("kv_segments"), p, p.kv_tokens);
  }
}

void parse_block_mask(const Arguments& arguments, Params& p) {
  const Tensor* mask = arguments.find("block_mask");
  if (!mask) return;
  require(!p.cu_seqlens_q, "block_mask cannot be used with packed sequences");
  auto side = [&](const char* name) {
    const int size = int(arguments.integer(name, kBlockGrain, kMaxTokens).value_or(128));
    require(size % kBlockGrain == 0, name, " must be a multiple of ", kBlockGrain, ", got ", size);
    return size;
  };
  const int rows = side("block_rows"), columns = side("block_columns");
  mask->expect_dtype({DType::boolean})
      .expect_broadcastable({p.batch, p.heads, ceil_div(p.q_tokens, rows), ceil_div(p.kv_tokens, columns)});
  p.block_mask = {view_of_pairs(*mask), rows, columns};
}

void parse_draft_mask(const Arguments& arguments, Params& p) {
  const Tensor* mask = arguments.find("draft_mask");
  if (!mask) return;
  require(!p.cu_seqlens_q, "mask cannot be used with packed queries");
  mask->expect_dtype({DType::boolean}).expect_broadcastable({p.batch, p.q_tokens, p.q_tokens});
  p.draft_mask = {present_data(*mask), mask->broadcast_stride(0), 0, mask->broadcast_stride(1),
                  mask->broadcast_stride(2)};
}

}  // namespace

Dropout parse_dropout(const Arguments& arguments, int batch, int heads) {
  const double rate = arguments.number("dropout").value_or(0);
  require(rate >= 0 && rate <= 1, "dropout must be between 0 and 1, got ", rate);
  if (rate == 0) return {};

  Dropout dropout;
  Tensor seed = arguments.input("seed");
  dropout.seed_is_words = seed.rank == 2;
  if (dropout.seed_is_words) {
    seed.expect_dtype({DType::uint32, DType::int32}).expect_broadcastable({batch, 2});
    seed.expect_shape({seed.shape[0], 2});
    seed.dtype = DType::int32;
  } else {
    seed.expect_broadcastable({batch});
  }
  dropout.seed = integers_of(seed);
  if (const Tensor* ids = arguments.find("batch_ids"))
    dropout.batch_ids = integers_of(ids->expect_shape({batch}));
  if (const Tensor* ids = arguments.find("head_ids"))
    dropout.head_ids = integers_of(ids->expect_shape({heads}));
  if (const Tensor* origin = arguments.find("dropout_origin")) {
    dropout.origin =
        integers_of(origin->expect_broadcastable({batch, 2}).expect_shape({origin->shape[0], 2}));
  }
  dropout.threshold = uint32_t(std::min(std::round(std::ldexp(rate, 32)), double(UINT32_MAX)));
  dropout.keep_scale = rate < 1 ? 1 / (1 - rate) : 0;
  return dropout;
}

Params parse_params(const Arguments& arguments, Pass pass) {
  Params p{};
  parse_tensors(arguments, pass, p);
  parse_ranges(arguments, pass, p);
  parse_scores(arguments, p);
  if (pass == Pass::cached) {
    parse_draft_mask(arguments, p);
  } else {
    parse_pairs(arguments, p);
    parse_block_mask(arguments, p);
    p.dropout = parse_dropout(arguments, p.batch, p.heads);
  }
  p.batch_invariant = arguments.flag("deterministic") && pass != Pass::backward;

  const bool hides_or_adds =
      p.mask || p.block_mask || p.draft_mask || p.q_segments || p.bias || p.alibi_slopes || p.dropout;
  require(!p.indices || !(hides_or_adds || p.cu_seqlens_k || p.q_lengths),
          "indices cannot be used with a mask, segment ids, a bias, ALiBi, dropout or packed keys");
  require(!p.is_fp8() || !hides_or_adds,
          "FP8 cannot be used with a mask, segment ids, a bias, ALiBi or dropout");
  require(!p.is_fp8() || !p.is_wide(), "FP8 serves head sizes up to ", kMaxNarrowHeadSize, ", got ",
          greater(p.head_size, p.value_size));
  return p;
}

Gradients parse_gradients(const Arguments& arguments, const Params& p) {
  const Axes axes = axes_of(arguments, bool(p.cu_seqlens_q));
  Gradients g;
  g.dout = query_rows(arguments.input("dout"), p.dtype, axes, p, p.value_size);
  g.dq = query_rows(arguments.output("dq"), p.dtype, axes, p, p.head_size);
  g.dk = key_rows(arguments.output("dk"), axes, p, p.head_size);
  if (!p.values_in_keys) g.dv = key_rows(arguments.output("dv"), axes, p, p.value_size);
  if (const Tensor* dlse = arguments.find("dlse")) {
    g.dlse = query_rows(*dlse, accumulator_of(p.dtype), axes, p, -1);
  }
  if (const Tensor* dbias = arguments.find_output("dbias")) {
    dbias->expect_like(arguments.input("bias"));
    require(p.heads > 0 || dbias->size() == 0, "a bias has no gradient when q has no heads, got shape ",
            *dbias);
    // The strides of an empty tensor would pass for broadcasting.
    if (dbias->size() > 0) g.dbias = pairs_of(*dbias, p);
  }
  if (const Tensor* dsinks = arguments.find_output("dsinks")) {
    if (dsinks->expect_like(arguments.input("sinks")).size() > 0) g.dsinks = per_head(dsinks, p);
  }
  g.deterministic = arguments.flag("deterministic");
  return g;
}

Tangents parse_tangents(const Arguments& arguments, const Params& p) {
  const Axes axes = axes_of(arguments, bool(p.cu_seqlens_q));
  Tangents t;
  if (const Tensor* q = arguments.find("q_tangent")) t.q = query_rows(*q, p.dtype, axes, p, p.head_size);
  if (const Tensor* k = arguments.find("k_tangent")) t.k = key_rows(*k, axes, p, p.head_size);
  if (const Tensor* v = arguments.find("v_tangent")) t.v = key_rows(*v, axes, p, p.value_size);
  t.out = query_rows(arguments.output("out_tangent"), p.dtype, axes, p, p.value_size);
  if (const Tensor* lse = arguments.find_output("lse_tangent"))
    t.lse = query_rows(*lse, accumulator_of(p.dtype), axes, p, -1);
  return t;
}

}  // namespace twinattn::attention
