#include "tests/native/harness.h"

#include <cmath>
#include <iostream>
#include <map>
#include <numeric>

namespace twinattn::testing {
namespace {

std::map<std::string_view, void (*)()>& tests() {
  static std::map<std::string_view, void (*)()> registered;
  return registered;
}

}  // namespace

bool register_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

void expect_error(const std::function<void()>& action, Fault fault, std::string_view text) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT(error.fault() == fault && std::string_view(error.what()).find(text) != text.npos, error.what());
    return;
  }
  throw std::logic_error(join("no error said '", text, "'"));
}

Array::Array(std::vector<int64_t> sizes)
    : shape(sizes), values(std::accumulate(sizes.begin(), sizes.end(), 1, std::multiplies<>()), NAN) {}

Array::Array(std::vector<int64_t> sizes, std::mt19937& generator) : Array(sizes) {
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(generator);
}

void Array::add_to(Arguments& arguments, std::string_view name) {
  Tensor& tensor = arguments.add_tensor(name);
  tensor.data = values.data();
  tensor.dtype = DType::float32;
  tensor.rank = int(shape.size());
  for (int64_t axis = tensor.rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = stride;
  }
}

}  // namespace twinattn::testing

int main() {
  bool passed = !twinattn::testing::tests().empty();
  for (auto [name, body] : twinattn::testing::tests()) {
    try {
      body();
      std::cout << "ok " << name << '\n';
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ": " << error.what() << '\n';
      passed = false;
    }
  }
  return !passed;
}
