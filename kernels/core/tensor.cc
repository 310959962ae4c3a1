#include "kernels/core/tensor.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/core/error.h"

namespace twinattn {
namespace {

template <class T>
std::string listed(const T* begin, const T* end, const char* separator) {
  std::string text;
  for (const T* item = begin; item != end; ++item) text += join(item == begin ? "" : separator, *item);
  return text;
}

std::string shape_text(const int64_t* begin, const int64_t* end) {
  return "(" + listed(begin, end, ", ") + (end - begin == 1 ? ",)" : ")");
}

}  // namespace

std::ostream& operator<<(std::ostream& text, const Tensor& tensor) {
  return text << shape_text(tensor.shape, tensor.shape + tensor.rank);
}

int64_t Tensor::size() const {
  int64_t elements = 1;
  for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
  return elements;
}

const Tensor& Tensor::expect_dtype(std::initializer_list<DType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), dtype) == allowed.end()) {
    fail(Fault::type, name, " must be ", listed(allowed.begin(), allowed.end(), " or "), ", got ", dtype);
  }
  return *this;
}

const Tensor& Tensor::expect_floating() const {
  return expect_dtype({DType::float16, DType::bfloat16, DType::float32, DType::float64});
}

const Tensor& Tensor::expect_rank(int expected) const {
  require(rank == expected, name, " must have rank ", expected, ", got shape ", *this);
  return *this;
}

const Tensor& Tensor::expect_shape(std::initializer_list<int64_t> expected) const {
  if (!std::equal(expected.begin(), expected.end(), shape, shape + rank)) {
    fail(Fault::value, name, " must have shape ", shape_text(expected.begin(), expected.end()), ", got ",
         *this);
  }
  return *this;
}

const Tensor& Tensor::expect_broadcastable(std::initializer_list<int64_t> target) const {
  auto fits = [](int64_t wanted, int64_t size) { return size == wanted || size == 1; };
  if (!std::equal(target.begin(), target.end(), shape, shape + rank, fits)) {
    fail(Fault::value, name, " must have rank ", target.size(), " and broadcast to ",
         shape_text(target.begin(), target.end()), ", got shape ", *this);
  }
  return *this;
}

const Tensor& Tensor::expect_like(const Tensor& other) const {
  require(std::equal(shape, shape + rank, other.shape, other.shape + other.rank), name, " must have ",
          other.name, "'s shape ", other, ", got ", *this);
  return expect_dtype({other.dtype});
}

const Tensor& Tensor::expect_writable() const {
  if (size() == 0) return *this;
  // Every axis must step over all that the finer axes span.
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    int64_t span = 0;
    for (int finer = 0; finer < rank; ++finer) {
      if (finer != axis && std::abs(strides[finer]) <= std::abs(strides[axis])) {
        span += (shape[finer] - 1) * std::abs(strides[finer]);
      }
    }
    if (std::abs(strides[axis]) <= span) {
      fail(Fault::value, name, " is written, so its elements must not overlap, got shape ", *this,
           " with strides ", shape_text(strides, strides + rank));
    }
  }
  return *this;
}

}  // namespace twinattn
