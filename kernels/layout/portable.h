#pragma once

#include "kernels/core/context.h"
#include "kernels/layout/routes.h"

namespace twinattn::layout::portable {

void convert(const Transfer<PadRoute>& transfer, const Context& context);
void convert(const Transfer<PackRoute>& transfer, const Context& context);

}  // namespace twinattn::layout::portable
