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

using Function = CUfunction;

// Found through the runtime, so that the module loads where there is no driver.
template <class Signature>
Signature* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  gpu::check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found), name);
  if (found != cudaDriverEntryPointSuccess) fail(Fault::runtime, "the NVIDIA driver lacks ", name);
  return reinterpret_cast<Signature*>(function);
}

inline void check_driver(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver_function<decltype(cuGetErrorString)>("cuGetErrorString")(status, &reason);
  fail(Fault::runtime, name, " failed for a Triton kernel: ", reason ? reason : "unknown error");
}

#define TWINATTN_DRIVER(name, ...)                                    \
  do {                                                                \
    static const auto entry = driver_function<decltype(name)>(#name); \
    check_driver(entry(__VA_ARGS__), #name);                          \
  } while (false)

inline Function load_function(const std::string& binary, const std::string& name, int shared_bytes) {
  CUmodule module;
  Function function;
  TWINATTN_DRIVER(cuModuleLoadData, &module, binary.data());
  TWINATTN_DRIVER(cuModuleGetFunction, &function, module, name.c_str());
  TWINATTN_DRIVER(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  shared_bytes);
  return function;
}

inline void start(Function function, unsigned blocks, unsigned threads, unsigned shared_bytes,
                  gpu::Stream stream, void** parameters) {
  TWINATTN_DRIVER(cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, parameters,
                  nullptr);
}

inline void encode_map(void* map, void* data, const MapShape& shape) {
  const cuuint32_t steps[] = {1, 1, 1, 1};
  TWINATTN_DRIVER(cuTensorMapEncodeTiled, static_cast<CUtensorMap*>(map),
                  shape.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                  4, data, shape.sizes, shape.strides, shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CUtensorMapSwizzle(shape.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

#endif

}  // namespace twinattn::custom
