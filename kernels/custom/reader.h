#pragma once

#include <cstring>
#include <string_view>

#include "kernels/core/error.h"
#include "kernels/core/tensor.h"

namespace twinattn::custom {

// Walks a program: 64-bit integers, and strings that follow their length. Nothing in it is aligned.
class Reader {
 public:
  explicit Reader(const Tensor& program)
      : rest_(static_cast<const char*>(program.data),
              program.expect_dtype({DType::uint8}).expect_rank(1).size()) {}

  bool done() const { return rest_.empty(); }

  int64_t word() {
    int64_t value;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  // A word in [0, limit).
  int64_t below(int64_t limit) {
    const int64_t value = word();
    require(value >= 0 && value < limit, "program holds ", value, " where it must be below ", limit);
    return value;
  }

  std::string_view text() { return take(word()); }

 private:
  std::string_view take(size_t bytes) {
    require(bytes <= rest_.size(), "program ends too soon");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace twinattn::custom
