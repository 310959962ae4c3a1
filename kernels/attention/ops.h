#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

// The attention ops. parse.h lists their arguments.
namespace twinattn::attention {

void forward_op(const Arguments& arguments, Context& context);
void backward_op(const Arguments& arguments, Context& context);
void cached_op(const Arguments& arguments, Context& context);

}  // namespace twinattn::attention
