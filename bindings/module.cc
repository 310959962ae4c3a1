// The Python door to the op table. It knows no op.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings/pytorch.h"
#include "bindings/pytorch_host.h"
#include "bindings/xla.h"
#include "kernels/core/error.h"
#include "kernels/core/overlap.h"
#include "kernels/core/schedules.h"
#include "kernels/cpu/isa.h"
#include "kernels/cpu/parallel.h"
#include "kernels/dispatch/backend.h"
#include "kernels/gpu/runtime.h"
#include "kernels/ops.h"

namespace nb = nanobind;

namespace twinattn {
namespace {

constexpr const char* kPlatformNames[] = {"cpu", "cuda", "rocm"};

// Memory that no PyTorch tensor stands for is (address, dtype code, device index, shape, strides).
int read_description(nb::handle description, Tensor& tensor) {
  const auto fields = nb::cast<nb::tuple>(description);
  const auto shape = nb::cast<nb::tuple>(fields[3]), strides = nb::cast<nb::tuple>(fields[4]);
  const auto dtype = nb::cast<size_t>(fields[1]);
  require(dtype < std::size(kDTypeNames), tensor.name, " has the unknown type code ", dtype);
  require(shape.size() <= kMaxRank, tensor.name, " must have at most ", kMaxRank, " axes, got ",
          shape.size());
  tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0]));
  tensor.dtype = DType(dtype);
  tensor.rank = int(shape.size());
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = nb::cast<int64_t>(shape[axis]);
    tensor.strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  require(tensor.data || tensor.size() == 0, tensor.name, " of shape ", tensor, " has no memory");
  return nb::cast<int>(fields[2]);
}

// Memory that was allocated for this call needs no check.
enum class Origin { caller, fresh };

// Returns the tensor's device index.
int read_tensor(nb::handle object, Origin origin, Tensor& tensor) {
  if (PyTuple_CheckExact(object.ptr())) return read_description(object, tensor);
  const int device = pytorch::read_view(object, tensor);
  if (origin == Origin::caller) pytorch::check_memory(object, tensor);
  return device;
}

// All of a call's tensors must be on `device`. The first one sets it, if nothing has.
void read_tensors(std::string_view op, const nb::dict& tensors, Origin origin, std::optional<int>& device,
                  Arguments& arguments) try {
  for (auto [name, object] : tensors) {
    if (object.is_none()) continue;
    Tensor& tensor = arguments.add_tensor(nb::cast<std::string_view>(name));
    const int found_on = read_tensor(object, origin, tensor);
    if (!device) device = found_on;
    require(found_on == device, tensor.name, " must be on device ", *device, ", got ", found_on);
  }
} catch (const Error& error) {
  fail(error.fault(), op, ": ", error.what());
}

void read_numbers(const nb::dict& numbers, Arguments& arguments) {
  for (auto [name, number] : numbers) {
    if (!number.is_none()) arguments.add_number(nb::cast<std::string_view>(name), nb::cast<double>(number));
  }
}

Platform platform_of(int code) {
  require(code >= 0 && code < int(std::size(kPlatformNames)), "unknown platform code ", code);
  return Platform(code);
}

void run(std::string_view op, const nb::dict& tensors, const nb::dict& results, const nb::dict& numbers,
         const nb::tuple& host) {
  Arguments arguments;
  std::optional<int> device;
  read_tensors(op, tensors, Origin::caller, device, arguments);
  read_tensors(op, results, Origin::fresh, device, arguments);
  read_numbers(numbers, arguments);
  const Context context = pytorch::context_of(host, device.value_or(-1));
  // Freeing it on return is safe: PyTorch's allocator reuses it only for later work on this stream.
  nb::object owner;
  Tensor scratch{};
  if (const size_t bytes = scratch_bytes(op, arguments, context)) {
    owner = pytorch::empty_bytes(host, context.device, int64_t(bytes));
    read_tensor(owner, Origin::fresh, scratch);
  }
  const nb::gil_scoped_release released;
  const cpu::OpenMpScope on_pytorchs_threads;
  run_sized_op(op, arguments, context, scratch.data);
}

size_t scratch_for_any_device(std::string_view op, const nb::dict& tensors, const nb::dict& numbers,
                              int platform, int threads) {
  Arguments arguments;
  std::optional<int> device = Context::kAnyDevice;
  read_tensors(op, tensors, Origin::caller, device, arguments);
  read_numbers(numbers, arguments);
  return scratch_bytes(op, arguments,
                       {platform_of(platform), Context::kAnyDevice, nullptr, std::max(threads, 1)});
}

nb::tuple describe(std::string_view name, nb::handle object) {
  Tensor tensor{};
  tensor.name = name;
  const int device = read_tensor(object, Origin::caller, tensor);
  return nb::make_tuple(reinterpret_cast<uintptr_t>(tensor.data), int(tensor.dtype), device,
                        pytorch::tuple_of(tensor.shape, tensor.rank),
                        pytorch::tuple_of(tensor.strides, tensor.rank));
}

// The pairs of names whose tensors share memory, and of which the first is in `written`.
nb::list overlapping(const nb::dict& tensors, const nb::tuple& written) {
  std::vector<std::pair<nb::handle, Tensor>> views;
  views.reserve(tensors.size());
  for (auto [name, object] : tensors) {
    Tensor& tensor = views.emplace_back(name, Tensor{}).second;
    tensor.name = nb::cast<std::string_view>(name);
    read_tensor(object, Origin::fresh, tensor);
  }
  nb::list pairs;
  for (nb::handle name : written) {
    const auto text = nb::cast<std::string_view>(name);
    for (const auto& [first_name, first] : views) {
      if (first.name != text) continue;
      for (const auto& [second_name, second] : views) {
        if (&first != &second && overlap(first, second))
          pairs.append(nb::make_tuple(first_name, second_name));
      }
    }
  }
  return pairs;
}

// In Python these two loops take microseconds.
nb::dict by_name(const nb::tuple& names, const nb::tuple& values) {
  nb::dict named;
  for (size_t place = 0; place < std::min(names.size(), values.size()); ++place) {
    const nb::handle value = values[place];
    if (!value.is_none()) named[names[place]] = value;
  }
  return named;
}

bool all_of_types(const nb::dict& values, const nb::tuple& types) {
  for (auto [name, value] : values) {
    bool found = false;
    for (nb::handle type : types) found = found || type.is(value.type());
    if (!found) return false;
  }
  return true;
}

template <size_t N>
nb::tuple names(const char* const (&table)[N]) {
  nb::list list;
  for (const char* name : table) list.append(name);
  return nb::tuple(list);
}

template <class Enum, size_t N>
nb::tuple names(Set<Enum> set, const char* const (&table)[N]) {
  nb::list list;
  for (size_t code = 0; code < N; ++code) {
    if (set.has(Enum(code))) list.append(table[code]);
  }
  return nb::tuple(list);
}

template <class Enum, size_t N>
Enum named(std::string_view name, const char* const (&table)[N]) {
  const auto found = std::find(table, table + N, name);
  require(found != table + N, "unknown name '", name, "'");
  return Enum(found - table);
}

nb::dict support_table() {
  nb::dict table;
  for (const Support& entry : kSupport) {
    nb::dict row;
    row["dtypes"] = names(entry.dtypes, kDTypeNames);
    row["max_head_size"] = entry.max_head_size;
    row["features"] = names(entry.features, kFeatureNames);
    table[nb::make_tuple(kFamilyNames[int(entry.family)], kBackendNames[int(entry.backend)])] = row;
  }
  return table;
}

std::string unserved_by_name(std::string_view family, std::string_view backend, std::string_view dtype,
                             int head_size, const nb::tuple& features) {
  Needs needs{named<Family>(family, kFamilyNames), named<DType>(dtype, kDTypeNames), head_size};
  for (nb::handle name : features) {
    needs.features.add(named<Feature>(nb::cast<std::string_view>(name), kFeatureNames));
  }
  return unserved(named<Backend>(backend, kBackendNames), needs);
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
  module.attr("SUPPORT") = support_table();

  module.def("run", run);
  module.def("empty_like", pytorch::empty_like, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
  module.def("named", by_name);
  module.def("all_of_types", all_of_types);
  module.def("describe", describe);
  module.def("overlapping", overlapping);
  module.def("scratch_bytes", scratch_for_any_device);
  module.def("calls_served", [] {
    nb::dict counts;
    for (Backend backend : {Backend::hopper, Backend::portable, Backend::cpu}) {
      counts[kBackendNames[int(backend)]] = calls_served(backend);
    }
    return counts;
  });
  module.def("schedules_run", [] {
    nb::dict counts;
    for (size_t kind = 0; kind < std::size(kScheduleNames); ++kind) {
      counts[kScheduleNames[kind]] = schedules_run(ScheduleKind(kind));
    }
    return counts;
  });
  module.def("unavailable", [](int backend, int platform, int device) {
    return unavailable(Backend(backend), platform_of(platform), device);
  });
  module.def("unserved", unserved_by_name);
  module.def("cpu_isa", [] { return cpu::kIsaNames[int(cpu::active_isa())]; });
  module.def("gpu_count", gpu::device_count);
  module.def("gpu_name", [](int device) { return gpu::device_info(device).name; });
  module.def("xla_handler",
             [](bool on_gpu, bool capturable) { return nb::capsule(xla_handler(on_gpu, capturable)); });
  module.def("xla_api_version",
             [] { return nb::make_tuple(xla_api_version().major, xla_api_version().minor); });
}
