#include "kernels/cpu/isa.h"

#include <cstdlib>
#include <iterator>
#include <string_view>

#include "kernels/core/error.h"
#include "kernels/core/host_device.h"

namespace twinattn::cpu {
namespace {

Isa detect() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return Isa::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? Isa::avx512bf16 : Isa::avx512;
#else
  return Isa::baseline;
#endif
}

}  // namespace

Isa active_isa() {
  static const Isa best = detect();
  const char* cap = std::getenv("TWINATTN_CPU_ISA");
  if (!cap || !*cap) return best;
  for (size_t index = 0; index < std::size(kIsaNames); ++index) {
    if (std::string_view(cap) == kIsaNames[index]) return lesser(best, Isa(index));
  }
  fail(Fault::value, "TWINATTN_CPU_ISA must be baseline, avx2, avx512 or avx512bf16, got '", cap, "'");
}

}  // namespace twinattn::cpu
