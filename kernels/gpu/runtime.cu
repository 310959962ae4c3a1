#include "kernels/gpu/runtime.h"

#include <array>
#include <mutex>

#include "kernels/gpu/vendor.h"

namespace twinattn::gpu {
namespace {

constexpr int kMaxDevices = 128;

__global__ void probe() {}

DeviceInfo describe(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const int previous = exchange_device(device);
  cudaFuncAttributes attributes;
  const bool has_kernels = cudaFuncGetAttributes(&attributes, probe) == cudaSuccess;
  (void)cudaGetLastError();
  exchange_device(previous);
  const int capability = properties.major * 10 + properties.minor;
  return {properties.name,
          join("sm_", capability),
          capability,
          properties.multiProcessorCount,
          int(properties.sharedMemPerBlockOptin),
          properties.l2CacheSize,
          has_kernels};
}

}  // namespace

Platform built_platform() { return Platform::cuda; }

int device_count() {
  int count = 0;
  if (TWINATTN_API(GetDeviceCount)(&count) == TWINATTN_API(Success)) return count;
  (void)TWINATTN_API(GetLastError)();
  return 0;
}

const DeviceInfo& device_info(int device) {
  static std::array<DeviceInfo, kMaxDevices> infos;
  static std::array<std::once_flag, kMaxDevices> known;
  require(device >= 0 && device < kMaxDevices, "the GPU index must be below ", kMaxDevices, ", got ", device);
  std::call_once(known[device], [&] { infos[device] = describe(device); });
  return infos[device];
}

int exchange_device(int device) {
  int previous = 0;
  check(TWINATTN_API(GetDevice)(&previous), "reading the current GPU");
  check(TWINATTN_API(SetDevice)(device), "selecting the GPU");
  return previous;
}

bool is_capturing(void* stream) {
  TWINATTN_API(StreamCaptureStatus) status;
  check(TWINATTN_API(StreamIsCapturing)(static_cast<Stream>(stream), &status), "querying the stream");
  return status != TWINATTN_API(StreamCaptureStatusNone);
}

void copy_to_host(void* host, const void* device, size_t bytes, void* stream) {
  const Stream queue = static_cast<Stream>(stream);
  check(TWINATTN_API(MemcpyAsync)(host, device, bytes, TWINATTN_API(MemcpyDeviceToHost), queue),
        "copying to the host");
  check(TWINATTN_API(StreamSynchronize)(queue), "waiting for the stream");
}

}  // namespace twinattn::gpu
