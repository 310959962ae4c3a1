#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "kernels/core/tensor.h"

namespace twinattn {

// What a binding hands to an op: tensors and numbers, by name. The names must outlive it.
class Arguments {
 public:
  static constexpr int kCapacity = 48;

  // Returns the tensor for the binding to fill in.
  Tensor& add_tensor(std::string_view name);
  void add_number(std::string_view name, double value);

  // Null when the tensor was not given.
  const Tensor* find(std::string_view name) const;
  const Tensor* find_output(std::string_view name) const;
  const Tensor& input(std::string_view name) const;
  const Tensor& output(std::string_view name) const { return input(name).expect_writable(); }

  std::optional<double> number(std::string_view name) const;
  // Throws unless the number is whole and in [low, high].
  std::optional<int64_t> integer(std::string_view name, int64_t low, int64_t high) const;
  bool flag(std::string_view name) const { return integer(name, 0, 1).value_or(0) != 0; }

  // Throws if the op never asked for one of its arguments, which would otherwise be ignored silently.
  void expect_all_used() const;

 private:
  struct Number {
    std::string_view name;
    double value;
  };

  std::array<Tensor, kCapacity> tensors_;
  std::array<Number, kCapacity> numbers_;
  int tensor_count_ = 0, number_count_ = 0;
  mutable uint64_t tensors_used_ = 0, numbers_used_ = 0;
};

}  // namespace twinattn
