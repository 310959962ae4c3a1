#include "kernels/attention/hopper/forward_pass.h"

namespace twinattn::attention::hopper {
template void run_forward<gpu::Half, true>(const Params&, Context&);
}
