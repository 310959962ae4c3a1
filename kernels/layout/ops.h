#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

// Conversions between packed (T, H, D) and padded (B, S, H, D) tokens of any type and strides. Both take `x`,
// `cu_seqlens` (B + 1,) and `out`, and write all of `out`: padding as 0 and, on a GPU, a sequence that is
// invalid or longer than S as NaN.
namespace twinattn::layout {

void thd_to_bshd_op(const Arguments& arguments, Context& context);
void bshd_to_thd_op(const Arguments& arguments, Context& context);

}  // namespace twinattn::layout
