#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

// Attention with the user's score and mask. The arguments are those of attention/parse.h (q, k, v, out, lse,
// stats, layout, scale, and the backward pass's), and:
//
//   program               bytes in host memory: on the CPU expression.h's code, on a GPU plan.h's launches
//   array0, array1, ...   what the expressions index: boolean, integer or real
//   darray0, ...          their gradients, contiguous; optional
//   batch_ids, head_ids   the b and h that the expressions see
namespace twinattn::custom {

void forward_op(const Arguments& arguments, Context& context);
void backward_op(const Arguments& arguments, Context& context);

}  // namespace twinattn::custom
