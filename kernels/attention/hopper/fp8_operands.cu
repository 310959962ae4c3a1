#include "kernels/attention/fp8/gpu_team.h"
#include "kernels/attention/gpu/staging.h"
#include "kernels/attention/hopper/fp8_operands.h"

namespace twinattn::attention::hopper {
namespace {

using fp8::GpuTeam;
using fp8::kBlockTokens;
using fp8::Operand;

// A block's rows in shared memory, with zeros for all that is not real. Rows read one at a time would leave
// the memory idle, and the keys and values are read twice.
template <class Bits, int kWidth>
class StagedBlock {
  static constexpr int kPieceFeatures = sizeof(uint4) / sizeof(Bits), kRowPieces = kWidth / kPieceFeatures;
  static constexpr int kHeldPieces = GpuTeam::kHeld / kPieceFeatures;
  using Words = gpu::Pack<uint32_t, 4 * kHeldPieces>;
  using Pieces = gpu::Pack<uint4, kHeldPieces>;

 public:
  static constexpr int kBytes = kBlockTokens * kWidth * sizeof(Bits);

  TWINATTN_DEVICE StagedBlock(const GpuTeam& team, const fp8::Source& source, bool is_vectorized,
                              const fp8::TokenBlock& block, int head) {
    const int64_t first = source.rows.offset(block.b, block.token, head), stride = source.rows.token_stride;
    if (is_vectorized) {
      constexpr int kRowsAtOnce = GpuTeam::kThreads / kRowPieces;
      const int row = threadIdx.x / kRowPieces, feature = threadIdx.x % kRowPieces * kPieceFeatures;
      const Bits* from = static_cast<const Bits*>(source.rows.data) + first + row * stride + feature;
      const uint32_t to = sm90::shared_address(piece(threadIdx.x));
#pragma unroll
      for (int turn = 0; turn < kBlockTokens / kRowsAtOnce; ++turn, from += kRowsAtOnce * stride) {
        sm90::copy_or_zero(to + turn * GpuTeam::kThreads * sizeof(uint4), from,
                           feature < source.features && block.holds(row + turn * kRowsAtOnce));
      }
      gpu::sm80::cp_async_wait_all();
    } else {
#pragma unroll 1
      for (int row = team.own_row(); row < kBlockTokens; row += team.rows()) {
        const auto pieces = gpu::bit_cast<Pieces>(
            team.load_words<Bits>(source.rows, first + row * stride, block.holds(row) ? source.features : 0));
        for (int e = 0; e < kHeldPieces; ++e) *own_piece(team, row, e) = pieces.at[e];
      }
    }
    __syncthreads();
  }

  // The thread's share of one of its rows.
  TWINATTN_DEVICE Words words(const GpuTeam& team, int row) const {
    Pieces pieces;
    for (int e = 0; e < kHeldPieces; ++e) pieces.at[e] = *own_piece(team, row, e);
    return gpu::bit_cast<Words>(pieces);
  }

 private:
  // Swizzled, so that threads that hold two pieces each read from all banks.
  static TWINATTN_DEVICE uint4* piece(uint32_t index) {
    return reinterpret_cast<uint4*>(sm90::aligned_shared()) + (index ^ index / 8 % kHeldPieces);
  }
  static TWINATTN_DEVICE uint4* own_piece(const GpuTeam& team, int row, int e) {
    return piece(threadIdx.x * kHeldPieces + e) + (row - team.own_row()) * kRowPieces;
  }
};

// Turns a block of values. Each 16 keys are reordered as sm90::pack() orders their weights.
template <int kWidth>
class ValueTurner {
  using Tile = Fp8ValueTile<kWidth>;
  static constexpr int kGroup = 16, kGroups = kBlockTokens / kGroup;

 public:
  // It takes a byte for each value, and for each key.
  TWINATTN_DEVICE explicit ValueTurner(uint8_t* memory) : memory_(memory) {}

  TWINATTN_DEVICE void put(int key, int feature, uint4 bytes) const {
    *reinterpret_cast<uint4*>(at(key, feature)) = bytes;
  }

  TWINATTN_DEVICE void write(uint8_t* tile) const {
    __syncthreads();
    const int first_key = threadIdx.x % kGroups * kGroup;
    for (int feature = threadIdx.x / kGroups * 4; feature < kWidth;
         feature += GpuTeam::kThreads / kGroups * 4) {
      uint32_t turned[4][4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        uint32_t of_key[4];
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          of_key[e] =
              *reinterpret_cast<const uint32_t*>(at(first_key + sm90::packed_column(4 * word + e), feature));
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint32_t interleave = half ? 0x7362 : 0x5140;
          const uint32_t low = __byte_perm(of_key[0], of_key[1], interleave),
                         high = __byte_perm(of_key[2], of_key[3], interleave);
          turned[2 * half][word] = __byte_perm(low, high, 0x5410);
          turned[2 * half + 1][word] = __byte_perm(low, high, 0x7632);
        }
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        *reinterpret_cast<uint4*>(tile + Tile::offset(feature + e, first_key)) = {turned[e][0], turned[e][1],
                                                                                  turned[e][2], turned[e][3]};
      }
    }
  }

 private:
  // Each group starts in banks of its own.
  TWINATTN_DEVICE uint8_t* at(int key, int feature) const {
    return memory_ + key * kWidth + key / kGroup * 16 + feature;
  }

  uint8_t* memory_;
};

template <bool kQuantizes>
struct WriteOperands {
  using Bits = std::conditional_t<kQuantizes, uint16_t, uint8_t>;

  fp8::Job job;
  Fp8Operands to;
  int64_t skipped_tasks;
  bool is_vectorized[3];  // for each operand

  void launch(Context& context) {
    for (const Operand operand : {Operand::q, Operand::k, Operand::v}) {
      const fp8::Source source = job.source(operand);
      is_vectorized[int(operand)] = gpu_steps::is_vectorized(source.rows, source.features, sizeof(Bits));
    }
    fp8::launch_pass<4>(*this, job.p.dtype, context, kBlockTokens * (to.width * (sizeof(Bits) + 1) + 1));
  }

  TWINATTN_HOST_DEVICE int64_t tasks() const {
    return job.tasks(Operand::q) + 2 * job.tasks(Operand::k) + 1 - skipped_tasks;
  }

  // The pass is bound by its instructions, unless the operand and the width are constants.
  TWINATTN_DEVICE void run(GpuTeam team, int64_t task) const {
    task += skipped_tasks;
    const Operand operand = job.operand_of(task);
    const int heads = job.source(operand).heads, head = uint32_t(task) % heads;
    const fp8::TokenBlock block = job.blocks(operand).at(job.p, uint32_t(task) / heads);
    if (block.end == 0 && task < job.tasks(operand)) return;
    const int width = operand == Operand::v ? to.width : job.width;
    if (width == 64) write<64>(team, operand, task, block, head);
    if (width == 128) write<128>(team, operand, task, block, head);
    if (width == 256) write<256>(team, operand, task, block, head);
  }

  template <int kWidth>
  TWINATTN_DEVICE void write(GpuTeam team, Operand operand, int64_t task, const fp8::TokenBlock& block,
                             int head) const {
    if (operand == Operand::q) write<kWidth, Operand::q>(team, task, block, head);
    if (operand == Operand::k) write<kWidth, Operand::k>(team, task, block, head);
    if (operand == Operand::v) write<kWidth, Operand::v>(team, task, block, head);
  }

  template <int kWidth, Operand kOperand>
  TWINATTN_DEVICE void write(GpuTeam team, int64_t task, const fp8::TokenBlock& block, int head) const {
    constexpr bool kOfValues = kOperand == Operand::v;
    team.width = kWidth;
    const int rows = kOfValues ? kBlockTokens : block.end;
    const StagedBlock<Bits, kWidth> staged(team, job.source(kOperand), is_vectorized[int(kOperand)], block,
                                           head);
    const ValueTurner<kWidth> turner(sm90::aligned_shared() + staged.kBytes);
    const Rows& copy = kOperand == Operand::q ? to.q : to.k;
    uint8_t* const first = copy.row<uint8_t>(block.b, block.token, head) + team.first_feature();
    auto put = [&](int row, uint4 bytes) {
      if (kOfValues) return turner.put(row, team.first_feature(), bytes);
      if (row < rows) *reinterpret_cast<uint4*>(first + row * copy.token_stride) = bytes;
    };
    if constexpr (kQuantizes) {
      auto read = [&](int row, float* x) { team.unpack(x, staged.words(team, row)); };
      fp8::quantize_block(
          team, job, kOperand, block, head, rows, read, [&](int row, const float* x, float scale) {
            auto word = [&](int e) { return sm90::to_float8_word(x[e], x[e + 1], x[e + 2], x[e + 3]); };
            put(row, {word(0), word(4), word(8), word(12)});
            if (team.first_feature() != 0 || row >= block.end) return;
            if (kOperand == Operand::q) {
              *to.q_scales.row<float>(block.b, block.token + row, head) = scale;
            } else if (row == 0) {
              (kOfValues ? to.v_scales : to.k_scales)[task] = scale;
            }
          });
    } else {
      fp8::for_each_row(team, rows,
                        [&](int row) { put(row, gpu::bit_cast<uint4>(staged.words(team, row))); });
    }
    if (kOfValues) turner.write(to.values(task));
  }
};

}  // namespace

Fp8Operands make_fp8_operands(const fp8::Job& job, Context& context) {
  const Params& p = job.p;
  const int64_t key_blocks = job.tasks(Operand::k);
  Fp8Operands to{fp8::width_of(greater(p.head_size, p.value_size)), p.q, p.k, p.head_size, nullptr, job.keys};
  to.v = context.scratch<uint8_t>((key_blocks + 1) * to.width * kBlockTokens);
  auto readable = [&](const Rows& rows, int tokens) {
    return gpu_steps::is_vectorized(rows, p.head_size, 1) && (rows.token_stride > 0 || tokens <= 1);
  };
  const bool in_place = !p.quantizes && readable(p.q, p.q_tokens) && readable(p.k, p.kv_tokens);
  if (!in_place) {
    to.head_size = job.width;
    to.q = fp8::scratch_rows(p, Operand::q, job.width, 1, context);
    to.k = fp8::scratch_rows(p, Operand::k, job.width, 1, context);
  }
  if (p.quantizes) {
    to.q_scales = fp8::scratch_rows(p, Operand::q, 1, sizeof(float), context);
    to.k_scales = context.scratch<float>(key_blocks);
    to.v_scales = context.scratch<float>(key_blocks);
    WriteOperands<true>{job, to, 0}.launch(context);
  } else {
    const int64_t skipped = in_place ? job.tasks(Operand::q) + key_blocks : 0;
    WriteOperands<false>{job, to, skipped}.launch(context);
  }
  return to;
}

}  // namespace twinattn::attention::hopper
