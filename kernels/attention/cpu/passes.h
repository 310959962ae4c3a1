#pragma once

#include "kernels/attention/sequence.h"
#include "kernels/core/context.h"
#include "kernels/cpu/isa.h"

// The passes that are compiled for each instruction set. The order of every sum follows from the shapes
// alone, so that neither the thread count nor the strides change a bit of any result.
namespace twinattn::attention::cpu {

using namespace twinattn::cpu;

// A sequence with so few queries would leave most lanes of a query tile idle.
TWINATTN_HOST_DEVICE int most_decoded_queries(const Params& p) { return greater(8 / p.group, 1); }

// The sequences of at least `shortest` queries, and all padding.
template <Isa>
void forward_pass(const Params& p, int shortest, Context& context);

// The sequences of up to most_decoded_queries(p) queries.
template <Isa>
void decode_pass(const Params& p, Context& context);

template <Isa>
void backward_pass(const Params& p, const Gradients& g, Context& context);

}  // namespace twinattn::attention::cpu
