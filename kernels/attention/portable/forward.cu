#include "kernels/attention/backends.h"
#include "kernels/attention/portable/forward_kernel.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {

void forward(const Params& p, Context& context) {
  const bool ordinary_scale = p.scale.narrow > 1e-20f && p.scale.narrow < 1e20f;
  if (size_of(p.dtype) == 2 && ordinary_scale && !p.is_general()) {
    return with_type_and_width(p, PlainWidths{}, [&](auto type, auto width) {
      if constexpr (sizeof(type) == 2) {
        launch_forward<decltype(plain_forward_tiling<decltype(type), decltype(width)::value>())>(p, context);
      }
    });
  }
  with_type_and_width(p, GeneralWidths{}, [&](auto type, auto width) {
    launch_forward<decltype(general_forward_tiling<decltype(type), decltype(width)::value>())>(p, context);
  });
}

}  // namespace twinattn::attention::portable
