#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

// Softmax over the last axis, at any rank from 1 and any strides.
//
//   forward    x, out; an optional boolean mask of x's rank that broadcasts to it
//   backward   out, dout, dx; an element whose weight is 0 gets 0, and its dout is ignored
//   both       numbers scale, causal, q_offset and backend; optional integers q_offsets, which broadcast to
//              all but the last two axes
namespace twinattn::softmax {

void forward_op(const Arguments& arguments, Context& context);
void backward_op(const Arguments& arguments, Context& context);

}  // namespace twinattn::softmax
