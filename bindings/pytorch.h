// Reads PyTorch's tensors without libtorch, through DLPack's C exchange table and four Python methods.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>

#include "kernels/core/error.h"
#include "kernels/core/tensor.h"

namespace twinattn::pytorch {

namespace nb = nanobind;

// DLPack's `DLPackExchangeAPI`, as far as it is used here.
struct ExchangeTable {
  uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*export_view)(void* object, nb::dlpack::dltensor* view);
};

inline const ExchangeTable& exchange_table(nb::handle object) {
  static const ExchangeTable* table = nullptr;
  if (!table) {
    const auto capsule = nb::cast<nb::capsule>(object.type().attr("__dlpack_c_exchange_api__"));
    auto* found = static_cast<const ExchangeTable*>(capsule.data());
    while (found && found->major != 1) found = static_cast<const ExchangeTable*>(found->older);
    if (!found) fail(Fault::runtime, "this PyTorch does not offer DLPack 1");
    table = found;
  }
  return *table;
}

inline DType dtype_of(nb::handle object, nb::dlpack::dtype dtype, std::string_view name) {
  constexpr int kInt = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBool = 6, kE4M3 = 10;
  constexpr std::pair<int, DType> kTypes[] = {{kBrainFloat, DType::bfloat16}, {kFloat, DType::float16},
                                              {kFloat, DType::float32},       {kFloat, DType::float64},
                                              {kInt, DType::int32},           {kInt, DType::int64},
                                              {kBool, DType::boolean},        {kUnsigned, DType::uint8},
                                              {kUnsigned, DType::uint32},     {kE4M3, DType::float8_e4m3fn}};
  for (auto [code, ours] : kTypes) {
    if (dtype.code == code && dtype.bits == 8 * size_of(ours) && dtype.lanes == 1) return ours;
  }
  fail(Fault::type, name, " has the unsupported type ", nb::str(object.attr("dtype")).c_str());
}

[[noreturn]] inline void refuse_lazy(const Tensor& tensor) {
  fail(Fault::runtime, tensor.name, " does not hold its values in the memory of a CPU or a GPU");
}

inline nb::dlpack::dltensor export_view(nb::handle object, const Tensor& tensor) {
  nb::dlpack::dltensor view;
  if (exchange_table(object).export_view(object.ptr(), &view)) {
    PyErr_Clear();
    refuse_lazy(tensor);
  }
  return view;
}

// Fills in `tensor`'s shape and strides, and returns its GPU's index, or -1 on the CPU.
inline int read_layout(const nb::dlpack::dltensor& view, Tensor& tensor) {
  constexpr int kCpu = 1, kCuda = 2, kRocm = 10;
  const int place = view.device.device_type;
  if (place != kCpu && place != kCuda && place != kRocm) refuse_lazy(tensor);
  require(view.ndim <= kMaxRank, tensor.name, " must have at most ", kMaxRank, " axes, got ", view.ndim);
  tensor.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, tensor.shape);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return place == kCpu ? -1 : view.device.device_id;
}

// The same, with its address and type.
inline int read_view(nb::handle object, Tensor& tensor) {
  const nb::dlpack::dltensor view = export_view(object, tensor);
  const int device = read_layout(view, tensor);
  tensor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
  tensor.dtype = dtype_of(object, view.dtype, tensor.name);
  return device;
}

inline nb::tuple tuple_of(const int64_t* values, int count) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(count));
  if (!tuple.is_valid()) nb::raise_python_error();
  for (int index = 0; index < count; ++index)
    PyTuple_SetItem(tuple.ptr(), index, nb::int_(values[index]).release().ptr());
  return tuple;
}

struct Methods {
  nb::handle is_neg, storage_offset, untyped_storage, nbytes;
};

// Looking a method up on each tensor takes as long as calling it.
inline const Methods& methods() {
  // Importing may release the GIL, so it must not run under the lock of a static's initialiser.
  static Methods found;
  if (!found.nbytes) {
    const nb::module_ torch = nb::module_::import_("torch");
    auto method = [&](const char* type, const char* name) {
      return nb::getattr(torch.attr(type), name).release();
    };
    found = {method("Tensor", "is_neg"), method("Tensor", "storage_offset"),
             method("Tensor", "untyped_storage"), method("UntypedStorage", "nbytes")};
  }
  return found;
}

// DLPack does not say whether a view is negated lazily, or whether its storage was freed, as FSDP does.
inline void check_memory(nb::handle object, const Tensor& tensor) {
  const auto& [is_neg, storage_offset, untyped_storage, nbytes] = methods();
  if (tensor.size() == 0) return;
  const int64_t unit = size_of(tensor.dtype), offset = nb::cast<int64_t>(storage_offset(object));
  int64_t end = offset + 1;
  for (int axis = 0; axis < tensor.rank; ++axis) end += (tensor.shape[axis] - 1) * tensor.strides[axis];
  const auto held = nb::cast<int64_t>(nbytes(untyped_storage(object)));
  require(end * unit <= held, tensor.name, " of shape ", tensor, " has no memory: it needs ", end * unit,
          " bytes of a storage that holds ", held);
  const bool has_address = reinterpret_cast<intptr_t>(tensor.data) != offset * unit;
  if (!has_address || is_neg(object).is(Py_True)) refuse_lazy(tensor);
}

}  // namespace twinattn::pytorch
