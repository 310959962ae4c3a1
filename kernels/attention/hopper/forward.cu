#include "kernels/attention/backends.h"
#include "kernels/attention/hopper/passes.h"

namespace twinattn::attention::hopper {

void forward(const Params& p, Context& context) {
  with_half_type(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    (needs_general_forward(p) ? run_forward<T, true> : run_forward<T, false>)(p, context);
  });
}

}  // namespace twinattn::attention::hopper
