#pragma once

#include <utility>

#include "kernels/attention/params.h"
#include "kernels/gpu/numeric.h"

namespace twinattn::attention::portable {

// The widths that tiles come in. The plain 16-bit kernels have more, since padding is most of what they can
// lose.
using GeneralWidths = std::integer_sequence<int, 64, 128, 256>;
using PlainWidths = std::integer_sequence<int, 64, 96, 128, 192, 256>;

// Calls run(T{}, width) with the element type and, as a constant, the first width that holds both head sizes.
template <int... Widths, class Run>
void with_type_and_width(const Params& p, std::integer_sequence<int, Widths...>, Run run) {
  const int widest = std::max(p.head_size, p.value_size);
  gpu::with_float_type(p.dtype, [&](auto type) {
    (void)((widest <= Widths && (run(type, std::integral_constant<int, Widths>{}), true)) || ...);
  });
}

}  // namespace twinattn::attention::portable
