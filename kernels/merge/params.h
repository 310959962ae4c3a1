#pragma once

#include <math.h>

#include "kernels/core/tensor.h"

namespace twinattn::merge {

// Rows of any rank and strides.
struct StridedRows {
  const void* data = nullptr;
  int rank = 0;
  int64_t shape[kMaxRank] = {}, strides[kMaxRank] = {};
  int64_t feature_stride = 0;

  template <class T>
  TWINATTN_HOST_DEVICE const T* row(int64_t index) const {
    int64_t offset = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      offset += index % shape[axis] * strides[axis];
      index /= shape[axis];
    }
    return static_cast<const T*>(data) + offset + index * strides[0];
  }
};

struct Params {
  DType dtype;
  int64_t parts, rows, features;
  const void *outs, *lses;
  void *out, *lse;  // in the backward pass, douts and dlses
  StridedRows dout, dlse;

  // Where a part's row lies in lses and dlses.
  TWINATTN_HOST_DEVICE int64_t slot(int64_t part, int64_t row) const { return part * rows + row; }
};

// The softmax of one row's LSEs. A part that saw no key has weight 0, and its output must not be read.
template <class T>
class Weights {
 public:
  TWINATTN_HOST_DEVICE Weights(const Params& p, int64_t row)
      : lses_(static_cast<const T*>(p.lses) + row), stride_(p.rows) {
    for (int64_t part = 0; part < p.parts; ++part) maximum_ = greater(maximum_, lses_[part * stride_]);
    for (int64_t part = 0; part < p.parts; ++part) sum_ += empty(part) ? 0 : share(part);
  }

  TWINATTN_HOST_DEVICE bool empty(int64_t part) const { return lses_[part * stride_] == -kInfinity; }
  TWINATTN_HOST_DEVICE T operator[](int64_t part) const { return empty(part) ? 0 : share(part) / sum_; }
  TWINATTN_HOST_DEVICE T lse() const { return maximum_ + log(sum_); }

 private:
  TWINATTN_HOST_DEVICE T share(int64_t part) const { return exp(lses_[part * stride_] - maximum_); }

  const T* lses_;
  int64_t stride_;
  T maximum_ = -kInfinity, sum_ = 0;
};

// Turns a row's dot(dout, part's out), which it finds in dlses, into the gradients of the parts' LSEs.
template <class T>
TWINATTN_HOST_DEVICE void finish_dlses(const Params& p, int64_t row, const Weights<T>& weights) {
  T* dlses = static_cast<T*>(p.lse);
  T mean = 0;
  for (int64_t part = 0; part < p.parts; ++part) {
    if (!weights.empty(part)) mean += weights[part] * dlses[p.slot(part, row)];
  }
  const T dlse = p.dlse.data ? *p.dlse.row<T>(row) : 0;
  for (int64_t part = 0; part < p.parts; ++part) {
    T& gradient = dlses[p.slot(part, row)];
    gradient = weights.empty(part) ? 0 : weights[part] * (gradient - mean + dlse);
  }
}

}  // namespace twinattn::merge
