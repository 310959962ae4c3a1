#pragma once

#include "kernels/attention/hopper/backward_block.h"
#include "kernels/gpu/sm90/ptx/overlap.h"

// Over 1,024 tokens, kernels that clear and round the float32 dq would take a seventh of the backward pass.
// So a spare warp of each block clears dq ahead of the additions, and then rounds the tiles that are
// complete.
namespace twinattn::attention::hopper {

// No block waits for one that may not have started. Keepers claim the tiles in order, each until its own
// block's are claimed, and finish_dq() rounds the tiles that they leave.
template <class Block>
class DqKeeper {
 public:
  TWINATTN_DEVICE explicit DqKeeper(const BackwardArguments& a)
      : a_(a), tiles_(a.query_tiles), progress_(tiles_.progress) {}

  static TWINATTN_DEVICE bool is_active(const BackwardArguments& a) {
    return Block::kMayKeepDq && a.query_tiles.progress;
  }

  // Returns soon after the block's `ending` is set.
  TWINATTN_DEVICE void run(Block& shared) const {
    for (int number = blockIdx.x, claimed = 0;;) {
      if (claimed < count() && has_reached(shared.wanted_tiles, claimed + 1)) {
        claimed = clear_next_tile() + 1;
      } else if (has_reached(shared.ending, 1)) {
        return;
      } else if (number < count() && is_complete(number)) {
        round_tile(number, shared), number += gridDim.x;
      } else {
        __nanosleep(kPollNanoseconds);
      }
    }
  }

  // For other warps: when the block takes an item, before its additions, and once they have all landed.
  TWINATTN_DEVICE void request(int group, Block& shared) const {
    volatile int& wanted = shared.wanted_tiles;
    if (sm90::elect_one()) wanted = (group + 1) * progress_.group_tiles + progress_.lead;
    __syncwarp();
  }
  TWINATTN_DEVICE void await_cleared(int group) const {
    while (!has_reached(progress_.cleared[group], progress_.group_tiles)) __nanosleep(kPollNanoseconds);
    __threadfence();
    sm90::fence_async_proxy_global();
  }
  TWINATTN_DEVICE void report_added(int group) const { count_up(progress_.added[group]); }

 private:
  static constexpr int kTileFloats = Block::kQueries * Block::kHeadSize, kPollNanoseconds = 500;

  // Returns its number, which may be past the last.
  TWINATTN_DEVICE int clear_next_tile() const {
    const int number = sm90::uniform(sm90::lane_index() == 0 ? atomicAdd(progress_.claimed, 1) : 0);
    if (number >= count()) return number;
    float4* const sums = reinterpret_cast<float4*>(tiles_.dq_of(tile_of(number).index)) + sm90::lane_index();
#pragma unroll 4
    for (int e = 0; e < kTileFloats / 4; e += 32) sums[e] = {0, 0, 0, 0};
    count_up(progress_.cleared[progress_.group_tiles.quotient(number)]);
    return number;
  }

  TWINATTN_DEVICE bool is_complete(int number) const {
    const int items = a_.schedule.sections.tiles * a_.schedule.parts;
    return has_reached(progress_.added[progress_.group_tiles.quotient(number)], items);
  }

  // Gives up if the block's work ends first.
  TWINATTN_DEVICE void round_tile(int number, Block& shared) const {
    __threadfence();
    const DqTile tile = tile_of(number);
#pragma unroll 1
    for (int line = 0; line < kTileFloats / 32; line += 32)
      sm90::prefetch_line(tiles_.dq_of(tile.index) +
                          32 * lesser(line + sm90::lane_index(), kTileFloats / 32 - 1));
    if (round_rows(tile, shared)) progress_.rounded[tile_of(number).index] = true;
  }

  // The warp has registers for only 1 KB at a time. If it waited for L2 each time, it would round a third of
  // its tiles, so it fetches 16 KB at a time into L1.
  TWINATTN_DEVICE bool round_rows(const DqTile& tile, Block& shared) const {
    using T = typename Block::Element;
    constexpr int kStepPairs = 16 * Block::kQueries, kRowPairs = 64;  // 32 features on, and 8 queries on
    constexpr int kFetchedRows = Block::kHeadSize > 64 ? 32 : 64;
    const int lane = sm90::lane_index();
    const float2* from =
        reinterpret_cast<const float2*>(tiles_.dq_of(tile.index)) + first_pair_to_round(Block::kQueries);
    T* to = a_.g.dq.template row<T>(tile.b, tile.token + lane / 4, tile.h) + lane % 4 * 8;
    const float scale = sm90::uniform_float(a_.p.template score_scale<float>());
    auto is_summed = [&](int feature) { return feature + 16 < Block::kHeadSize || lane < 16; };
#pragma unroll 1
    for (int left = sm90::uniform(tile.rows), fetched = 0; left > 0; left -= 8, fetched -= 8) {
      if (fetched == 0) {
        if (has_reached(shared.ending, 1)) return false;
        // The four lanes that read one sector each fetch one of its four repeats.
        const float2* own = from + 16 * (lane % 2 + lane / 8 % 2 * 2);
#pragma unroll 1
        for (; fetched < lesser(left, kFetchedRows); fetched += 8, own += kRowPairs) {
#pragma unroll
          for (int feature = 0; feature < Block::kHeadSize; feature += 32) {
            if (is_summed(feature)) sm90::prefetch_sector(own + feature / 32 * kStepPairs, shared.sink[lane]);
          }
        }
        gpu::sm80::cp_async_wait_all();
      }
#pragma unroll
      for (int feature = 0; feature < Block::kHeadSize; feature += 32) {
        float2 sums[4] = {};
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          if (is_summed(feature)) sums[m] = sm90::load_through_l1(from + feature / 32 * kStepPairs + 16 * m);
        }
        const uint4 rounded = round_pairs<T>(sums, scale);
        if (lane / 4 < left && feature + lane % 4 * 8 < a_.p.head_size)
          sm90::store_global(to + feature, rounded);
      }
      from += kRowPairs, to += 8 * a_.g.dq.token_stride;
    }
    return true;
  }

  static TWINATTN_DEVICE bool has_reached(const volatile int& counter, int count) {
    return __all_sync(sm90::kAllLanes, counter >= count);
  }
  static TWINATTN_DEVICE void count_up(int& counter) {
    __threadfence();
    __syncwarp();
    if (sm90::elect_one()) atomicAdd(&counter, 1);
    __syncwarp();  // without it, ptxas gives up the producers' uniform registers
  }

  TWINATTN_DEVICE int count() const { return tiles_.tiles * a_.p.heads; }

  // In the order in which the items reach them.
  TWINATTN_DEVICE DqTile tile_of(uint32_t number) const {
    const int head = progress_.head_tiles.quotient(number), tile = number - head * progress_.head_tiles;
    const int b = progress_.heads.quotient(head), h = head - b * progress_.heads,
              first = tile * Block::kQueries;
    return {b, h, first, lesser(a_.p.q_tokens - first, int(Block::kQueries)),
            int64_t(h) * tiles_.tiles + b * tiles_.sequence_tiles + tile};
  }

  const BackwardArguments& a_;
  const QueryTiles& tiles_;
  const DqProgress& progress_;
};

}  // namespace twinattn::attention::hopper
