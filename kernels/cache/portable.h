#pragma once

#include "kernels/cache/route.h"
#include "kernels/core/context.h"

namespace twinattn::cache::portable {

void append(Append transfer, Context& context);

}  // namespace twinattn::cache::portable
