#pragma once

// Every difference between CUDA and HIP. Other files use only these names.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "kernels/core/context.h"
#include "kernels/core/error.h"

#define TWINATTN_DEVICE __device__ __forceinline__
// TWINATTN_API(Malloc) is cudaMalloc or hipMalloc.
#define TWINATTN_API(name) cuda##name

namespace twinattn::gpu {

using Half = __half;
using BFloat16 = __nv_bfloat16;
using Stream = TWINATTN_API(Stream_t);

inline void check(TWINATTN_API(Error_t) status, const char* action) {
  if (status == TWINATTN_API(Success)) return;
  (void)TWINATTN_API(GetLastError)();
  fail(Fault::runtime, action, " failed: ", TWINATTN_API(GetErrorString)(status));
}

inline Stream stream_of(const Context& context) { return static_cast<Stream>(context.stream); }

}  // namespace twinattn::gpu
