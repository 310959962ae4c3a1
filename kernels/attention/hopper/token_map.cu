#include "kernels/attention/hopper/token_map.h"

#include <algorithm>

namespace twinattn::attention::hopper {
namespace {

// Found at run time, so that the module loads where there is no driver.
auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  gpu::check(
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found),
      "looking up cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess)
    fail(Fault::runtime, "the NVIDIA driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TokenMap make_token_map(const Params& p, Axis axis, const Rows& rows, int features, int tile_rows,
                        int panel_width) {
  static const auto encode = find_encoder();
  const int tokens = axis == Axis::queries ? p.q_tokens : p.kv_tokens;
  const int heads = axis == Axis::queries ? p.heads : p.kv_heads;

  // An axis cannot be empty. An empty tensor borrows the other side's memory, and all its rows are out of
  // bounds.
  void* const base = tokens ? rows.data : axis == Axis::queries ? p.k.data : p.q.data;
  auto units = [&](int64_t stride) { return tokens ? stride / 8 : 0; };
  TokenMap result{{},
                  units(rows.batch_stride),
                  std::max<int64_t>(units(rows.token_stride), 1),
                  units(rows.head_stride),
                  std::max(tokens, 1)};
  // Only a ragged map can broadcast.
  result.ragged = is_ragged(p) || tokens == 0 || (result.head_stride == 0 && heads > 1) ||
                  (result.batch_stride == 0 && p.batch > 1);

  constexpr int64_t kDigit = int64_t{1} << TokenMap::kDigitBits;
  auto bytes = [](int64_t units) { return cuuint64_t(16 * std::max<int64_t>(units, 1)); };
  const cuuint64_t sizes[] = {cuuint64_t(features), cuuint64_t(result.tokens),
                              cuuint64_t(result.ragged ? kDigit : heads),
                              cuuint64_t(result.ragged ? kDigit : std::max(p.batch, 1))};
  const cuuint64_t strides[] = {bytes(result.token_stride), bytes(result.ragged ? 1 : result.head_stride),
                                bytes(result.ragged ? kDigit : result.batch_stride)};
  const cuuint32_t box[] = {cuuint32_t(panel_width), cuuint32_t(tile_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  const CUresult status = encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, base, sizes, strides, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 panel_width == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(Fault::runtime, "the copy engine refused a tensor with strides (", rows.batch_stride, ", ",
         rows.token_stride, ", ", rows.head_stride, "): driver error ", int(status));
  }
  return result;
}

}  // namespace twinattn::attention::hopper
