#pragma once

#include "kernels/attention/hopper/forward_kernel.h"
#include "kernels/attention/hopper/passes.h"
#include "kernels/attention/hopper/tilings.h"

namespace twinattn::attention::hopper {

template <class T, bool kGeneral>
void run_forward(const Params& p, Context& context) {
  with_bucket<!kGeneral>(p, [&](auto size) {
    using Tilings = Bucket<size.value, kGeneral>;
    if (is_banded(p)) return launch_forward<T, typename Tilings::Banded, kGeneral>(p, context);
    launch_forward<T, typename Tilings::Full, kGeneral>(p, context);
  });
}

}  // namespace twinattn::attention::hopper
