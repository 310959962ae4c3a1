#pragma once

#include "kernels/core/context.h"
#include "kernels/cpu/isa.h"
#include "kernels/softmax/params.h"

// Each backend takes any strides and writes every element of the output. No tensor is empty.
namespace twinattn::softmax {

enum class Pass { forward, backward };

template <cpu::Isa>
void run_on_cpu(Pass pass, const Params& p, Context& context);

void run_on_gpu(Pass pass, const Params& p, Context& context);

}  // namespace twinattn::softmax
