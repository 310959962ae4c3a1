// The emulated GPU's runtime, and a C door to the op table for ctypes.
#include "kernels/core/backend.h"
#include "kernels/gpu/runtime.h"
#include "kernels/gpu/vendor.h"
#include "kernels/ops.h"

namespace twinattn::gpu {

Platform built_platform() { return kPlatform; }
int device_count() { return 1; }
int exchange_device(int) { return 0; }
bool is_capturing(void*) { return false; }
void copy_to_host(void* host, const void* device, size_t bytes, void*) { std::memcpy(host, device, bytes); }

const DeviceInfo& device_info(int) {
  static DeviceInfo info{
      "the emulator", TWINATTN_AMD ? "gfx942" : "sm_80", TWINATTN_AMD ? 0 : 80, 4, 0, true};
  info.shared_bytes = emulator::shared_limit;
  return info;
}

}  // namespace twinattn::gpu

using namespace twinattn;

namespace {

Arguments arguments;
std::string message;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The names must last until run() returns.
void add_tensor(const char* name, void* data, int dtype, int rank, const int64_t* shape,
                const int64_t* strides) {
  Tensor& tensor = arguments.add_tensor(name);
  tensor = {name, data, DType(dtype), rank, {}, {}};
  int64_t last = 0;
  for (int axis = 0; axis < rank; ++axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = strides[axis];
    last += (shape[axis] - 1) * strides[axis];
  }
  if (tensor.size() > 0) emulator::add_allocation(data, (last + 1) * size_of(tensor.dtype));
}

void add_number(const char* name, double value) { arguments.add_number(name, value); }

// Returns what run_op does, or -1 - the Fault, with its text in last_error().
int64_t run(const char* op, int shared_limit, void* scratch, size_t capacity) {
  emulator::shared_limit = shared_limit;
  emulator::add_allocation(scratch, capacity);
  int64_t result;
  try {
    result = run_op(op, arguments, {gpu::kPlatform, 0}, scratch, capacity);
  } catch (const Error& error) {
    message = error.what();
    result = -1 - int(error.fault());
  }
  arguments = {};
  emulator::forget_allocations();
  return result;
}

const char* last_error() { return message.c_str(); }

uint64_t served(int backend) { return calls_served(Backend(backend)); }
}
#pragma GCC visibility pop
