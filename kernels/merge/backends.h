#pragma once

#include "kernels/core/context.h"
#include "kernels/cpu/isa.h"
#include "kernels/merge/params.h"

namespace twinattn::merge {

template <cpu::Isa>
void run_on_cpu(const Params& p, bool backward, const Context& context);

void run_on_gpu(const Params& p, bool backward, const Context& context);

}  // namespace twinattn::merge
