#pragma once

#include "kernels/attention/hopper/plan.h"
#include "kernels/attention/hopper/row_terms.h"

// The kernels that a plan can name. They are compiled in files of their own, so that they build in parallel.
namespace twinattn::attention::hopper {

template <class T, ForwardKind kKind>
void run_forward(const Params& p, const TilesPlan& plan, Context& context);

void run_decode(const Params& p, const DecodePlan& plan, Context& context);
void run_warp_decode(const Params& p, const WarpDecodePlan& plan, Context& context);

void run_short_forward(const Params& p, const ShortPlan& plan, Context& context);

// Both write dq, dk and dv, which have a head for each part that the plan cuts theirs into. The second writes
// dbias too.
template <class T, bool kGeneral>
QueryTiles run_backward(const Params& p, const Gradients& g, const PassesPlan& plan, Context& context);
void run_short_backward(const Params& p, const Gradients& g, const ShortPlan& plan, Context& context);

void write_bias_gradient(const Params& p, const Gradients& g, const QueryTiles& query_tiles,
                         Context& context);

}  // namespace twinattn::attention::hopper
