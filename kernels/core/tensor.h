#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <string_view>

#include "kernels/core/dtype.h"

namespace twinattn {

inline constexpr int kMaxRank = 8;

// A named view of memory that a framework owns. Strides count elements.
struct Tensor {
  std::string_view name;
  void* data;
  DType dtype;
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];

  int64_t size() const;
  // The stride to index with when an axis of size 1 broadcasts.
  int64_t broadcast_stride(int axis) const { return shape[axis] == 1 ? 0 : strides[axis]; }

  // Each of these throws an error that names the tensor and what it is instead.
  const Tensor& expect_dtype(std::initializer_list<DType> allowed) const;
  const Tensor& expect_floating() const;
  const Tensor& expect_rank(int expected) const;
  const Tensor& expect_shape(std::initializer_list<int64_t> expected) const;
  const Tensor& expect_broadcastable(std::initializer_list<int64_t> target) const;
  // Same type and shape.
  const Tensor& expect_like(const Tensor& other) const;
  // No two indices may name one element.
  const Tensor& expect_writable() const;
};

// Prints the shape, as Python would.
std::ostream& operator<<(std::ostream& text, const Tensor& tensor);

}  // namespace twinattn
