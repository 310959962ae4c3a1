#pragma once

#include "kernels/attention/hopper/wide_block.h"

// What the warpgroups of the latent kernel share.
//
// The scorer keeps 384 of q's columns in registers. That leaves room for all of a third tile of keys except
// its fourth quarter. So that quarter is the last to be scored and the first to be summed.
namespace twinattn::attention::hopper {

template <class T>
struct LatentBlock {
  using Element = T;
  using Half = WideHalf<T>;
  using Quarter = sm90::Tile<T, kWideKeys, kSumColumns>;
  using Tail = typename WideBlock<T>::Tail;
  static constexpr int kStages = 3, kLoaderRegisters = 24, kScorerRegisters = 168;
  static_assert(kLoaderRegisters + kScorerRegisters + 2 * kSummerRegisters == 512,
                "one block fills the registers");
  using Cursor = sm90::Cursor<kStages>;

  // A tile's first half, third quarter and tail. Once it is scored, its weights replace the tail. Each
  // KV split's queries take a stage too, on their way to the registers.
  struct Stage {
    Half half;
    Quarter third;
    Tail tail;
  };
  // What comes with a tile's weights. These have a ring of their own, which the queries do not take.
  struct Note {
    sm90::Barrier written;
    // The scorer is about to finish the next tile's products, so one that starts now runs under their
    // softmax. The fourth quarter's cue comes a little sooner.
    sm90::Barrier fourth_cue, cue;
    int kind;
    float2 shrink[kWideRows / 2];
  };

  Stage stages[kStages];
  Quarter fourths[2];
  Quarter q_fourth;
  Tail q_tail;
  sm90::Pipe<kStages> half_pipe, third_pipe;  // the second also covers the tail
  sm90::Pipe<2> fourth_pipe;
  sm90::Pipe<1> q_pipe, ends_pipe;
  Note notes[kStages];
  RowEnds ends;
  // One with no rows is the end.
  KvSplit kv_splits[4];
  Scaling scaling;
  WideWalk<true> walk;
};

}  // namespace twinattn::attention::hopper
