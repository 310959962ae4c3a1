#include "kernels/layout/portable.h"

#include "kernels/layout/transfer_gpu.h"

namespace twinattn::layout::portable {

void convert(const Transfer<PadRoute>& transfer, const Context& context) {
  transfer_on_gpu(transfer, context);
}

void convert(const Transfer<PackRoute>& transfer, const Context& context) {
  transfer_on_gpu(transfer, context);
}

}  // namespace twinattn::layout::portable
