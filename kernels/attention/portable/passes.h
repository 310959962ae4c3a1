#pragma once

#include "kernels/attention/params.h"
#include "kernels/core/context.h"

// The forward kernels that serve calls with and without a cache, each in its own file.
namespace twinattn::attention::portable {

// Up to a head size of 256 it serves only the features of a call on a cache.
void forward_in_kv_splits(const Params& p, bool on_cache, Context& context);
void wide_forward(const Params& p, bool on_cache, Context& context);

}  // namespace twinattn::attention::portable
