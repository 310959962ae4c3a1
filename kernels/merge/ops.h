#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

// Joins attention results over disjoint keys. "Real" is float32, or float64 for float64 parts.
//
//   outs, lses     (parts, rows..., D) and real (parts, rows...), contiguous
//   out, lse       the same without the first axis, contiguous
//
// The backward pass takes outs, lses, and dout and dlse (either may be absent) of any strides. It writes the
// contiguous douts and dlses.
namespace twinattn::merge {

void forward_op(const Arguments& arguments, Context& context);
void backward_op(const Arguments& arguments, Context& context);

}  // namespace twinattn::merge
