#pragma once

#include <cstdint>

#include "kernels/core/host_device.h"
#include "kernels/core/tensor.h"

namespace twinattn {

// Plain views that a kernel takes by value. Strides count elements, and are 0 on an axis that broadcasts.
// An absent view is false; an empty one is present, whatever its pointer.

// (batch, token, head, feature). Packed tokens have a batch stride of 0.
struct Rows {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0, feature_stride = 0;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TWINATTN_HOST_DEVICE int64_t offset(int64_t batch, int64_t token, int64_t head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
  template <class T>
  TWINATTN_HOST_DEVICE T* row(int64_t batch, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + offset(batch, token, head);
  }
};

// A matrix of int32 or int64. A vector is its first column.
struct Integers {
  const void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  bool wide = false;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  TWINATTN_HOST_DEVICE int64_t operator()(int64_t row, int64_t column = 0) const {
    const int64_t at = row * row_stride + column * column_stride;
    return wide ? static_cast<const int64_t*>(data)[at] : static_cast<const int32_t*>(data)[at];
  }
};

// Frameworks give an empty tensor a null pointer, which a view would take for absence.
inline void* present_data(const Tensor& tensor) {
  return tensor.data ? tensor.data : reinterpret_cast<void*>(uintptr_t{256});
}

// Views a tensor of rank 1 or 2.
inline Integers integers_of(const Tensor& tensor) {
  tensor.expect_dtype({DType::int32, DType::int64});
  return {present_data(tensor), tensor.broadcast_stride(0), tensor.rank > 1 ? tensor.broadcast_stride(1) : 0,
          tensor.dtype == DType::int64};
}

}  // namespace twinattn
