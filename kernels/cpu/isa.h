#pragma once

#include <type_traits>

// A `*.isa.cc` file is compiled once for each instruction set. It exports an explicit specialisation,
//
//   template <Isa> void kernel(...);                // in a header
//   template <> void kernel<kCompiledIsa>(...) {}   // in the .isa.cc file
//   with_isa([&](auto isa) { kernel<isa()>(...); });  // in host code
//
// and keeps all else in an unnamed namespace or `inline namespace TWINATTN_ISA`. The linker keeps only one
// copy of any other inline function, perhaps the AVX-512 one, so such files use no standard container,
// string or exception.
namespace twinattn::cpu {

// The baseline is SSE2 on x86-64 and NEON on AArch64.
enum class Isa { baseline, avx2, avx512, avx512bf16 };

inline constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512", "avx512bf16"};

// The best that this processor has, or at most the one that TWINATTN_CPU_ISA names.
Isa active_isa();

template <class Run>
void with_isa(Run run) {
  switch (active_isa()) {
#ifdef __x86_64__
    case Isa::avx512bf16:
      return run(std::integral_constant<Isa, Isa::avx512bf16>{});
    case Isa::avx512:
      return run(std::integral_constant<Isa, Isa::avx512>{});
    case Isa::avx2:
      return run(std::integral_constant<Isa, Isa::avx2>{});
#endif
    default:
      return run(std::integral_constant<Isa, Isa::baseline>{});
  }
}

#ifdef TWINATTN_ISA
constexpr Isa kCompiledIsa = Isa::TWINATTN_ISA;
#endif

}  // namespace twinattn::cpu
