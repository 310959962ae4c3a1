#pragma once

#include <functional>
#include <random>
#include <string_view>
#include <vector>

#include "kernels/core/arguments.h"
#include "kernels/core/error.h"

// A test program defines its tests with TEST, and fails if any of them throws.
namespace twinattn::testing {

bool register_test(const char* name, void (*body)());

#define TEST(name)                                                                \
  void name();                                                                    \
  const bool name##_registered = ::twinattn::testing::register_test(#name, name); \
  void name()

#define EXPECT(condition, ...) \
  if (!(condition)) throw std::logic_error(join("line ", __LINE__, ": ", #condition, " ", ##__VA_ARGS__))

void expect_error(const std::function<void()>& action, Fault fault, std::string_view text);

// Contiguous float32 values, NaN until they are written.
struct Array {
  explicit Array(std::vector<int64_t> shape);
  Array(std::vector<int64_t> shape, std::mt19937& generator);
  void add_to(Arguments& arguments, std::string_view name);

  std::vector<int64_t> shape;
  std::vector<float> values;
};

}  // namespace twinattn::testing
