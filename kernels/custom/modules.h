#pragma once

#include <string>

#include "kernels/gpu/vendor.h"

#if !TWINATTN_AMD
#include <cuda.h>
#endif

// Machine code that is loaded at run time, on either vendor's GPU.
namespace twinattn::custom {

// A rank-4 tensor and the box that the copy engine moves, innermost axis first. Strides count bytes.
struct MapShape {
  uint32_t element_bytes, swizzle;
  uint64_t sizes[4], strides[3];
  uint32_t box[4];
};

#if TWINATTN_AMD

using Function = hipFunction_t;

inline Function load_function(const std::string& binary, const std::string& name, int) {
  hipModule_t module;
  Function function;
  gpu::check(hipModuleLoadData(&module, binary.data()), "loading a Triton kernel");
  gpu::check(hipModuleGetFunction(&function, module, name.c_str()), "loading a Triton kernel");
  return function;
}

inline void start(Function function, unsigned blocks, unsigned threads, unsigned shared_bytes,
                  gpu::Stream stream, void** parameters) {
  gpu::check(
      hipModuleLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters, nullptr),
      "launching a Triton kernel");
}

inline void encode_map(void*, void*, const MapShape&) {
  fail(Fault::runtime, "AMD GPUs have no tensor maps");
}

#else

using Function = cudaKernel_t;

// A library's kernels are loaded and started just as those that nvcc built in, so graphs capture them alike.
inline Function load_function(const std::string& binary, const std::string& name, int shared_bytes) {
  const char* const action = "loading a Triton kernel";
  cudaLibrary_t library;
  Function function;
  gpu::check(cudaLibraryLoadData(&library, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), action);
  gpu::check(cudaLibraryGetKernel(&function, library, name.c_str()), action);
  gpu::check(gpu::allow_shared_bytes(function, shared_bytes), action);
  return function;
}

inline void start(Function function, unsigned blocks, unsigned threads, unsigned shared_bytes,
                  gpu::Stream stream, void** parameters) {
  gpu::check(cudaLaunchKernel(static_cast<const void*>(function), dim3(blocks), dim3(threads), parameters,
                              shared_bytes, stream),
             "launching a Triton kernel");
}

// Found through the runtime, so that the module loads where there is no driver.
inline auto find_map_encoder() {
  const char* const name = "cuTensorMapEncodeTiled";
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  gpu::check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found), name);
  if (found != cudaDriverEntryPointSuccess) fail(Fault::runtime, "the NVIDIA driver lacks ", name);
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

inline void encode_map(void* map, void* data, const MapShape& shape) {
  static const auto encode = find_map_encoder();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const CUresult status =
      encode(static_cast<CUtensorMap*>(map),
             shape.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 4,
             data, shape.sizes, shape.strides, shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CUtensorMapSwizzle(shape.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(Fault::runtime, "the copy engine refused a tensor with strides of (", shape.strides[2], ", ",
         shape.strides[1], ", ", shape.strides[0], ") bytes: driver error ", int(status));
  }
}

#endif

}  // namespace twinattn::custom
