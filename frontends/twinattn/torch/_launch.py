"""Runs a native op on real tensors: on the current stream, with PyTorch's memory, and with no wait."""

import torch
from torch import Tensor

from twinattn import _native
from twinattn._ops.op import Numbers

Tensors = dict[str, Tensor]

DTYPES = {name: getattr(torch, name) for name in _native.DTYPES}
_CODES = {dtype: code for code, dtype in enumerate(DTYPES.values())}
_CPU = _native.PLATFORMS.index("cpu")
# PyTorch for ROCm calls its devices and streams "cuda" too.
_GPU = _native.PLATFORMS.index("rocm" if torch.version.hip else "cuda")


def launch(op: str, tensors: Tensors, numbers: Numbers, scratch_bytes: int = 0) -> int:
    """Returns the bytes of scratch used. Passing them back for a like call saves asking the kernel."""
    views = {}
    try:
        for name, tensor in tensors.items():
            device = tensor.get_device()
            views[name] = (tensor.data_ptr(), _CODES[tensor.dtype], device, tensor.shape, tensor.stride())
    except KeyError:
        raise TypeError(f"{op}: {name} has the unsupported type {tensor.dtype}") from None

    # The native side refuses tensors that are not all on this device.
    if device < 0:
        platform, stream, threads = _CPU, 0, torch.get_num_threads()
    else:
        platform, stream, threads = _GPU, torch._C._cuda_getCurrentRawStream(device), 1
    while True:
        # Freeing it on return is safe: the allocator reuses it only for later work on this stream.
        scratch = tensor.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        address = 0 if scratch is None else scratch.data_ptr()
        needed = _native.run(op, views, numbers, platform, device, stream, threads, address, scratch_bytes)
        if not needed:
            return scratch_bytes
        scratch_bytes = needed
