#include "kernels/attention/hopper/row_terms.h"

#include "kernels/attention/online_softmax.h"

namespace twinattn::attention::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kMostQueries = 128, kMostFeatures = 128;

struct TileArguments {
  Params p;
  Gradients g;
  QueryTiles tiles;
};

// The tile of this block. Heads run fastest, as they lie side by side in the usual layout.
struct BlockTile {
  int b, h, token, rows;
  int64_t index;

  TWINATTN_DEVICE BlockTile(const Params& p, const QueryTiles& tiles, uint32_t block) {
    const int tile = block / p.heads;
    h = block % p.heads;
    index = h * tiles.tiles + tile;
    if (p.cu_seqlens_q) {
      b = 0;
      for (int step = 1 << (31 - __clz(p.batch)); step > 0; step /= 2) {
        // Only valid sequences are sure to be in order.
        for (int later = b + step; later < p.batch; ++later) {
          const TokenRange range = packed_range(p.cu_seqlens_q, p.batch, p.q_tokens, later);
          if (!range.valid) continue;
          if (tiles.first_tile(p, later, range.start) <= tile) b = later;
          break;
        }
      }
    } else {
      b = tile / ceil_div(p.q_tokens, tiles.queries);
    }
    const Sequence s = sequence_of(p, b);
    const int first = int(tile - tiles.first_tile(p, b, s.q_start)) * tiles.queries;
    token = s.q_start + first;
    rows = clamp(s.q_length - first, 0, tiles.queries);
  }
};

template <class T>
TWINATTN_DEVICE float dot(uint4 left, uint4 right) {
  const uint32_t x[] = {left.x, left.y, left.z, left.w}, y[] = {right.x, right.y, right.z, right.w};
  float sum = 0;
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    const float2 a = sm90::unpack<T>(x[e]), b = sm90::unpack<T>(y[e]);
    sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) prepare_tiles(const __grid_constant__ TileArguments a) {
  constexpr int kRowThreads = 8, kPasses = kMostQueries * kRowThreads / kThreads;
  __shared__ float dots[kMostQueries];
  const Params& p = a.p;
  gpu::let_next_kernel_start();
  const BlockTile tile(p, a.tiles, blockIdx.x);
  if (tile.rows == 0) return;

  const int own = threadIdx.x;
  RowStats<float> stats{-kInfinity, 0};
  if (own < tile.rows) stats = load_stats<float>(p, tile.b, tile.token + own, tile.h);
  float sums[kPasses] = {};
  for (int feature = own % kRowThreads * 8; feature < p.value_size; feature += kRowThreads * 8) {
    uint4 out[kPasses] = {}, dout[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = (pass * kThreads + own) / kRowThreads;
      if (row >= tile.rows) continue;
      out[pass] = *reinterpret_cast<const uint4*>(p.out.row<T>(tile.b, tile.token + row, tile.h) + feature);
      dout[pass] =
          *reinterpret_cast<const uint4*>(a.g.dout.row<T>(tile.b, tile.token + row, tile.h) + feature);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) sums[pass] += dot<T>(out[pass], dout[pass]);
  }
  if (a.tiles.dq) {
    float4* dq = reinterpret_cast<float4*>(a.tiles.dq_of(tile.index));
    for (int e = own; e < a.tiles.queries * a.tiles.features / 4; e += kThreads) dq[e] = {0, 0, 0, 0};
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass)
    dots[(pass * kThreads + own) / kRowThreads] = gpu::warp_sum<kRowThreads>(sums[pass]);

  const RowStats<float> safe = stats.for_weights();
  const bool large = fabsf(safe.maximum) > Scaling::kLargeMaximum;
  const int any_large = __syncthreads_or(large), queries = a.tiles.queries;
  if (own >= queries) return;
  float* terms = a.tiles.terms_of(tile.index);
  terms[own] = -(large ? safe.log_sum : safe.lse()) * kLog2E;
  terms[queries + own] = row_delta(a.g, tile.b, tile.token + own, tile.h, stats, dots[own]);
  terms[2 * queries + own] = large ? safe.maximum : 0;
  if (own == 0) reinterpret_cast<int*>(terms)[3 * queries] = any_large;
}

// A warp takes 8 queries at a time, and turns its fragments so that each lane writes 16 bytes of one row.
template <class T>
__global__ void __launch_bounds__(kThreads) round_dq(const __grid_constant__ TileArguments a) {
  __shared__ __align__(16) uint16_t turned[kThreads / 32][8][kMostFeatures + 8];
  const Params& p = a.p;
  // The tiles that were added to last are still in L2.
  const BlockTile tile(p, a.tiles, gridDim.x - 1 - blockIdx.x);
  const int lane = sm90::lane_index(), groups = a.tiles.queries / 8, chunks = p.head_size / 8;
  const float4* sums = reinterpret_cast<const float4*>(a.tiles.dq_of(tile.index)) + lane;
  const float scale = p.scale.narrow;
  auto& rows = turned[threadIdx.x / 32];
  gpu::wait_for_previous_kernel();

  for (int group = threadIdx.x / 32; 8 * group < tile.rows; group += kThreads / 32) {
    float4 values[kMostFeatures / 16] = {};
#pragma unroll
    for (int block = 0; block < kMostFeatures / 16; ++block) {
      if (16 * block < p.head_size) values[block] = __ldcs(sums + (block * groups + group) * 32);
    }
#pragma unroll
    for (int block = 0; block < kMostFeatures / 16; block += 2) {
      const float4 low = values[block], high = values[block + 1];
      const uint32_t pairs[] = {
          sm90::pack<T>(low.x * scale, low.y * scale), sm90::pack<T>(low.z * scale, low.w * scale),
          sm90::pack<T>(high.x * scale, high.y * scale), sm90::pack<T>(high.z * scale, high.w * scale)};
      sm90::store_matrices<true>(sm90::shared_address(&rows[lane % 8][16 * block + lane / 8 * 8]), pairs);
    }
    __syncwarp();
    for (int row = lane / 8; row < 8 && 8 * group + row < tile.rows; row += 4) {
      uint4* to = reinterpret_cast<uint4*>(a.g.dq.row<T>(tile.b, tile.token + 8 * group + row, tile.h));
      for (int chunk = lane % 8; chunk < chunks; chunk += 8)
        to[chunk] = reinterpret_cast<const uint4*>(rows[row])[chunk];
    }
    __syncwarp();
  }
}

}  // namespace

QueryTiles prepare_query_tiles(const Params& p, const Gradients& g, int queries, int dq_features,
                               Context& context) {
  QueryTiles tiles{queries, dq_features, most_tiles(p, Axis::queries, queries, p.heads)};
  const int64_t count = tiles.tiles * p.heads;
  tiles.terms = context.scratch<float>(count * (3 * queries + 4));
  if (dq_features) tiles.dq = context.scratch<float>(count * queries * dq_features);
  if (context.sizing || count == 0) return tiles;
  with_half_type(p.dtype, [&](auto zero) {
    sm90::launch<prepare_tiles<decltype(zero)>>(context, sm90::Start::in_order, count, kThreads, 0,
                                                TileArguments{p, g, tiles});
  });
  return tiles;
}

void finish_dq(const Params& p, const Gradients& g, const QueryTiles& tiles, Context& context) {
  if (context.sizing || tiles.tiles == 0) return;
  with_half_type(p.dtype, [&](auto zero) {
    sm90::launch<round_dq<decltype(zero)>>(context, sm90::Start::in_order, tiles.tiles * p.heads, kThreads, 0,
                                           TileArguments{p, g, tiles});
  });
}

}  // namespace twinattn::attention::hopper
