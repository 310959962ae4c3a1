// What PyTorch lends to an op: memory, a stream and threads.
#pragma once

#include "bindings/pytorch.h"
#include "kernels/core/context.h"

namespace twinattn::pytorch {

// The fields of `Host` in frontends/twinattn/torch/_launch.py.
enum HostField : int {
  kEmptyOnCpu,
  kEmptyOnCurrentGpu,
  kEmptyOnGpu,
  kCurrentGpu,
  kCurrentStream,
  kCpuThreads,
  kGpuPlatform,
  kByteType
};

inline nb::handle field(const nb::tuple& host, HostField place) {
  PyObject* found = PyTuple_GetItem(host.ptr(), place);
  if (!found) nb::raise_python_error();
  return found;
}

inline Context context_of(const nb::tuple& host, int device) {
  if (device < 0)
    return {Platform::cpu, device, nullptr, std::max(nb::cast<int>(field(host, kCpuThreads)()), 1)};
  return {Platform(nb::cast<int>(field(host, kGpuPlatform))), device,
          reinterpret_cast<void*>(nb::cast<uintptr_t>(field(host, kCurrentStream)(device)))};
}

inline nb::object empty_strided(const nb::tuple& host, int device, const Tensor& layout, nb::handle dtype) {
  const nb::tuple shape = tuple_of(layout.shape, layout.rank),
                  strides = tuple_of(layout.strides, layout.rank);
  if (device < 0) return field(host, kEmptyOnCpu)(shape, strides, dtype);
  if (nb::cast<int>(field(host, kCurrentGpu)()) == device)
    return field(host, kEmptyOnCurrentGpu)(shape, strides, dtype);
  return field(host, kEmptyOnGpu)(shape, strides, dtype, device);
}

inline nb::object empty_bytes(const nb::tuple& host, int device, int64_t count) {
  return empty_strided(host, device, {{}, nullptr, DType::uint8, 1, {count}, {1}}, field(host, kByteType));
}

// The result is contiguous, but with `keeps_order` axes 1 and 2 of four lie in the order that `like`'s do.
// `features` replaces the size of the last axis, and `dtype` the type, unless they are None.
inline nb::object empty_like(const nb::tuple& host, nb::handle like, bool keeps_order, nb::handle features,
                             nb::handle dtype) {
  static const nb::handle dtype_name = PyUnicode_InternFromString("dtype");
  Tensor layout;
  layout.name = "an input";
  const int device = read_layout(export_view(like, layout), layout);
  if (layout.rank > 0 && !features.is_none()) layout.shape[layout.rank - 1] = nb::cast<int64_t>(features);
  const bool swapped = keeps_order && layout.rank == 4 && layout.strides[1] < layout.strides[2];
  int64_t stride = 1;
  for (int place = layout.rank - 1; place >= 0; --place) {
    const int axis = swapped && (place == 1 || place == 2) ? 3 - place : place;
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(layout.shape[axis], 1);
  }
  return empty_strided(host, device, layout, dtype.is_none() ? like.attr(dtype_name) : nb::borrow(dtype));
}

}  // namespace twinattn::pytorch
