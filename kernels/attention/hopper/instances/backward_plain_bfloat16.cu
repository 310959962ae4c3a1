#include "kernels/attention/hopper/backward_pass.h"

namespace twinattn::attention::hopper {
template QueryTiles run_backward<gpu::BFloat16, false>(const Params&, const Gradients&, int, Context&);
}
