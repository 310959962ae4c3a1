"""One device's call into the native module, as an XLA FFI custom call."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from twinattn import _native
from twinattn._ops.op import Arrays, Axes, Op, Results, Shape, View, address_of, contiguous_strides

_GPU = _native.PLATFORMS[_native.GPU_PLATFORM]
_TARGET = "twinattn"
# XLA keeps this one out of its command buffers, inside which a kernel cannot wait for a check.
_CHECKED_TARGET = "twinattn_checked"


@dataclass(frozen=True)
class Call:
    """All that is static about a call. Under `vmap` each array has `stacked` more leading axes."""

    op: Op
    inputs: tuple[str, ...]
    numbers: tuple[tuple[str, Any], ...]
    wanted: tuple[str, ...]
    stacked: int = 0

    def single(self, operands: Any) -> Arrays:
        """The inputs of one call of the stack, as shapes and types."""
        return {
            name: jax.ShapeDtypeStruct(operand.shape[self.stacked :], operand.dtype)
            for name, operand in zip(self.inputs, operands, strict=True)
        }

    def axes(self, operands: Any) -> Axes:
        stack = "".join(chr(ord("A") + level) for level in range(self.stacked))
        axes = self.op.axes(self.single(operands), dict(self.numbers))
        return {name: stack + axes[name] for name in (*self.inputs, *self.wanted)}

    def stack_shape(self, operands: Any) -> Shape:
        return np.broadcast_shapes(*(operand.shape[: self.stacked] for operand in operands))

    def results(self, operands: Any) -> Results:
        inputs = self.single(operands)
        described = self.op.describe(inputs, dict(self.numbers))
        described |= {name: (inputs[name].shape, str(inputs[name].dtype)) for name in self.op.updates}
        stack = self.stack_shape(operands)
        return {name: ((*stack, *described[name][0]), described[name][1]) for name in self.wanted}

    def restacked(self, levels: int) -> "Call":
        return replace(self, stacked=levels)


def _check_ffi_version() -> None:
    """XLA would refuse the handlers too, but only when it starts a backend, which then fails for good."""
    import jaxlib

    header = Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
    if not header.exists():
        return
    lines = (
        line.split() for line in header.read_text().splitlines() if line.startswith("#define XLA_FFI_API_M")
    )
    defined = {words[1]: int(words[2]) for words in lines}
    offered = (defined.get("XLA_FFI_API_MAJOR"), defined.get("XLA_FFI_API_MINOR", 0))
    built = _native.xla_api_version()
    if offered[0] is not None and (offered[0] != built[0] or offered[1] < built[1]):
        raise ImportError(
            f"twinattn was built for XLA's FFI {built[0]}.{built[1]}, but jaxlib {jaxlib.__version__} offers "
            f"{offered[0]}.{offered[1]}: upgrade jax, or rebuild twinattn against it with "
            "`pip install --no-build-isolation .`"
        )


def _register_handlers() -> None:
    _check_ffi_version()
    jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(False, False), platform="cpu")
    if _GPU != "cpu":
        jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(True, True), platform=_GPU.upper())
        jax.ffi.register_ffi_target(_CHECKED_TARGET, _native.xla_handler(True, False), platform=_GPU.upper())


def _views(call: Call, avals: Any) -> dict[str, tuple[int, int, Shape, Shape]]:
    """Each native tensor's buffer, offset, shape and strides. An updated input gives way to its result."""
    inputs = call.single(avals[: len(call.inputs)])
    views: dict[str, tuple[int, int, Shape, Shape]] = {}
    for buffer, (name, aval) in enumerate(zip((*call.inputs, *call.wanted), avals, strict=True)):
        parts = call.op.native_views(
            name, aval.shape, contiguous_strides(aval.shape), inputs, dict(call.numbers)
        )
        views |= {part: (buffer, offset, shape, strides) for part, offset, shape, strides in parts}
    return views


def _architecture(platform: str) -> str:
    if platform == "cpu":
        return platform
    capability = str(jax.local_devices(backend=platform)[0].compute_capability)
    return (
        capability.split(":")[0] if platform == "rocm" else "sm_" + capability.replace(".", "").rstrip("af")
    )


def _lower(platform: str, context: Any, *operands: Any, call: Call) -> Any:
    op, avals = call.op, (*context.avals_in, *context.avals_out)
    name, views = op.native or op.name, _views(call, avals)
    numbers = op.native_numbers(dict(call.numbers))
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # XLA aligns every buffer to at least this, and the sizing pass reads no memory.
    base = 256
    tensors = {}
    for part, (buffer, offset, shape, strides) in views.items():
        dtype = avals[buffer].dtype
        tensors[part] = (base + offset * dtype.itemsize, _native.DTYPES.index(str(dtype)), -1, shape, strides)
    attributes = {}
    if op.program:
        described = {part: View(str(avals[view[0]].dtype), *view[2:]) for part, view in views.items()}
        attributes["program"] = program = op.program(described, dict(call.numbers), _architecture(platform))
        tensors["program"] = (address_of(program), _native.DTYPES.index("uint8"), -1, (len(program),), (1,))
    needed = _native.scratch_bytes(name, tensors, numbers, _native.PLATFORMS.index(platform), threads)
    scratch = jax.core.ShapedArray((needed,), np.dtype(np.uint8))

    checked = platform != "cpu" and os.environ.get("TWINATTN_CHECK") == "1"
    rule = jax.ffi.ffi_lowering(
        _CHECKED_TARGET if checked else _TARGET,
        operand_output_aliases={call.inputs.index(name): call.wanted.index(name) for name in op.updates},
    )
    packed = [
        n
        for buffer, offset, shape, strides in views.values()
        for n in (buffer, offset, len(shape), *shape, *strides)
    ]
    return rule(
        context.replace(avals_out=[*context.avals_out, scratch]),
        *operands,
        op=name,
        tensor_names=" ".join(views),
        views=np.array(packed, np.int64),
        number_names=" ".join(numbers),
        # An empty array would not be typed as an array of doubles.
        numbers=np.array([*numbers.values()] or [0], np.float64),
        threads=np.int64(threads),
        **attributes,
    )[:-1]


def _result_types(*operands: Any, call: Call) -> list[Any]:
    """Typed after the first operand, which says along which axes of a `shard_map` they vary."""
    lead = operands[0]
    return [
        lead.update(
            shape=shape,
            dtype=jax.numpy.dtype(dtype),
            weak_type=False,
            sharding=lead.sharding.update(spec=jax.sharding.PartitionSpec()),
        )
        for shape, dtype in call.results(operands).values()
    ]


@partial(jax.jit, static_argnames="call")
def _compiled(*operands: jax.Array, call: Call) -> list[jax.Array]:
    return launch.bind(*operands, call=call)


def _run_eagerly(*operands: jax.Array, call: Call) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


# A primitive rather than `ffi_call`, because the scratch depends on the platform, known only when lowering.
launch = Primitive("twinattn")
launch.multiple_results = True
launch.def_abstract_eval(_result_types)
launch.def_impl(_run_eagerly)
_register_handlers()
for _platform in _native.PLATFORMS:
    try:
        mlir.register_lowering(launch, partial(_lower, _platform), platform=_platform)
    except NotImplementedError:  # a platform that this JAX does not know cannot be lowered for
        continue
