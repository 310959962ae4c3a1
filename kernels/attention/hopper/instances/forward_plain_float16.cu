#include "kernels/attention/hopper/forward_pass.h"

namespace twinattn::attention::hopper {
template void run_forward<gpu::Half, false>(const Params&, Context&);
}
