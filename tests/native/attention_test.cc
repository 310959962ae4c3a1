// The CPU's attention against plain loops in float64, on every instruction set that this processor has.
#include <cmath>
#include <cstdlib>

#include "kernels/cpu/isa.h"
#include "kernels/ops.h"
#include "tests/native/harness.h"

namespace twinattn::testing {
namespace {

constexpr int kQueries = 70, kKeys = 139, kHeads = 4, kKvHeads = 2, kSize = 42;
constexpr double kTolerance = 2e-5;  // float32 sums of a few hundred terms near 1

struct Problem {
  std::mt19937 generator{0};
  Array q{{1, kQueries, kHeads, kSize}, generator}, dout{q.shape, generator};
  Array k{{1, kKeys, kKvHeads, kSize}, generator}, v{k.shape, generator};
  Array out{q.shape}, dq{q.shape}, dk{k.shape}, dv{k.shape}, stats{{1, kHeads, kQueries, 2}};
};

struct Expected {
  std::vector<double> out, dq, dk, dv;
};

double dot(const float* a, const float* b) {
  double sum = 0;
  for (int d = 0; d < kSize; ++d) sum += double(a[d]) * b[d];
  return sum;
}

Expected reference(const Problem& p, bool causal) {
  const std::vector<double> like_q(p.q.values.size()), like_k(p.k.values.size());
  Expected e{like_q, like_q, like_k, like_k};
  const double scale = 1 / std::sqrt(kSize);
  for (int row = 0; row < kQueries * kHeads; ++row) {
    const int query = row * kSize, keys = causal ? row / kHeads + kKeys - kQueries + 1 : kKeys;
    auto key = [&](int j) { return (j * kKvHeads + row % kHeads / (kHeads / kKvHeads)) * kSize; };
    std::vector<double> weight(keys), dweight(keys);
    double total = 0, mean = 0;
    for (int j = 0; j < keys; ++j) {
      total += weight[j] = std::exp(scale * dot(&p.q.values[query], &p.k.values[key(j)]));
      dweight[j] = dot(&p.dout.values[query], &p.v.values[key(j)]);
    }
    for (int j = 0; j < keys; ++j) mean += (weight[j] /= total) * dweight[j];
    for (int j = 0; j < keys; ++j) {
      const double dscore = scale * weight[j] * (dweight[j] - mean);
      for (int d = 0; d < kSize; ++d) {
        e.out[query + d] += weight[j] * p.v.values[key(j) + d];
        e.dq[query + d] += dscore * p.k.values[key(j) + d];
        e.dk[key(j) + d] += dscore * p.q.values[query + d];
        e.dv[key(j) + d] += weight[j] * p.dout.values[query + d];
      }
    }
  }
  return e;
}

void run(std::string_view op, const Arguments& arguments) {
  Context context;
  context.threads = 3;
  std::vector<char> scratch(scratch_bytes(op, arguments, context));
  EXPECT(run_op(op, arguments, context, scratch.data(), scratch.size()) == 0);
}

void run_both_passes(Problem& p, bool causal) {
  Arguments arguments;
  arguments.add_number("causal", causal);
  p.q.add_to(arguments, "q"), p.k.add_to(arguments, "k"), p.v.add_to(arguments, "v");
  p.out.add_to(arguments, "out"), p.stats.add_to(arguments, "stats");
  run("attention_forward", arguments);
  p.dout.add_to(arguments, "dout");
  p.dq.add_to(arguments, "dq"), p.dk.add_to(arguments, "dk"), p.dv.add_to(arguments, "dv");
  run("attention_backward", arguments);
}

void expect_close(const Array& found, const std::vector<double>& wanted, const std::string& what) {
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT(std::abs(found.values[i] - wanted[i]) <= kTolerance, what, "[", i, "] is ", found.values[i],
           ", not ", wanted[i]);
  }
}

void check(bool causal) {
  const Expected expected = reference(Problem(), causal);
  unsetenv("TWINATTN_CPU_ISA");
  for (int isa = int(cpu::active_isa()); isa >= 0; --isa) {
    const char* name = cpu::kIsaNames[isa];
    setenv("TWINATTN_CPU_ISA", name, 1);
    EXPECT(int(cpu::active_isa()) == isa);
    Problem p;
    run_both_passes(p, causal);
    expect_close(p.out, expected.out, join(name, " out"));
    expect_close(p.dq, expected.dq, join(name, " dq"));
    expect_close(p.dk, expected.dk, join(name, " dk"));
    expect_close(p.dv, expected.dv, join(name, " dv"));
  }
}

TEST(full_attention_and_its_gradients) { check(false); }

TEST(causal_attention_and_its_gradients) { check(true); }

}  // namespace
}  // namespace twinattn::testing
