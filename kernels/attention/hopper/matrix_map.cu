#include "kernels/attention/hopper/matrix_map.h"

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

CUresult encode_map(CUtensorMap& map, const MatrixStack& stack, int rows, int panel_width) {
  static const auto encode = find_encoder();
  cuuint64_t sizes[4], bytes[4];
  for (int axis = 0; axis < 4; ++axis) {
    sizes[axis] = stack.sizes[axis];
    bytes[axis] = std::max<int64_t>(2 * stack.strides[axis], 16);
  }
  const cuuint32_t box[] = {cuuint32_t(panel_width), cuuint32_t(rows), 1, 1}, steps[] = {1, 1, 1, 1};
  return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, stack.data, sizes, bytes + 1, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                panel_width == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

MatrixMap make_matrix_map(MatrixStack stack, int rows, int panel_width) {
  MatrixMap result{{}, stack.strides[2] != 0, stack.strides[3] != 0, false};
  if (stack.strides[0] != 1 || stack.strides[1] == 0 || reinterpret_cast<uintptr_t>(stack.data) % 16 != 0)
    return result;
  for (int axis = 0; axis < 4; ++axis) {
    if (stack.sizes[axis] == 0 || stack.strides[axis] < 0 || (axis > 0 && stack.strides[axis] % 8 != 0))
      return result;
    if (stack.strides[axis] == 0) stack.sizes[axis] = 1;
  }
  result.present = encode_map(result.map, stack, rows, panel_width) == CUDA_SUCCESS;
  return result;
}

}  // namespace twinattn::attention::hopper
