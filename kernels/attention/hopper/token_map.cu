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

  TokenMap result;
  // An axis cannot be empty. Every row of an empty tensor's ragged map is out of bounds.
  result.tokens = std::max(tokens, 1);
  result.ragged = is_ragged(p) || tokens == 0;
  result.one_head = rows.head_stride == 0 || tokens == 0;
  result.one_batch = rows.batch_stride == 0 || tokens == 0 || p.batch == 0;

  auto bytes = [&](int64_t stride) { return cuuint64_t(stride && tokens ? 2 * stride : 16); };
  const cuuint64_t sizes[] = {
      cuuint64_t(features), cuuint64_t(result.tokens), cuuint64_t(result.one_head ? 1 : heads),
      cuuint64_t(result.one_batch ? 1 : p.batch), cuuint64_t(result.ragged ? tokens + 1 : 1)};
  const cuuint64_t strides[] = {bytes(rows.token_stride), bytes(rows.head_stride), bytes(rows.batch_stride),
                                bytes(rows.token_stride)};
  const cuuint32_t box[] = {cuuint32_t(panel_width), cuuint32_t(tile_rows), 1, 1, 1},
                   steps[] = {1, 1, 1, 1, 1};
  const uintptr_t first = tokens ? reinterpret_cast<uintptr_t>(rows.data) : 256;
  const uintptr_t base = first - (result.ragged ? result.tokens * strides[0] : 0);

  const CUresult status =
      encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, reinterpret_cast<void*>(base), sizes, strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             panel_width == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(Fault::runtime, "the copy engine refused a tensor with strides (", rows.batch_stride, ", ",
         rows.token_stride, ", ", rows.head_stride, "): driver error ", int(status));
  }
  return result;
}

}  // namespace twinattn::attention::hopper
