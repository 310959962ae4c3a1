#pragma once

#include "kernels/attention/hopper/backward_block.h"
#include "kernels/attention/hopper/dq_keeper.h"

// How the single pass adds each step's share of dq to global memory. dS passes through shared memory, since
// the sum runs over the keys of both warpgroups. Each then computes half of dq, transposed, and leaves it in
// shared memory for a producer warp. That warp's fence and copies would take a twentieth of the consumers'
// time.
namespace twinattn::attention::hopper {

// The part of a tile of dq that a consumer warp computes.
template <class Block>
struct DqPart {
  int warp;

  // The warpgroup's.
  TWINATTN_DEVICE int first_feature() const { return warp / 4 * (Block::KTile::kStoredColumns - 64); }
  TWINATTN_DEVICE int first_query() const { return warp / 4 * (Block::kQueries - Block::kDqQueries); }

  TWINATTN_DEVICE int feature() const { return first_feature() + warp % 4 * 16; }
  TWINATTN_DEVICE int offset() const { return feature() * Block::kQueries + 16 * first_query(); }
  // Between 64 and 128 features, the second warpgroup repeats some of the first's.
  TWINATTN_DEVICE bool is_needed() const {
    if constexpr (Block::kHeadSize % 64 == 0) return true;
    return feature() < Block::kHeadSize && (Block::kHeadSize < 64 || warp < 4 || feature() >= 64);
  }
};

// A consumer warp's side.
template <class Block>
class DqProduct {
 public:
  using Values = float[Block::kDqQueries / 2];

  TWINATTN_DEVICE DqProduct(Block& shared, int warp)
      : shared_(shared), part_{warp}, staging_{uint32_t(warp / 4), 0} {}

  // Two buffers are enough. Ping-pong lets a warpgroup begin a step only when the other has ended the step
  // that reads the buffer.
  TWINATTN_DEVICE void write(const uint32_t (&ds)[Block::kQueries / 4]) {
    static_assert(Block::Tiling::kPingPongs);
    sm90::store_as_columns(shared_.ds[writing_], 16 * part_.warp, ds);
  }
  TWINATTN_DEVICE void share() {
    sm90::fence_async_proxy();
    shared_.ds_stored[writing_].arrive_warp();
    writing_ ^= 1;
  }

  // For the oldest dS that this warp has shared and not yet used.
  TWINATTN_DEVICE void start(Values& dq) {
    shared_.ds_stored[reading_.stage].wait(reading_.parity);
    sm90::start_product(dq, sm90::columns_of(shared_.k[0], part_.first_feature()),
                        sm90::rows_of(shared_.ds[reading_.stage], part_.first_query()), false);
    reading_.advance();
  }

  TWINATTN_DEVICE void hand_over(const Values& dq, DqNote note) {
    send(note, [&] {
#pragma unroll
      for (int e = 0; e < Block::kDqQueries / 2; e += 4)
        shared_.dq[part_.warp][e / 4][sm90::lane_index()] = {dq[e], dq[e + 1], dq[e + 2], dq[e + 3]};
    });
  }

  // Memory that is the warp's from when all have finished an item, until it would next hand a share over. For
  // the first warpgroup it is in the last dS, and for the second where its last share was.
  TWINATTN_DEVICE typename Block::GradientTile* lend() const {
    using Tile = typename Block::GradientTile;
    constexpr int kBytes = sizeof(shared_.dq[0]);
    static_assert(kBytes >= sizeof(Tile) && kBytes % alignof(Tile) == 0 &&
                  4 * kBytes <= sizeof(shared_.ds[0]));
    const int warp = sm90::uniform(threadIdx.x / 32) - 4;
    if (warp < 4) return reinterpret_cast<Tile*>(shared_.ds[writing_ ^ 1].bytes + warp * kBytes);
    shared_.dq_pipe.acquire(staging_);
    return reinterpret_cast<Tile*>(shared_.dq[warp]);
  }

  TWINATTN_DEVICE void stop() {
    send({nullptr, DqNote::kStop}, [] {});
  }

 private:
  template <class Fill>
  TWINATTN_DEVICE void send(DqNote note, Fill fill) {
    sm90::Barrier& filled = shared_.dq_pipe.acquire(staging_);
    // After the share, the note's registers would first have to wait for its stores to leave.
    if (part_.warp % 4 == 0) shared_.dq_notes[staging_.stage] = note;
    if (part_.is_needed()) fill();
    filled.arrive_warp();
    staging_.parity ^= 1;
  }

  Block& shared_;
  const DqPart<Block> part_;
  sm90::Cursor<2> reading_, staging_;  // each warpgroup has its own stage of the second
  uint32_t writing_ = 0;
};

// The producer warp's side. It takes the warpgroups' halves in the order in which they come.
template <class Block>
TWINATTN_DEVICE void add_up_dq(const BackwardArguments& a, Block& shared) {
  const bool is_kept = DqKeeper<Block>::is_active(a);
  sm90::Cursor<1> item;
  auto await_cleared = [&] {
    shared.cleared_pipe.wait(item), shared.cleared_pipe.release(item), item.advance();
  };
  if (is_kept) await_cleared();
  for (sm90::Cursor<2> turn;; turn.advance()) {
    const sm90::Cursor<2> at{turn.stage ^ Block::Tiling::kDelaysDq, turn.parity};
    shared.dq_pipe.wait(at);
    const DqNote note = shared.dq_notes[at.stage];
    const int ends = sm90::uniform(note.ends);
    if (ends == DqNote::kStop) return;
    sm90::fence_async_proxy();
    if (sm90::elect_one()) {
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) {
        const DqPart<Block> part{4 * int(at.stage) + warp};
        if (note.tile && part.is_needed())
          sm90::bulk_add(note.tile + part.offset(), sm90::shared_address(shared.dq[part.warp]),
                         sizeof(shared.dq[0]));
      }
      sm90::bulk_commit();
      sm90::bulk_wait_read();
    }
    shared.dq_pipe.release(at);
    if (is_kept && ends >= 0) sm90::bulk_wait(), DqKeeper<Block>(a).report_added(ends), await_cleared();
  }
}

}  // namespace twinattn::attention::hopper
