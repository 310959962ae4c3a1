#include "kernels/attention/portable/backward_keys_kernel.h"
#include "kernels/attention/portable/backward_tilings.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {

void write_key_gradients(const Params& p, const Gradients& g, const Workspace& workspace, Context& context) {
  bool launched = false;
  // Without a map both variants take the same scratch, so sizing need not know the GPU.
  if (!p.is_general() && !context.sizing) {
    with_type_and_width(p, PlainWidths{}, [&]([[maybe_unused]] auto type, [[maybe_unused]] auto width) {
      if constexpr (sizeof(type) == 2 && !TWINATTN_AMD) {
        using Tiling = decltype(plain_backward_tiling<decltype(type), decltype(width)::value>());
        launched = Tiling::kSharedBytes <= gpu::device_info(context.device).shared_bytes;
        if (launched) launch_backward_keys<Tiling>(p, g, workspace, context);
      }
    });
  }
  if (launched) return;
  with_type_and_width(p, GeneralWidths{}, [&](auto type, auto width) {
    using Tiling = decltype(general_backward_tiling<decltype(type), decltype(width)::value>());
    static_assert(Tiling::kSharedBytes <= gpu::kMaxSharedBytes);
    launch_backward_keys<Tiling>(p, g, workspace, context);
  });
}

}  // namespace twinattn::attention::portable
