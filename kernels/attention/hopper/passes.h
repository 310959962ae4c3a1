#pragma once

#include "kernels/attention/hopper/row_terms.h"

// The entry points that are compiled in files of their own, so that they build in parallel.
namespace twinattn::attention::hopper {

template <class T, bool kGeneral>
void run_forward(const Params& p, Context& context);

// Writes dq, dk and dv. The dk and dv of `g` have one head for every `heads_per_item` query heads.
template <class T, bool kGeneral>
QueryTiles run_backward(const Params& p, const Gradients& g, int heads_per_item, Context& context);

void write_bias_gradient(const Params& p, const Gradients& g, const QueryTiles& query_tiles,
                         Context& context);

}  // namespace twinattn::attention::hopper
