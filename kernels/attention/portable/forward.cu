#include "kernels/attention/backends.h"
#include "kernels/attention/portable/forward_kernel.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {

void forward(const Params& p, Context& context) {
  const bool ordinary_scale = p.scale.narrow > 1e-20f && p.scale.narrow < 1e20f;
  with_type_and_width(p, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value;
    if constexpr (sizeof(T) == 2) {
      if (ordinary_scale && !p.is_general())
        return launch_forward<decltype(plain_forward_tiling<T, kWidth>())>(p, context);
    }
    launch_forward<decltype(general_forward_tiling<T, kWidth>())>(p, context);
  });
}

}  // namespace twinattn::attention::portable
