#pragma once

#include "kernels/attention/hopper/score_gradient.h"
#include "kernels/attention/hopper/wide_summer.h"

// The backward passes for wide heads. One gradient's tile fills the summers' registers, so each has a pass of
// its own, which owns what it writes.
//
// A block holds the scores' operand of its own side, keys or queries, and has room for no more. Each step
// makes these loads, and the summers multiply by the last:
//
//   dv       q, dout
//   dk, dq   the first halves of v and dout, their second halves, the scores' other operand
namespace twinattn::attention::hopper {

enum class WideGradient { dv, dk, dq };

// The tensors of the held or the streamed side: the operand of the scores, and that of dP.
struct WideSide {
  TokenMap scores, dp;
};

struct WideBackwardArguments {
  WideSide held, streamed;
  Params p;
  Rows gradient;  // with a head for each part of an item
  Schedule schedule;
  TileMap tile_map;
  QueryTiles query_tiles;
  BackwardSplit split;
};

template <class T, WideGradient kWhich>
struct WideBackwardBlock {
  using Element = T;
  using Half = WideHalf<T>;
  static constexpr bool kHoldsKeys = kWhich != WideGradient::dq, kNeedsDp = kWhich != WideGradient::dv;
  static constexpr Axis kHeld = kHoldsKeys ? Axis::keys : Axis::queries;
  static constexpr int kLoaderRegisters = 48, kScorerRegisters = 144;
  static_assert(kLoaderRegisters + kScorerRegisters + 2 * kSummerRegisters == 512,
                "one block fills the registers");

  struct Buffer {
    Half halves[2];
  };

  // The note after an item's last tile has no tile, and only says `last`.
  struct Note {
    RowTerms<kWideRows> terms;  // of streamed queries
    Step step;
    HeadTerms head;
  };

  Buffer held, buffers[2];
  sm90::Tile<T, kWideRows, kWideKeys> weight_tile;
  Weights weights;
  sm90::Pipe<1> held_pipe;
  sm90::Pipe<2> chunk_pipes[2], note_pipe;
  Note notes[2];
  // The loader may be two items ahead of the scorer.
  Item items[4];
  Scaling scaling;
};

// One warp.
template <class Block>
class WideBackwardLoader {
  using Half = typename Block::Half;

 public:
  TWINATTN_DEVICE WideBackwardLoader(const WideBackwardArguments& a, Block& shared)
      : a_(a), shared_(shared) {}

  TWINATTN_DEVICE void run() {
    if (sm90::elect_one()) shared_.scaling = Scaling(a_.p);
    ItemQueue queue(a_.schedule);
    for (uint32_t count = 0;; ++count, queue.claim(a_.schedule)) {
      Item& item = shared_.items[count % 4];
      const int tile = sm90::uniform(queue.describe(a_.p, a_.schedule, a_.schedule.parts, item));
      const bool exists = tile >= 0;
      sm90::Barrier& loaded = shared_.held_pipe.acquire({0, count % 2});
      __syncwarp();
      if (sm90::elect_one()) {
        item.first = tile * kWideRows;
        loaded.arrive_expecting(exists ? 2 * Half::kBytes : 0);
        for (int half = 0; exists && half < 2; ++half)
          start(a_.held.scores, held_span(item), item.first, half, shared_.held.halves[half], loaded);
      }
      __syncwarp();
      if (!exists) return;
      stream(item);
    }
  }

 private:
  static TWINATTN_DEVICE Span held_span(const Item& item) {
    return Block::kHoldsKeys ? item.keys(item.head) : item.queries(item.head);
  }

  TWINATTN_DEVICE void stream(const Item& item) {
    const BackwardSplit& split = a_.split;
    const int head_part = item.part / split.row_parts;
    Range seen = rows_seen<Block::kHeld>(a_.p, item, kWideRows);
    // Tile maps and the tiles of row terms lie on a grid.
    seen = part_of_rows<kWideKeys>({seen.begin & -kWideKeys, seen.end},
                                   item.part - head_part * split.row_parts, split.row_parts);
    const int group = Block::kHoldsKeys ? a_.p.group : 1;
    const int first = item.head * group + head_part * split.heads_per_item;
    for (int h = first; h < lesser(first + split.heads_per_item, (item.head + 1) * group); ++h) {
      for (StepWalk<Block::kHeld, kWideRows, kWideKeys, true> walk(seen, a_.tile_map, item, h);
           !walk.done();) {
        const Step step = walk.take(a_.tile_map, item, h);
        send_note(item, {step.first, false, step.partial}, h);
        send_tiles(item, step.first, h);
      }
    }
    send_note(item, {0, true, false}, first);
  }

  TWINATTN_DEVICE void send_note(const Item& item, Step step, int h) {
    auto& note = shared_.notes[note_at_.stage];
    sm90::Barrier& loaded = shared_.note_pipe.acquire(note_at_);
    __syncwarp();
    if (sm90::elect_one()) {
      note.step = step;
      if (!step.last) note.head = head_terms(a_.p, item.b, h);
      const bool has_terms = Block::kHoldsKeys && !step.last;
      loaded.arrive_expecting(has_terms ? sizeof(note.terms) : 0);
      if (has_terms) {
        const QueryTiles& tiles = a_.query_tiles;
        const int64_t tile = tiles.index(h, tiles.first_tile(item.b) + step.first / kWideRows);
        sm90::bulk_load(sm90::shared_address(&note.terms), tiles.terms_of(tile), sizeof(note.terms), loaded);
      }
    }
    __syncwarp();
    note_at_.advance();
  }

  TWINATTN_DEVICE void send_tiles(const Item& item, int row, int h) {
    const Span span = Block::kHoldsKeys ? item.queries(h) : item.keys(a_.schedule.group.quotient(h));
    auto send_whole = [&](const TokenMap& map) {
      for (int half = 0; half < 2; ++half) send(half, map, span, row, half);
      at_.advance();
    };
#pragma unroll 1
    for (int half = 0; Block::kNeedsDp && half < 2; ++half, at_.advance()) {
      send(0, a_.held.dp, held_span(item), item.first, half);
      send(1, a_.streamed.dp, span, row, half);
    }
    send_whole(a_.streamed.scores);
    if constexpr (!Block::kNeedsDp) send_whole(a_.streamed.dp);
  }

  // Loads one half of a tile's features into one chunk of the current buffer.
  TWINATTN_DEVICE void send(int chunk, const TokenMap& map, Span span, int row, int half) {
    sm90::Barrier& loaded = shared_.chunk_pipes[chunk].acquire(at_);
    __syncwarp();
    if (sm90::elect_one()) {
      loaded.arrive_expecting(Half::kBytes);
      start(map, span, row, half, shared_.buffers[at_.stage].halves[chunk], loaded);
    }
    __syncwarp();
  }

  static TWINATTN_DEVICE void start(const TokenMap& map, Span span, int row, int half, Half& tile,
                                    sm90::Barrier& loaded) {
    map.load(tile, map.at(span, row).moved(half * Half::kColumns), 0, loaded);
  }

  const WideBackwardArguments& a_;
  Block& shared_;
  sm90::Cursor<2> at_, note_at_;
};

// Its weights are P for dv, and otherwise dS. They are transposed where it holds keys.
template <class Block>
class WideBackwardScorer {
  using T = typename Block::Element;
  using View = ScoreTile<T, Block::kHeld, kWideKeys>;
  using Values = float[kWideKeys / 2];

 public:
  TWINATTN_DEVICE WideBackwardScorer(const WideBackwardArguments& a, Block& shared, int warp)
      : a_(a), shared_(shared), warp_(warp), weights_(shared, warp) {}

  TWINATTN_DEVICE void run() {
    for (uint32_t count = 0;; ++count) {
      shared_.held_pipe.wait({0, count % 2});
      const Item& item = shared_.items[count % 4];
      if (sm90::uniform(item.first) < 0) break;
      HeldRowTerms terms;
      if constexpr (!Block::kHoldsKeys)
        terms =
            HeldRowTerms(a_.query_tiles, item, a_.query_tiles.first_tile(item.b), item.first + 16 * warp_);
      for (bool last = false; !last; note_at_.advance()) {
        shared_.note_pipe.wait(note_at_);
        const auto& note = shared_.notes[note_at_.stage];
        last = __any_sync(sm90::kAllLanes, note.step.last);
        if (last) {
          shared_.held_pipe.release({0, count % 2});
          finish(item);
        } else if constexpr (Block::kHoldsKeys) {
          step(item, note, StreamedRowTerms<kWideRows>(note.terms));
        } else {
          step(item, note, terms);
        }
        shared_.note_pipe.release(note_at_);
      }
    }
    weights_.acquire();
    weights_.publish(Handover::end);
  }

 private:
  template <class Terms>
  TWINATTN_DEVICE void step(const Item& item, const typename Block::Note& note, const Terms& terms) {
    Values scores, dp = {};
    if constexpr (Block::kNeedsDp) {
#pragma unroll
      for (int half = 0; half < 2; ++half, at_.advance()) {
        const auto& operands = shared_.buffers[at_.stage].halves;
        for (auto& pipe : shared_.chunk_pipes) pipe.wait(at_);
        sm90::start_product(dp, sm90::rows_of(operands[0]), sm90::rows_of(operands[1]), half > 0);
        sm90::finish_products<0>(dp);
        for (auto& pipe : shared_.chunk_pipes) pipe.release(at_);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shared_.chunk_pipes[half].wait(at_);
      sm90::start_product(scores, sm90::rows_of(shared_.held.halves[half]),
                          sm90::rows_of(shared_.buffers[at_.stage].halves[half]), half > 0);
      if (!Block::kNeedsDp || half == 1) sm90::finish_products<0>(scores);
      // Otherwise the summers read it too.
      if (!Block::kNeedsDp) shared_.chunk_pipes[half].release(at_);
    }
    at_.advance();
    if (!Block::kNeedsDp) at_.advance();

    const int first = note.step.first;
    const Range whole = View::wholly_visible(a_.p, item.sequence, item.first + 16 * warp_);
    const Scaling& scaling = shared_.scaling;
    const View view(a_.p, item, item.first + 16 * warp_, first, &note.head);
    ScoreGradient(a_.p, scaling, scaling.unit_log2e, view, terms, !whole.covers(first, first + kWideKeys))
        .general(scores, dp, false, bool(__any_sync(sm90::kAllLanes, scaling.converts)),
                 bool(__any_sync(sm90::kAllLanes, note.step.partial)), NoBias());
    weights_.store(Block::kNeedsDp ? dp : scores);
    weights_.publish(Handover::more);
  }

  struct NoBias {
    TWINATTN_DEVICE bool operator()(typename View::BiasPairs& pairs) const {
      for (uint32_t& pair : pairs) pair = 0;
      return true;
    }
  };

  TWINATTN_DEVICE void finish(const Item& item) {
    const int head = item.head * a_.schedule.parts + item.part, row = 16 * warp_ + sm90::lane_index();
    const Span span = Block::kHoldsKeys ? item.keys(head) : item.queries(head);
    weights_.acquire();
    if (sm90::lane_index() < 16) {
      const int token = item.first + row;
      const int64_t bytes = a_.gradient.offset(span.b, span.start + token, head) *
                            int(a_.schedule.parts > 1 ? sizeof(float) : sizeof(T));
      shared_.weights.target[row] =
          token < span.length ? static_cast<char*>(a_.gradient.data) + bytes : nullptr;
      shared_.weights.scale[row] = Block::kNeedsDp ? shared_.scaling.scale : a_.p.dropout.keep_scale.narrow;
    }
    weights_.publish(Handover::finished);
  }

  const WideBackwardArguments& a_;
  Block& shared_;
  const int warp_;
  WeightWriter<Block> weights_;
  sm90::Cursor<2> at_, note_at_;
};

template <class Block>
TWINATTN_DEVICE void sum_gradient(const Params& p, Block& shared, int warp, bool in_parts) {
  WideSummer<Block> summer(shared, warp);
  for (int kind; (kind = summer.await()) != Handover::end; summer.release()) {
    typename WideSummer<Block>::Sums out = {};
    for (; kind == Handover::more; kind = summer.await()) {
      summer.add(out, Block::kNeedsDp ? 2 : 1);
      summer.release();
    }
    summer.scale(out);
    const int features = Block::kNeedsDp ? p.head_size : p.value_size;
    in_parts ? summer.template store<float>(out, features)
             : summer.template store<typename Block::Element>(out, features);
  }
}

template <class Block>
__global__ void __launch_bounds__(kWideThreads, 1)
    wide_backward_kernel(const __grid_constant__ WideBackwardArguments a) {
  auto& shared = sm90::shared_storage<Block>();
  const int warp = sm90::uniform(threadIdx.x / 32);
  gpu::let_next_kernel_start();
  if (threadIdx.x == 0) {
    shared.held_pipe.init(1, 4);
    shared.note_pipe.init(1, 4);
    shared.weights.pipe.init(4, 8);
    for (auto& pipe : shared.chunk_pipes) pipe.init(1, 4);
    sm90::fence_async_proxy();
  }
  __syncthreads();
  gpu::wait_for_previous_kernel();

  if (warp < 4) {
    sm90::shrink_registers<Block::kLoaderRegisters>();
    if (warp == 0) WideBackwardLoader<Block>(a, shared).run();
  } else if (warp < 8) {
    sm90::grow_registers<Block::kScorerRegisters>();
    WideBackwardScorer<Block>(a, shared, warp - 4).run();
  } else {
    sm90::grow_registers<kSummerRegisters>();
    sum_gradient(a.p, shared, warp - 8, a.schedule.parts > 1);
  }
}

// `a` comes with its Params, TileMap and QueryTiles.
template <class T, WideGradient kWhich>
void launch_wide_backward(WideBackwardArguments& a, const Gradients& g, const Rows& gradient,
                          const BackwardSplit& split, Context& context) {
  using Block = WideBackwardBlock<T, kWhich>;
  const Params& p = a.p;
  const int row_bytes =
      2 * (p.head_size + p.value_size) / (Block::kHoldsKeys ? 1 : p.group) / split.row_parts;
  a.gradient = gradient;
  a.split = split;
  a.schedule = make_schedule(p, {Block::kHeld, RowLayout::of_tokens(kWideRows), {}},
                             Block::kHoldsKeys ? p.kv_heads : p.heads, split.parts, {row_bytes}, context);
  if (context.sizing || a.schedule.blocks == 0) return;

  auto map = [&](Axis axis, const Rows& rows, int features) {
    return make_token_map<typename Block::Half>(p, axis, rows, features);
  };
  const WideSide queries{map(Axis::queries, p.q, p.head_size), map(Axis::queries, g.dout, p.value_size)};
  const WideSide keys{map(Axis::keys, p.k, p.head_size), map(Axis::keys, p.v, p.value_size)};
  a.held = Block::kHoldsKeys ? keys : queries;
  a.streamed = Block::kHoldsKeys ? queries : keys;
  sm90::launch<wide_backward_kernel<Block>>(context, a.schedule.blocks, kWideThreads, sizeof(Block), a);
}

template <class T>
void run_wide_backward(const Params& p, const Gradients& g, const PassesPlan& plan, Context& context) {
  WideBackwardArguments a;
  a.p = p;
  a.tile_map = build_tile_map(p, kWideRows, kWideKeys, context);
  a.query_tiles = prepare_query_tiles(p, g, {}, kWideRows, 0, context);
  launch_wide_backward<T, WideGradient::dv>(a, g, g.dv, plan.key_pass, context);
  launch_wide_backward<T, WideGradient::dk>(a, g, g.dk, plan.key_pass, context);
  launch_wide_backward<T, WideGradient::dq>(a, g, g.dq, plan.query_pass, context);
}

}  // namespace twinattn::attention::hopper
