#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace twinattn {

// Python sees these as ValueError, TypeError and RuntimeError.
enum class Fault { value, type, runtime };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, join(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(Fault::value, parts...);
}

}  // namespace twinattn
