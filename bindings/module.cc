// The Python door to the op table. It knows no op and no framework.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/xla.h"
#include "kernels/core/backend.h"
#include "kernels/core/error.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/parallel.h"
#include "kernels/gpu/runtime.h"
#include "kernels/ops.h"

namespace nb = nanobind;

namespace twinattn {
namespace {

constexpr const char* kPlatformNames[] = {"cpu", "cuda", "rocm"};

// A tensor is (address, dtype code, device index, shape, strides): reading a tuple is twice as fast as
// DLPack.
void read_tensor(std::string_view op, nb::handle description, int device, Tensor& tensor) {
  const auto fields = nb::cast<nb::tuple>(description);
  const auto shape = nb::cast<nb::tuple>(fields[3]), strides = nb::cast<nb::tuple>(fields[4]);
  const auto dtype = nb::cast<size_t>(fields[1]);
  const int found_on = nb::cast<int>(fields[2]);
  require(dtype < std::size(kDTypeNames), op, ": ", tensor.name, " has the unknown type code ", dtype);
  require(found_on == device, op, ": ", tensor.name, " must be on device ", device, ", got ", found_on);
  require(shape.size() <= kMaxRank, op, ": ", tensor.name, " must have at most ", kMaxRank, " axes, got ",
          shape.size());
  tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0]));
  tensor.dtype = DType(dtype);
  tensor.rank = int(shape.size());
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = nb::cast<int64_t>(shape[axis]);
    tensor.strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  require(tensor.data || tensor.size() == 0, op, ": ", tensor.name, " of shape ", tensor, " has no memory");
}

void read_arguments(std::string_view op, const nb::dict& tensors, const nb::dict& numbers, int device,
                    Arguments& arguments) {
  for (auto [name, tensor] : tensors) {
    if (!tensor.is_none())
      read_tensor(op, tensor, device, arguments.add_tensor(nb::cast<std::string_view>(name)));
  }
  for (auto [name, number] : numbers) {
    if (!number.is_none()) arguments.add_number(nb::cast<std::string_view>(name), nb::cast<double>(number));
  }
}

Platform platform_of(int code) {
  require(code >= 0 && code < int(std::size(kPlatformNames)), "unknown platform code ", code);
  return Platform(code);
}

size_t run(std::string_view op, const nb::dict& tensors, const nb::dict& numbers, int platform, int device,
           uintptr_t stream, int threads, uintptr_t scratch, size_t capacity) {
  Arguments arguments;
  read_arguments(op, tensors, numbers, device, arguments);
  const Context context{platform_of(platform), device, reinterpret_cast<void*>(stream), std::max(threads, 1)};
  const nb::gil_scoped_release released;
  const cpu::OpenMpScope on_pytorchs_threads;
  return run_op(op, arguments, context, reinterpret_cast<void*>(scratch), capacity);
}

size_t scratch_for_any_device(std::string_view op, const nb::dict& tensors, const nb::dict& numbers,
                              int platform, int threads) {
  Arguments arguments;
  read_arguments(op, tensors, numbers, Context::kAnyDevice, arguments);
  return scratch_bytes(op, arguments,
                       {platform_of(platform), Context::kAnyDevice, nullptr, std::max(threads, 1)});
}

template <size_t N>
nb::tuple names(const char* const (&table)[N]) {
  nb::list list;
  for (const char* name : table) list.append(name);
  return nb::tuple(list);
}

void raise_in_python(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* const kinds[] = {PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError};
    PyErr_SetString(kinds[int(error.fault())], error.what());
  }
}

}  // namespace
}  // namespace twinattn

NB_MODULE(_native, module) {
  using namespace twinattn;
  nb::register_exception_translator(raise_in_python);

  // A code is an index into one of these.
  module.attr("DTYPES") = names(kDTypeNames);
  module.attr("BACKENDS") = names(kBackendNames);
  module.attr("PLATFORMS") = names(kPlatformNames);
  module.attr("GPU_PLATFORM") = int(gpu::built_platform());

  module.def("run", run);
  module.def("scratch_bytes", scratch_for_any_device);
  module.def("calls_served", [] {
    nb::dict counts;
    for (Backend backend : {Backend::hopper, Backend::portable, Backend::cpu}) {
      counts[kBackendNames[int(backend)]] = calls_served(backend);
    }
    return counts;
  });
  module.def("unavailable", [](int backend, int platform, int device) {
    return unavailable(Backend(backend), platform_of(platform), device);
  });
  module.def("cpu_isa", [] { return cpu::kIsaNames[int(cpu::active_isa())]; });
  module.def("gpu_count", gpu::device_count);
  module.def("gpu_name", [](int device) { return gpu::device_info(device).name; });
  module.def("xla_handler",
             [](bool on_gpu, bool capturable) { return nb::capsule(xla_handler(on_gpu, capturable)); });
  module.def("xla_api_version",
             [] { return nb::make_tuple(xla_api_version().major, xla_api_version().minor); });
}
