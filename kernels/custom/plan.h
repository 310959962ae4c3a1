#pragma once

#include "kernels/core/arguments.h"
#include "kernels/core/context.h"

namespace twinattn::custom {

// Queues the steps that frontends/twinattn/_custom/plan.py has encoded in `program`. They carry their
// kernels' machine code, so a call that a framework has cached on disk needs nothing from the process that
// made it.
void run_plan(const Arguments& arguments, Context& context);

}  // namespace twinattn::custom
