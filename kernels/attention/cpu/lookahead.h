#pragma once

#include "kernels/attention/cpu/passes.h"

namespace twinattn::attention::cpu {
inline namespace TWINATTN_ISA {

// Brings the next key tile into the second-level cache while this one is worked on. One head's rows lie too
// far apart for the processor to foresee, and it stalls on a long burst of requests, so the loops that do the
// work ask for a few cache lines at a time.
class Lookahead {
 public:
  void reset() { count_ = index_ = 0; }

  // At most four tiles of rows between resets.
  void add(const void* row, int bytes) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(row);
    if (row) runs_[count_++] = {address & -kLineBytes, address + bytes};
  }

  inline __attribute__((always_inline)) void fetch(int lines) {
    while (lines > 0 && index_ < count_) {
      Run& run = runs_[index_];
      uintptr_t next = run.next;
      const uintptr_t stop = lesser(run.end, next + lines * kLineBytes);
      for (; next < stop; next += kLineBytes, --lines)
        __builtin_prefetch(reinterpret_cast<void*>(next), 0, 2);
      run.next = next;
      index_ += next >= run.end;
    }
  }

  void finish() { fetch(1 << 20); }

 private:
  static constexpr uintptr_t kLineBytes = 64;
  struct Run {
    uintptr_t next, end;
  };

  Run runs_[4 * kTile];
  int count_ = 0, index_ = 0;
};

}  // namespace TWINATTN_ISA
}  // namespace twinattn::attention::cpu
