// Causal attention from C++. With equal scores, each query gets the mean of the values up to its own.
#include <cmath>
#include <cstdio>
#include <vector>

#include "kernels/ops.h"

int main() {
  using namespace twinattn;
  float q[4] = {}, k[4] = {}, v[4] = {2, 4, 6, 8}, out[4];

  // One sequence of four tokens, with one head of size 1.
  Arguments arguments;
  for (auto [name, data] : {std::pair{"q", q}, {"k", k}, {"v", v}, {"out", out}}) {
    arguments.add_tensor(name) = {name, data, DType::float32, 4, {1, 4, 1, 1}, {4, 1, 1, 1}};
  }
  arguments.add_number("causal", 1);

  const Context on_cpu;
  std::vector<char> scratch(scratch_bytes("attention_forward", arguments, on_cpu));
  run_op("attention_forward", arguments, on_cpu, scratch.data(), scratch.size());

  for (int token = 0; token < 4; ++token) {
    std::printf("out[%d] = %g\n", token, out[token]);
    if (!(std::abs(out[token] - (2 + token)) < 1e-6)) return 1;
  }
}
