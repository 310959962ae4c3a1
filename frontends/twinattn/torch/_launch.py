"""Runs a native op on real tensors: on the current stream, with PyTorch's memory, and with no wait."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinattn import _native
from twinattn._ops.op import Numbers, Op, Shape, View, address_of
from twinattn.torch import _private

Tensors = dict[str, Tensor]
Names = tuple[str, ...]

DTYPES = {name: getattr(torch, name) for name in _native.DTYPES}
# PyTorch for ROCm calls its devices and streams "cuda" too.
GPU_PLATFORM = _native.PLATFORMS.index("rocm" if torch.version.hip else "cuda")


class Host(NamedTuple):
    """What the native side asks of PyTorch. bindings/pytorch_host.h reads the fields in this order."""

    empty_on_cpu: Callable[[Shape, Shape, torch.dtype], Tensor]
    empty_on_current_gpu: Callable[[Shape, Shape, torch.dtype], Tensor]
    empty_on_gpu: Callable[[Shape, Shape, torch.dtype, int], Tensor]
    current_gpu: Callable[[], int]
    current_stream: Callable[[int], int]
    cpu_threads: Callable[[], int]
    gpu_platform: int
    byte_type: torch.dtype


def _empty_on_cpu(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _empty_on_gpu(shape: Shape, strides: Shape, dtype: torch.dtype, index: int | None = None) -> Tensor:
    return torch.empty_strided(
        shape, strides, dtype=dtype, device="cuda" if index is None else f"cuda:{index}"
    )


HOST = Host(
    _private.empty_on_cpu or _empty_on_cpu,
    _private.empty_on_current_gpu or _empty_on_gpu,
    _empty_on_gpu,
    _private.current_gpu,
    _private.current_stream,
    torch.get_num_threads,
    GPU_PLATFORM,
    torch.uint8,
)


def architecture_of(index: int) -> str:
    """Of a GPU, or of the CPU for an index of -1."""
    if index < 0:
        return "cpu"
    about = torch.cuda.get_device_properties(index)
    return about.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{about.major}{about.minor}"


@lru_cache(maxsize=1024)
def _program(op: Op, views: tuple[Any, ...], numbers: tuple[Any, ...], index: int) -> bytes:
    """Its arguments are all that a program is made from, so none can be stale."""
    assert op.program
    named = {name: View(_native.DTYPES[code], shape, strides) for name, code, shape, strides in views}
    return op.program(named, dict(numbers), architecture_of(index))


class Launcher:
    """The way from tensors to an op's kernel. It remembers nothing, as the native side checks every call."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.native_name, self.lead = op.native or op.name, op.inputs[0]
        self.written = op.results if op.fills_arguments else op.updates
        self.translates = bool(op.native_names or op.program or op.frontend_numbers)
        # A forward pass always repeats its bits: there the number asks for batch invariance.
        self.may_vary = "deterministic" in op.numbers and "dout" in op.inputs

    def allocate(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        """Contiguous results, for tensors of any kind."""
        lead, described = tensors[self.lead], self.op.describe(tensors, numbers)
        return {name: lead.new_empty(described[name][0], dtype=DTYPES[described[name][1]]) for name in wanted}

    # The same for real tensors, which a subclass may do faster.
    empty_results = allocate

    def launch(self, tensors: Tensors, results: Tensors, numbers: Numbers) -> None:
        """Raises a `RuntimeError`, before it writes anything, if a tensor is lazy."""
        given, fresh = tensors, results
        if self.translates:
            given, fresh, numbers = self._translated(tensors, results, numbers)
        if self.may_vary and torch.are_deterministic_algorithms_enabled():
            numbers = numbers | {"deterministic": True}
        _native.run(self.native_name, given, fresh, numbers, HOST)
        if self.written and not results:
            torch.autograd.graph.increment_version([tensors[n] for n in self.written if n in tensors])

    def _translated(
        self, tensors: Tensors, results: Tensors, numbers: Numbers
    ) -> tuple[dict[str, Any], dict[str, Any], Numbers]:
        """The same three, as the native op takes them."""
        op = self.op
        given, fresh = self._renamed(tensors, tensors, numbers), self._renamed(results, tensors, numbers)
        if op.program:
            described = [(name, _native.describe(name, t)) for name, t in (given | fresh).items()]
            views = tuple([(name, code, *layout) for name, (_, code, _, *layout) in described])
            index = tensors[self.lead].get_device()
            # It stays in host memory, whatever the device.
            program = _program(op, views, tuple(numbers.items()), index)
            given["program"] = (
                address_of(program),
                _native.DTYPES.index("uint8"),
                index,
                (len(program),),
                (1,),
            )
        return given, fresh, op.native_numbers(numbers) if op.frontend_numbers else numbers

    def _renamed(self, group: Tensors, tensors: Tensors, numbers: Numbers) -> dict[str, Any]:
        """`group` under the native op's names. A tensor that holds several becomes their descriptions."""
        renamed: dict[str, Any] = group.copy()
        for name, parts in self.op.native_names.items():
            if name not in group:
                continue
            tensor = renamed.pop(name)
            if len(parts) == 1:
                renamed[parts[0]] = tensor
                continue
            address, code, index, whole, steps = _native.describe(f"{self.op.name}: {name}", tensor)
            for part, offset, shape, strides in self.op.native_views(name, whole, steps, tensors, numbers):
                renamed[part] = address + offset * tensor.itemsize, code, index, shape, strides
        return renamed
