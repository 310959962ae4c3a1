#pragma once

#include "kernels/attention/params.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention::portable {

// Calls run(T{}, features) with the element type and, as a constant, the tile width that holds both head
// sizes.
template <class Run>
void with_type_and_width(const Params& p, Run run) {
  const int widest = std::max(p.head_size, p.value_size);
  gpu::with_float_type(p.dtype, [&](auto type) {
    if (widest <= 64) return run(type, std::integral_constant<int, 64>{});
    if (widest <= 128) return run(type, std::integral_constant<int, 128>{});
    run(type, std::integral_constant<int, 256>{});
  });
}

}  // namespace twinattn::attention::portable
