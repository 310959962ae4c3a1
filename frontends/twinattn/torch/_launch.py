"""Runs a native op on real tensors: on the current stream, with PyTorch's memory, and with no wait."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinattn import _native
from twinattn._ops.op import Numbers, Op, View, address_of, contiguous_strides

Tensors = dict[str, Tensor]

DTYPES = {name: getattr(torch, name) for name in _native.DTYPES}
_CODES = {dtype: code for code, dtype in enumerate(DTYPES.values())}
_CPU = _native.PLATFORMS.index("cpu")
# PyTorch for ROCm calls its devices and streams "cuda" too.
_GPU = _native.PLATFORMS.index("rocm" if torch.version.hip else "cuda")
_MOST_REMEMBERED = 1024


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value


def _architecture(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    about = torch.cuda.get_device_properties(device)
    return about.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{about.major}{about.minor}"


class Launch:
    """A call with all but its addresses worked out. It serves any tensors of the same metadata, in order."""

    def __init__(self, op: Op, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> None:
        self.name = op.native or op.name
        self.numbers = op.native_numbers(numbers)
        self.may_vary = "deterministic" in op.numbers and "deterministic" not in op.frontend_numbers
        mutated = op.results if op.fills_arguments else op.updates
        self.written = [index for index, name in enumerate(tensors) if name in mutated]
        self.device = tensors[op.inputs[0]].device
        self.index = tensors[op.inputs[0]].get_device()
        self.scratch_bytes = 0

        layouts = [(t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors.values()]
        described = op.describe(tensors, numbers) if wanted else {}
        # Each result's shape, strides and type, and an input just like it, if any: `empty_like` is fastest.
        self.results = []
        for name in wanted:
            shape, dtype = described[name][0], DTYPES[described[name][1]]
            layout: Any = (shape, contiguous_strides(shape), dtype, self.index)
            twin = next((i for i in range(len(tensors)) if layouts[i] == layout), None)
            self.results.append((shape, layout[1], dtype, twin))
            layouts.append(layout)

        # Each native tensor's name, source and offset in bytes, then the rest of its description.
        self.views: list[tuple[Any, ...]] = []
        for source, (name, layout) in enumerate(zip((*tensors, *wanted), layouts, strict=True)):
            shape, strides, dtype, device = layout
            if dtype not in _CODES:
                raise TypeError(f"{op.name}: {name} has the unsupported type {dtype}")
            for part, offset, *view in op.native_views(name, shape, strides, tensors, numbers):
                self.views.append((part, source, offset * dtype.itemsize, _CODES[dtype], device, *view))

        self.fixed_views = {}
        if op.program:
            views = {view[0]: View(_native.DTYPES[view[3]], tuple(view[5]), view[6]) for view in self.views}
            self.program = op.program(views, numbers, _architecture(self.device))
            # It stays in host memory, whatever the device.
            where = address_of(self.program), _CODES[torch.uint8], self.index
            self.fixed_views["program"] = (*where, (len(self.program),), (1,))

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the results."""
        results = []
        for shape, strides, dtype, twin in self.results:
            if twin is None:
                results.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
            else:
                results.append(torch.empty_like(tensors[twin]))
        sources, views, numbers, index = tensors + results, self.fixed_views.copy(), self.numbers, self.index
        for name, source, offset, code, device, shape, strides in self.views:
            views[name] = (sources[source].data_ptr() + offset, code, device, shape, strides)
        if self.may_vary and torch.are_deterministic_algorithms_enabled():
            numbers = numbers | {"deterministic": True}
        if index < 0:
            platform, stream, threads = _CPU, 0, torch.get_num_threads()
        else:
            platform, stream, threads = _GPU, torch._C._cuda_getCurrentRawStream(index), 1

        size, address = self.scratch_bytes, 0
        while True:
            if size:
                # Freeing it on return is safe: the allocator reuses it only for later work on this stream.
                scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
                address = scratch.data_ptr()
            size = _native.run(self.name, views, numbers, platform, index, stream, threads, address, size)
            if not size:
                break
            self.scratch_bytes = size
        if self.written:
            torch.autograd.graph.increment_version([tensors[position] for position in self.written])
        return results
