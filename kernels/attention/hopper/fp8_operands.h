#pragma once

#include "kernels/attention/fp8/job.h"
#include "kernels/gpu/sm90/tile.h"

// q, k and v as the E4M3 products read them.
namespace twinattn::attention::hopper {

// wgmma cannot transpose bytes, so a tile of values has a row for each feature.
template <int kWidth>
using Fp8ValueTile = sm90::Tile<sm90::Float8, kWidth, fp8::kBlockTokens>;

struct Fp8Operands {
  int width;  // of the kernel, for both head sizes
  Rows q, k;
  int head_size;
  // Whole tiles as shared memory holds them: one for each slot and KV head, and then one of zeros.
  uint8_t* v;
  fp8::Blocks blocks;
  // Absent with float8 inputs. The keys and the values have one for each slot and KV head.
  Rows q_scales;
  float *k_scales, *v_scales;

  TWINATTN_HOST_DEVICE uint8_t* values(int64_t block) const { return v + block * width * fp8::kBlockTokens; }
};

// Takes scratch, and launches the pass that fills it. sm90::Float8 q and k stay where they are, if TMA can
// read them.
Fp8Operands make_fp8_operands(const fp8::Job& job, Context& context);

}  // namespace twinattn::attention::hopper
