#include "kernels/core/arguments.h"

#include <cmath>

#include "kernels/core/error.h"

namespace twinattn {
namespace {

template <class Entry>
const Entry* look_up(const Entry* entries, int count, std::string_view name, uint64_t& used) {
  for (int index = 0; index < count; ++index) {
    if (entries[index].name == name) {
      used |= uint64_t{1} << index;
      return &entries[index];
    }
  }
  return nullptr;
}

template <class Entry>
void expect_used(const Entry* entries, int count, uint64_t used) {
  for (int index = 0; index < count; ++index) {
    require(used >> index & 1, "got an argument that it does not take: ", entries[index].name);
  }
}

}  // namespace

Tensor& Arguments::add_tensor(std::string_view name) {
  require(tensor_count_ < kCapacity, "an op takes at most ", kCapacity, " tensors");
  tensors_[tensor_count_].name = name;
  return tensors_[tensor_count_++];
}

void Arguments::add_number(std::string_view name, double value) {
  require(number_count_ < kCapacity, "an op takes at most ", kCapacity, " numbers");
  numbers_[number_count_++] = {name, value};
}

const Tensor* Arguments::find(std::string_view name) const {
  return look_up(tensors_.data(), tensor_count_, name, tensors_used_);
}

const Tensor* Arguments::find_output(std::string_view name) const {
  const Tensor* tensor = find(name);
  return tensor ? &tensor->expect_writable() : nullptr;
}

const Tensor& Arguments::input(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (!tensor) fail(Fault::value, name, " is required");
  return *tensor;
}

std::optional<double> Arguments::number(std::string_view name) const {
  const Number* entry = look_up(numbers_.data(), number_count_, name, numbers_used_);
  return entry ? std::optional(entry->value) : std::nullopt;
}

std::optional<int64_t> Arguments::integer(std::string_view name, int64_t low, int64_t high) const {
  const std::optional<double> value = number(name);
  if (!value) return std::nullopt;
  require(*value == std::floor(*value) && *value >= double(low) && *value <= double(high), name,
          " must be an integer between ", low, " and ", high, ", got ", *value);
  return int64_t(*value);
}

void Arguments::expect_all_used() const {
  expect_used(tensors_.data(), tensor_count_, tensors_used_);
  expect_used(numbers_.data(), number_count_, numbers_used_);
}

}  // namespace twinattn
