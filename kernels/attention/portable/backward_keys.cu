#include "kernels/attention/portable/backward_keys_kernel.h"
#include "kernels/attention/portable/backward_tilings.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {

void write_key_gradients(const Params& p, const Gradients& g, const Workspace& workspace, Context& context) {
  with_type_and_width(p, [&](auto type, auto width) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value;
    if constexpr (sizeof(T) == 2 && !TWINATTN_AMD) {
      // Without a map both variants take the same scratch, so an unknown GPU may be sized as either.
      using Plain = decltype(plain_backward_tiling<T, kWidth>());
      if (!p.is_general() && !context.sizing &&
          Plain::kSharedBytes <= gpu::device_info(context.device).shared_bytes) {
        return launch_backward_keys<Plain>(p, g, workspace, context);
      }
    }
    using General = decltype(general_backward_tiling<T, kWidth>());
    static_assert(General::kSharedBytes <= gpu::kMaxSharedBytes);
    launch_backward_keys<General>(p, g, workspace, context);
  });
}

}  // namespace twinattn::attention::portable
