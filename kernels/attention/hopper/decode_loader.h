#pragma once

#include "kernels/attention/gpu/cache_split.h"
#include "kernels/attention/hopper/gathered_rows.h"
#include "kernels/attention/hopper/matrix_map.h"
#include "kernels/attention/hopper/scores.h"
#include "kernels/gpu/sm80.h"

// The producer of the decoding kernel. Each of its four warps brings in a quarter of every tile: with TMA
// when each 16 rows lie together in one page, and otherwise row by row, since a page may be a single token.
namespace twinattn::attention::hopper {

inline constexpr int kDecodeKeys = 64, kDecodeThreads = 2 * sm90::kWarpgroupThreads;
inline constexpr int kLoaderBarrier = 1, kReaderBarrier = 2;

struct DecodeArguments {
  MatrixMap k, v;
  Params p;
  CacheSplit split;
  RowFormat q_format, k_format, v_format;
  bool read_once;  // so that it need not stay in L2, which reads 5% faster
};

// The general kind has every feature of `attention`, where the plain one has those of a cache but for ALiBi.
// The kind for FP8 caches has all of a cache's, and converts the keys and values in the reader's registers.
// Its products are in float16 whatever q's type, since E4M3 becomes that in one instruction.
template <class T, int kHeadSize, int kRowCount, int kStageCount, bool kIsGeneral, bool kIsFloat8 = false,
          int kKeyCount = kDecodeKeys>
struct DecodeBlock {
  using Element = T;
  using Stored = std::conditional_t<kIsFloat8, uint8_t, uint16_t>;
  static constexpr bool kGeneral = kIsGeneral, kFloat8 = kIsFloat8;
  static constexpr int kRows = kRowCount, kKeys = kKeyCount, kStages = kStageCount;
  static constexpr bool kDividesKeys = kRows == 16;  // among the reader's warps
  static_assert(kStages >= 2, "two tiles are loaded before their queries");
  static_assert(!kFloat8 || kDividesKeys, "wgmma would read the keys from shared memory");
  using Tile = sm90::Tile<std::conditional_t<kFloat8, Stored, T>, kKeys, kHeadSize>;
  using Walk = CacheWalk<sm90::kWarpgroupThreads, kRows, kKeys, !kGeneral>;

  sm90::Tile<T, kRows, kHeadSize> q;
  Tile k[kStages], v[kStages];
  sm90::Pipe<1> q_pipe;
  sm90::Pipe<kStages> pipe;
  uint32_t bad_pages[kStages];  // a byte for each warp
  KvSplit kv_splits[2];         // they come with q, by its parity; one with no rows is the end
  typename Walk::Scratch walk;
  RowPart<kDividesKeys ? kHeadSize : 2> parts[kDividesKeys ? kRows : 1][4];  // by row and warp
};

template <class Block>
class DecodeLoader {
  // A warp's lanes stand for its keys of one tile, or of two in a row.
  static constexpr int kKeys = Block::kKeys, kWarpKeys = kKeys / 4, kTilesAtOnce = 32 / kWarpKeys;

 public:
  TWINATTN_DEVICE DecodeLoader(const DecodeArguments& a, Block& shared, int warp)
      : a_(a), p_(a.p), shared_(shared), warp_(warp) {}

  TWINATTN_DEVICE void load(const KvSplit& kv_split) {
    const int own = own_key();
    const int end = sm90::uniform(kv_split.keys.end);
    const int begin = sm90::uniform(kv_split.keys.begin);
    PageEntry ahead = guess_.entry;
    if (!Block::kDividesKeys || guess_.b != kv_split.b || guess_.keys.begin != begin ||
        guess_.keys.end != end)
      ahead = look_up(kv_split.b, end, begin + own);
    guess_.b = -1;
    for (int first = begin; first == begin || first < end; first += kTilesAtOnce * kKeys) {
      const int key = first + own;
      const Slot slot = key >= end ? Slot{0, 0, false}
                        : p_.page_table
                            ? slot_in_page(p_, ahead.page(), key)
                            : Slot{kv_split.b, (Block::kGeneral ? kv_split.sequence.k_start : 0) + key, true};
      ahead = look_up(kv_split.b, end, key + kTilesAtOnce * kKeys);
#pragma unroll 1
      for (int tile = 0; tile < kTilesAtOnce && first + tile * kKeys < end; ++tile)
        load_tile(kv_split.kv_head, slot, end - key, kWarpKeys * tile);
      // The cache goes first, as it comes from further away.
      if (first == begin) load_queries(kv_split);
    }
  }

  // Brings the first 64 KB of a KV split into L2, 16 keys for each lane. More would hold up the real loads.
  // The KV split may be wrong, and the cache may still be written: L2 stays coherent.
  TWINATTN_DEVICE void prefetch(const KvSplit& kv_split) {
    constexpr int kRuns = 64 * 1024 / (2 * Block::Tile::kBytes) * kKeys / kDecodeKeys;
    guess_ = {kv_split.b, kv_split.keys};
    const int key = kv_split.keys.begin + 16 * warp_ + sm90::lane_index() * kDecodeKeys;
    if (!a_.k || !a_.v || sm90::lane_index() >= kRuns || key >= kv_split.keys.end) return;
    const Slot slot = slot_of(p_, kv_split.b, (Block::kGeneral ? kv_split.sequence.k_start : 0) + key);
    if (!slot.valid) return;
    a_.k.prefetch<typename Block::Tile>(a_.k.at(slot.page, kv_split.kv_head, slot.token, 0));
    a_.v.prefetch<typename Block::Tile>(a_.v.at(slot.page, kv_split.kv_head, slot.token, 0));
  }

  // Starts to read the prefetched KV split's page numbers anew, which load() needs if the guess was right.
  TWINATTN_DEVICE void look_up_guess() {
    guess_.entry = look_up(guess_.b, guess_.keys.end, guess_.keys.begin + own_key());
  }

  TWINATTN_DEVICE void finish() {
    sm90::Barrier& loaded = shared_.q_pipe.acquire(q_at_);
    if (threadIdx.x == 0) shared_.kv_splits[q_at_.parity].rows = 0;
    loaded.arrive_warp();
    gpu::sm80::cp_async_wait_all();
  }

 private:
  // Left in halves, because widening it would wait for the load.
  struct PageEntry {
    uint32_t low, high;

    TWINATTN_DEVICE int64_t page() const { return int64_t(uint64_t(high) << 32 | low); }
  };

  struct Guess {
    int b = -1;
    Range keys{};
    PageEntry entry{};
  };

  TWINATTN_DEVICE int own_key() const {
    return kWarpKeys * warp_ + sm90::lane_index() % kWarpKeys + sm90::lane_index() / kWarpKeys * kKeys;
  }

  TWINATTN_DEVICE PageEntry look_up(int b, int end, int key) const {
    const Integers& table = p_.page_table;
    PageEntry entry{};
    if (table && key < end) {
      const int64_t index = b * table.row_stride + key / p_.page_size * table.column_stride;
      const uint32_t* words = static_cast<const uint32_t*>(table.data) + (table.wide ? 2 * index : index);
      entry.low = words[0];
      if (table.wide) entry.high = words[1];
    }
    return entry;
  }

  static TWINATTN_DEVICE void announce_gathered(sm90::Barrier& loaded) {
    loaded.expect_copies();
    loaded.arrive_warp();
  }

  TWINATTN_DEVICE void load_queries(const KvSplit& kv_split) {
    const int own = 16 * warp_ + sm90::lane_index() % 16;
    const uint16_t* query = p_.q.row<uint16_t>(
        kv_split.b, kv_split.sequence.q_start + kv_split.query(p_, own), kv_split.head(p_, own));
    sm90::Barrier& loaded = shared_.q_pipe.acquire(q_at_);
    if (threadIdx.x == 0) shared_.kv_splits[q_at_.parity] = kv_split;
    if (16 * warp_ < Block::kRows)
      gather_rows<16>(shared_.q, 16 * warp_, own < kv_split.rows ? query : nullptr, 0, a_.q_format);
    announce_gathered(loaded);
    q_at_.advance();
  }

  // `keys_left` counts from the lane's own key.
  TWINATTN_DEVICE void load_tile(int kv_head, Slot slot, int keys_left, int first_lane) {
    constexpr int kBoxes = kWarpKeys / 16;
    constexpr uint32_t kOwnLanes = ~0u >> (32 - kWarpKeys), kFirstLanes = kOwnLanes & 0x10001;
    auto where = [&](bool holds) { return __ballot_sync(sm90::kAllLanes, holds) >> first_lane; };
    const uint32_t whole =
        where(slot.valid && keys_left >= 16 && (!p_.page_table || slot.token + 16 <= p_.page_size));
    const bool together = (whole & kFirstLanes) == kFirstLanes;
    const bool bad_page = where(!slot.valid && keys_left > 0) & kOwnLanes;
    int pages[kBoxes], tokens[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      pages[box] = __shfl_sync(sm90::kAllLanes, int(slot.page), first_lane + 16 * box);
      tokens[box] = __shfl_sync(sm90::kAllLanes, slot.token, first_lane + 16 * box);
    }
    auto &k = shared_.k[at_.stage], &v = shared_.v[at_.stage];
    sm90::Barrier& loaded = shared_.pipe.acquire(at_);
    if (sm90::elect_one()) reinterpret_cast<uint8_t*>(&shared_.bad_pages[at_.stage])[warp_] = bad_page;
    at_.advance();

    if (together && a_.k && a_.v) {
      if (sm90::elect_one()) {
        const uint64_t policy = a_.read_once ? sm90::evict_first() : sm90::evict_normally();
        loaded.arrive_expecting(2 * Block::Tile::kBytes / 4);
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          const int row = kWarpKeys * warp_ + 16 * box;
          a_.k.load(k, row, a_.k.at(pages[box], kv_head, tokens[box], 0), loaded, policy);
          a_.v.load(v, row, a_.v.at(pages[box], kv_head, tokens[box], 0), loaded, policy);
        }
      }
      return;
    }
    auto row = [&](const Rows& cache) {
      return slot.valid ? cache.row<typename Block::Stored>(slot.page, slot.token, kv_head) : nullptr;
    };
    gather_rows<kWarpKeys>(k, kWarpKeys * warp_, row(p_.k), first_lane, a_.k_format);
    gather_rows<kWarpKeys>(v, kWarpKeys * warp_, row(p_.v), first_lane, a_.v_format);
    announce_gathered(loaded);
  }

  const DecodeArguments& a_;
  const Params& p_;
  Block& shared_;
  const int warp_;
  Guess guess_;
  sm90::Cursor<1> q_at_;
  sm90::Cursor<Block::kStages> at_;
};

}  // namespace twinattn::attention::hopper
