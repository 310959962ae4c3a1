#pragma once

#include "kernels/attention/hopper/wide_block.h"
#include "kernels/attention/sparse.h"

// The producer of the wide forward kernel.
namespace twinattn::attention::hopper {

// A block's KV splits, in order. The whole loader makes it, and its first warp then walks it.
template <class Block>
class WideKvSplits {
 public:
  TWINATTN_DEVICE WideKvSplits(const WideArguments& a, Block& shared)
      : a_(a), shared_(shared), queue_(a.schedule) {
    if (!a.shares_keys) return;
    if (!a.aligned.suit(a.p)) {
      shared.walk.start_equal(a.p, a.shares);
    } else if (threadIdx.x == 0) {
      shared.walk.start_aligned(a.aligned);
    }
  }

  TWINATTN_DEVICE void next(KvSplit& kv_split, uint32_t count) {
    if (!a_.shares_keys) return next_scheduled(kv_split, count);
    if (threadIdx.x == 0) shared_.walk.next(a_.p, a_.shares, a_.aligned, kv_split);
    __syncwarp();
  }

 private:
  // The `slot` is the split's number.
  TWINATTN_DEVICE void next_scheduled(KvSplit& kv_split, uint32_t count) {
    const Schedule& schedule = a_.schedule;
    const int splits = schedule.parts_used ? *schedule.parts_used : schedule.parts;
    const int tile = shared_.items.take(queue_, count, a_.p, schedule, splits, a_.paired);
    if (threadIdx.x == 0) kv_split.rows = 0;
    if (threadIdx.x == 0 && tile >= 0) describe(kv_split, shared_.items[count], tile, splits);
    __syncwarp();
  }

  TWINATTN_DEVICE void describe(KvSplit& kv_split, Item& item, int tile, int splits) const {
    const Params& p = a_.p;
    const RowLayout& rows = a_.schedule.tiles.rows;
    // Where the last tile has no second slab, both blocks of a pair write the first.
    const Slab first = rows.slab(tile, 0), last = rows.slab(tile, rows.tile_slabs - 1);
    const Slab slab = sm90::cluster_rank() == 1 && last.token < item.sequence.q_length ? last : first;
    item.first = first.token;
    const Range seen = p.indices
                           ? Range{0, int(p.indices.count * a_.entry_keys)}
                           : rows_seen<Axis::queries>(p, item, last.token - first.token + rows.slab_tokens);
    kv_split.b = item.b;
    kv_split.kv_head = item.head * a_.slabs_across + slab.head / p.group;
    kv_split.first_row = slab.token * p.group;
    kv_split.rows = lesser(rows.slab_tokens, item.sequence.q_length - slab.token) * p.group;
    kv_split.keys = part_of_rows<kWideKeys>({seen.begin & -kWideKeys, seen.end}, item.part, splits);
    kv_split.keys.begin = greater(kv_split.keys.begin, seen.begin);
    kv_split.slot = splits > 1 ? item.part : -1;
    kv_split.sequence = item.sequence;
  }

  const WideArguments& a_;
  Block& shared_;
  ItemQueue queue_;
};

// Finds where a KV split's keys are stored.
class KeyFinder {
 public:
  struct Place {
    Slot slot;
    bool spoils;
  };
  // An entry of the indices, as it was read. Joining its halves would wait for them.
  struct Entry {
    int32_t low, high;
  };

  TWINATTN_DEVICE KeyFinder(const WideArguments& a, const KvSplit& kv_split, int kv_head, bool indexed)
      : a_(a), p_(a.p), keys_(kv_split.keys), s_(kv_split.sequence), b_(kv_split.b), indexed_(indexed) {
    if (!indexed) return;
    query_ = kv_split.query(p_, 0);
    const Rows& entries = p_.indices.entries;
    words_ = static_cast<const int32_t*>(entries.data) +
             (entries.offset(b_, s_.q_start + query_, kv_head) << p_.indices.wide);
  }

  TWINATTN_DEVICE Entry entry_of(int key) const {
    if (!indexed_ || !keys_.contains(key)) return {};
    const int32_t* at =
        words_ + (a_.entry_keys.quotient(key) * p_.indices.entries.feature_stride << p_.indices.wide);
    return {at[0], at[p_.indices.wide]};
  }

  TWINATTN_DEVICE Place locate(int key, Entry entry) const {
    if (!keys_.contains(key)) return {};
    if (indexed_) {
      const int64_t block =
          p_.indices.wide ? int64_t(uint64_t(entry.high) << 32 | uint32_t(entry.low)) : entry.low;
      const EntryKeys named = keys_of_entry(p_, s_, query_, block);
      key += named.keys.begin - int(a_.entry_keys.quotient(key)) * int(a_.entry_keys);
      if (key >= named.keys.end) return {{}, !named.valid};
    }
    const Slot slot = slot_of(p_, b_, s_.k_start + key);
    return {slot, !slot.valid};
  }

 private:
  const WideArguments& a_;
  const Params& p_;
  const Range keys_;
  const Sequence s_;
  const int b_;
  const bool indexed_;
  int query_ = 0;
  const int32_t* words_ = nullptr;
};

// Two buffers leave little time between a chunk's release and its next use, so all that a copy needs is
// worked out before the wait.
//
// Where a whole tile lies together, each chunk has a warp that waits for nothing else. Otherwise each warp
// finds 16 of the keys, and loads them through TMA if they lie together, or else row by row, with zeros for
// those that the KV split must not read.
template <class Block>
class WideLoader {
  static constexpr int kChunkColumns = Block::Half::kColumns, kWarps = 4;
  using Place = KeyFinder::Place;

 public:
  TWINATTN_DEVICE WideLoader(const WideArguments& a, Block& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp) {}

  TWINATTN_DEVICE void run() {
    if (threadIdx.x == 0) shared_.scaling = Scaling(p_);
    WideKvSplits<Block> kv_splits(a_, shared_);
    for (;; ++kv_splits_) {
      KvSplit& kv_split = shared_.kv_splits[kv_splits_ % 4];
      if (warp_ == 0) kv_splits.next(kv_split, kv_splits_);
      sync_loader();
      if (sm90::uniform(kv_split.rows) == 0) break;
      if (a_.loading == WideLoading::whole_boxes) load<WideLoading::whole_boxes>(kv_split);
      if (a_.loading == WideLoading::full_rows) load<WideLoading::full_rows>(kv_split);
      if (a_.loading == WideLoading::general) load<WideLoading::general>(kv_split);
    }
    if (loads_queries()) shared_.q_pipe.acquire({0, kv_splits_ % 2}).arrive_warp();
    gpu::sm80::cp_async_wait_all();
  }

 private:
  // The shuffle keeps the compiler from holding every address in a tile in a register of its own.
  TWINATTN_DEVICE int first_row() const { return sm90::uniform(16 * warp_); }
  // Both halves of a warp have the same.
  TWINATTN_DEVICE int own_row() const { return 16 * warp_ + sm90::lane_index() % 16; }
  // The warp that is least busy when the queries' buffer comes free.
  TWINATTN_DEVICE int spare_warp() const { return p_.values_in_keys ? 3 : 1; }
  TWINATTN_DEVICE bool loads_queries() const { return !a_.queries || warp_ == spare_warp(); }
  TWINATTN_DEVICE uint64_t policy() const {
    return a_.read_once ? sm90::evict_first() : sm90::evict_normally();
  }

  // In one loop, what all the kinds keep ready would not fit the registers.
  template <WideLoading kLoading>
  TWINATTN_DEVICE void load(const KvSplit& kv_split) {
    constexpr bool kWholeBoxes = kLoading == WideLoading::whole_boxes,
                   kFullRows = kLoading == WideLoading::full_rows,
                   kGeneral = kLoading == WideLoading::general;
    const int kv_head = a_.slabs_across.quotient(kv_split.kv_head);
    const KeyFinder finder(a_, kv_split, kv_head, kFullRows || (kGeneral && p_.indices));
    const Range own = kv_split.keys;
    // Tiles lie on one grid, so that a key's place in a sum does not depend on the KV split.
    const Range keys = own.empty() ? Range{0, 0} : Range{own.begin & -kWideKeys, own.end};
    KeyFinder::Entry entry = finder.entry_of(keys.begin + own_row());
    if (a_.queries && loads_queries() && sm90::elect_one()) {
      for (int column = 0; column < p_.head_size; column += 64)
        sm90::tensor_prefetch(a_.queries.map, box_of_queries(kv_split).moved(column));
    }
    __syncwarp();
    // A tile map comes with one head to a tile.
    const Item item{kv_split.b, kv_split.kv_head, kv_split.first_row};
    StepWalk<Axis::queries, kWideRows, kWideKeys, !kFullRows> walk(keys, a_.tile_map, item, item.head);
    for (bool first = true, last = false; !last; first = false, ++steps_) {
      // A KV split that sees nothing still has rows to write, so it gets one tile past its last key.
      Step step = walk.done() ? Step{round_up(keys.end, kWideKeys), true, false}
                              : walk.take(a_.tile_map, item, item.head);
      step.partial |=
          a_.changes_every_tile || (p_.draft_mask && step.first + kWideKeys > kv_split.sequence.offset);
      last = __any_sync(sm90::kAllLanes, step.last);
      const bool whole =
          kWholeBoxes && __any_sync(sm90::kAllLanes, own.covers(step.first, step.first + kWideKeys));
      const Place place = finder.locate(step.first + (whole ? 0 : own_row()), entry);
      entry = finder.entry_of(step.first + kWideKeys + own_row());
      // A warp may have run ahead of the chunks that are not its own.
      if (kWholeBoxes && !whole) sync_loader();
#pragma unroll 1
      for (int operand = 0; operand < (p_.values_in_keys ? 1 : 2); ++operand) {
        const WideSource& source = a_.sources[operand];
        auto begin = [&, absent = __ballot_sync(sm90::kAllLanes, !place.slot.valid),
                      spoiled = __ballot_sync(sm90::kAllLanes, place.spoils)] {
          shared_.chunk_pipes[0].acquire(at_);
          if (operand == 0) describe(step, absent, spoiled);
        };
        if (whole) {
          load_whole(operand, step, place.slot, kv_head);
        } else if (kFullRows) {
          gather_full_rows(row_of<uint16_t>(source, place.slot, kv_head), source.format.features, begin);
        } else if (kGeneral && p_.has_fp8_keys()) {
          begin();
          const Slot ahead = finder.locate(step.first + kWideKeys + own_row(), entry).slot;
          load_float8(source, row_of<uint8_t>(source, place.slot, kv_head),
                      row_of<uint8_t>(source, ahead, kv_head));
        } else if (kGeneral && source.map && lie_together(place.slot)) {
          load_boxes(source, place.slot, kv_head, begin);
        } else {
          gather(source, row_of<uint16_t>(source, place.slot, kv_head), begin);
        }
        at_.advance();
        // A buffer for keys is free sooner than the one for queries.
        if (first && operand == 0 && loads_queries()) load_queries(kv_split);
      }
    }
  }

  static TWINATTN_DEVICE bool lie_together(Slot slot) {
    const int page = sm90::uniform(slot.page), token = sm90::uniform(slot.token) + sm90::lane_index() % 16;
    return __all_sync(sm90::kAllLanes, slot.valid && slot.page == page && slot.token == token);
  }

  TWINATTN_DEVICE void describe(Step step, uint16_t absent, uint16_t spoiled) {
    WideStep& described = shared_.steps[steps_ % 2];
    static_cast<Step&>(described) = step;
    described.absent.set_sixteen(warp_, absent);
    described.spoiled.set_sixteen(warp_, spoiled);
  }

  template <class Stored>
  static TWINATTN_DEVICE const Stored* row_of(const WideSource& source, Slot slot, int kv_head) {
    return slot.valid ? source.rows.row<Stored>(slot.page, slot.token, kv_head) : nullptr;
  }

  // Calls use(tile, chunk) for the halves, and for the tail if there are features for it.
  template <int kUnroll = 1, class Use>
  static TWINATTN_DEVICE void for_chunks(typename Block::Buffer& buffer, int features, Use use) {
#pragma unroll kUnroll
    for (int chunk = 0; chunk < 2; ++chunk) use(buffer.halves[chunk], chunk);
    if (features > kWideValueSize) use(buffer.tail, 2);
  }

  template <class Tile, class Stored>
  TWINATTN_DEVICE void gather_chunk(Tile& tile, int chunk, const Stored* row, RowFormat format) const {
    format.features -= chunk * kChunkColumns;
    gather_rows<16>(tile, first_row(), row ? row + chunk * kChunkColumns * format.stride : nullptr, 0,
                    format);
  }

  static TWINATTN_DEVICE void announce_gathered(sm90::Barrier& loaded) {
    loaded.expect_copies();
    loaded.arrive_warp();
  }

  TWINATTN_DEVICE sm90::Coordinates box_of_queries(const KvSplit& kv_split) const {
    return a_.queries.at(kv_split.b, kv_split.sequence.q_start + kv_split.query(p_, 0),
                         kv_split.kv_head * p_.group, 0);
  }

  // A box may hold rows past the KV split's. Nothing comes of them.
  TWINATTN_DEVICE void load_queries(const KvSplit& kv_split) {
    const int features = round_up(p_.head_size, 8);
    if (a_.queries) {
      const sm90::Coordinates from = box_of_queries(kv_split);
      sm90::Barrier& loaded = shared_.q_pipe.acquire({0, kv_splits_ % 2});
      __syncwarp();
      if (sm90::elect_one()) {
        loaded.arrive_expecting(a_.query_rows * sizeof(uint16_t) *
                                (has_tail(p_) ? kWideHeadSize : kWideValueSize));
        for_chunks<2>(shared_.q, features, [&](auto& tile, int chunk) {
          a_.queries.load(tile, 0, from.moved(chunk * kChunkColumns), loaded, sm90::evict_first());
        });
      }
      return __syncwarp();
    }
    const uint16_t* query = p_.q.row<uint16_t>(
        kv_split.b, kv_split.sequence.q_start + kv_split.query(p_, own_row()), kv_split.head(p_, own_row()));
    sm90::Barrier& loaded = shared_.q_pipe.acquire({0, kv_splits_ % 2});
    for_chunks(shared_.q, features, [&](auto& tile, int chunk) {
      gather_chunk(tile, chunk, own_row() < kv_split.rows ? query : nullptr, {features, true, 1});
    });
    announce_gathered(loaded);
  }

  // The warp arrives for all four. A bad page gives a box that is out of bounds, and so zeros.
  TWINATTN_DEVICE void load_whole(int operand, Step step, Slot slot, int kv_head) {
    const WideSource& source = a_.sources[operand];
    const sm90::Coordinates from = source.map.at(sm90::uniform(slot.page), kv_head,
                                                 sm90::uniform(slot.valid ? slot.token : -kWideKeys), 0);
    const uint64_t hint = policy();
    auto load_chunk = [&](auto& tile, int chunk) {
      using Tile = std::remove_reference_t<decltype(tile)>;
      sm90::Barrier& loaded = shared_.chunk_pipes[chunk].acquire(at_);
      __syncwarp();
      if (sm90::elect_one()) {
        loaded.arrive_expecting(Tile::kBytes);
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          load_box(tile.panel(panel), source.map.map,
                   from.moved(chunk * kChunkColumns + panel * Tile::kPanelWidth), loaded, hint, panel,
                   a_.paired);
        }
        if (warp_ == 0) shared_.steps[steps_ % 2] = {step, {}, {{!slot.valid, 0}}};
        for (int other = 1; other < kWarps; ++other) loaded.arrive();
      }
      __syncwarp();
    };
    auto& buffer = shared_.buffers[at_.stage];
    if (warp_ / 2 == operand) load_chunk(buffer.halves[warp_ % 2], warp_ % 2);
    if (source.format.features > kWideValueSize && warp_ == (p_.values_in_keys ? 2 : 1))
      load_chunk(buffer.tail, 2);
  }

  // These three call begin() when only the wait for the first chunk is left.
  template <class Begin>
  TWINATTN_DEVICE void load_boxes(const WideSource& source, Slot slot, int kv_head, Begin begin) {
    const sm90::Coordinates from =
        source.map.at(sm90::uniform(slot.page), kv_head, sm90::uniform(slot.token), 0);
    const uint64_t hint = policy();
    const int row = first_row();
    begin();
    for_chunks<2>(shared_.buffers[at_.stage], source.format.features, [&](auto& tile, int chunk) {
      using Tile = std::remove_reference_t<decltype(tile)>;
      if (chunk > 0) shared_.chunk_pipes[chunk].acquire(at_);
      sm90::Barrier& loaded = shared_.chunk_pipes[chunk].full[at_.stage];
      __syncwarp();
      if (sm90::elect_one()) {
        loaded.arrive_expecting(Tile::kBytes / kWarps);
        source.map.load(tile, row, from.moved(chunk * kChunkColumns), loaded, hint);
      }
      __syncwarp();
    });
  }

  template <class Begin>
  TWINATTN_DEVICE void gather(const WideSource& source, const uint16_t* row, Begin begin) {
    const RowFormat& format = source.format;
    begin();
    for_chunks(shared_.buffers[at_.stage], format.features, [&](auto& tile, int chunk) {
      sm90::Barrier& loaded = shared_.chunk_pipes[chunk].acquire(at_);
      gather_chunk(tile, chunk, row, format);
      announce_gathered(loaded);
    });
  }

  // Rows that fill their chunks take one instruction a copy, since a buffer's panels lie end to end. Eight
  // lanes share a row.
  template <class Begin>
  TWINATTN_DEVICE void gather_full_rows(const uint16_t* own, int features, Begin begin) {
    using Half = typename Block::Half;
    auto& buffer = shared_.buffers[at_.stage];
    const int lane = sm90::lane_index(), first = first_row();
    const uint16_t* from[4];
    uint32_t to[4];
    bool present[4];
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = 4 * pass + lane / 8;
      const uintptr_t bits = __shfl_sync(sm90::kAllLanes, reinterpret_cast<uintptr_t>(own), row);
      present[pass] = bits != 0;
      from[pass] = reinterpret_cast<const uint16_t*>(bits) + lane % 8 * 8;
      to[pass] = buffer.halves[0].address(first + row, lane % 8 * 8);
    }
    begin();
    for_chunks<2>(buffer, features, [&](auto& tile, int chunk) {
      if (chunk > 0) shared_.chunk_pipes[chunk].acquire(at_);
#pragma unroll
      for (int panel = chunk * Half::kPanels; panel < chunk * Half::kPanels + tile.kPanels; ++panel) {
#pragma unroll
        for (int pass = 0; pass < 4; ++pass)
          sm90::copy_or_zero(to[pass] + panel * Half::kPanelBytes, from[pass] + panel * Half::kPanelWidth,
                             present[pass]);
      }
      announce_gathered(shared_.chunk_pipes[chunk].full[at_.stage]);
    });
  }

  // The warp waits for these copies itself, so it brings the row that it needs next into L2 meanwhile.
  TWINATTN_DEVICE void load_float8(const WideSource& source, const uint8_t* row, const uint8_t* next_row) {
    constexpr int kLineBytes = 128;
    auto& buffer = shared_.buffers[at_.stage];
    for_chunks(buffer, source.format.features, [&](auto& tile, int chunk) {
      shared_.chunk_pipes[chunk].acquire(at_);
      gather_chunk(tile, chunk, row, source.format);
    });
    if (next_row && source.format.vectorized) {
      for (int byte = sm90::lane_index() / 16 * kLineBytes; byte < source.format.features;
           byte += 2 * kLineBytes)
        sm90::prefetch_line(next_row + byte);
    }
    gpu::sm80::cp_async_wait_all();
    for_chunks(buffer, source.format.features, [&](auto& tile, int chunk) {
      widen_rows<16>(tile, first_row());
      shared_.chunk_pipes[chunk].full[at_.stage].arrive_warp();
    });
  }

  const WideArguments& a_;
  const Params& p_;
  Block& shared_;
  const int warp_;
  sm90::Cursor<2> at_;
  uint32_t kv_splits_ = 0, steps_ = 0;
};

}  // namespace twinattn::attention::hopper
