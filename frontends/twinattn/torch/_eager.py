"""When a call may skip the dispatcher."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)

is_compiling = torch.compiler.is_compiling
transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_is_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage


def is_observed() -> bool:
    """Whether a tracer, mode, transform or profiler is active, which sees only what the dispatcher sees."""
    return (
        is_compiling()
        or transforms_active()
        or _dispatch_modes() > 0
        or _function_modes()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether nothing would notice if a call skipped the dispatcher, which costs more than a small kernel."""
    if is_observed():
        return False
    for tensor in tensors:
        if type(tensor) not in ORDINARY_TYPES or not _has_storage(tensor):
            return False
        # These are not what their memory holds until the dispatcher writes them out.
        if tensor.is_neg() or tensor._is_zerotensor():
            return False
    return tensor.is_cuda or tensor.is_cpu
