"""The softmax ops and their checks. kernels/softmax/ops.h has the native side."""

from collections.abc import Callable
from typing import Any

from twinattn._ops.checks import FLOATS, Checker, dtype_of
from twinattn._ops.op import BATCH, HEADS, WHOLE, Array, Arrays, Axes, Numbers, Op, Results

_MAX_RANK = 8
_ROW_LETTERS = BATCH + HEADS + "ijklm"
_NUMBERS = {"scale": float, "causal": bool, "q_offset": int, "backend": int}


def describe_like(source: str, result: str) -> Callable[[Arrays, Numbers], Results]:
    """The shape rule of an op whose one result is like one of its inputs."""
    return lambda arrays, numbers: {result: (tuple(arrays[source].shape), dtype_of(arrays[source]))}


def _axes(arrays: Arrays, numbers: Numbers) -> Axes:
    rank = arrays["x" if "x" in arrays else "out"].ndim
    # A causal row must know its index, so the queries stay together.
    split = _ROW_LETTERS[: max(rank - (2 if numbers.get("causal") else 1), 0)]
    return {**dict.fromkeys(("x", "mask", "out", "dout", "dx"), split.ljust(rank, WHOLE)), "q_offsets": split}


BACKWARD = Op(
    "softmax_backward",
    inputs=("out", "dout"),
    optional_inputs=("q_offsets",),
    results=("dx",),
    numbers=_NUMBERS,
    describe=describe_like("out", "dx"),
    axes=_axes,
)

FORWARD = Op(
    "softmax_forward",
    inputs=("x",),
    optional_inputs=("mask", "q_offsets"),
    results=("out",),
    numbers=_NUMBERS,
    describe=describe_like("x", "out"),
    axes=_axes,
    backward=BACKWARD,
)


def run_softmax(
    check: Checker, operator: Any, x: Any, *, scale: Any, mask: Any, causal: Any, q_offset: Any, backend: Any
) -> Array:
    """`operator` is the framework's for FORWARD."""
    x, causal = check.array("x", x, FLOATS), check.flag("causal", causal)
    whole_axes = 2 if causal else 1
    if not whole_axes <= x.ndim <= _MAX_RANK:
        check.wrong_value(
            f"x must have a rank between {whole_axes} and {_MAX_RANK}{' when causal' if causal else ''}, "
            f"got shape {tuple(x.shape)}"
        )
    arrays: Arrays = {"x": x}
    numbers: Numbers = {"scale": check.real("scale", scale)}
    if backend is not None:
        numbers["backend"] = check.backend(backend)
    if mask is not None:
        mask = check.mask(mask, "; add an additive mask to x, as a bias")
        if x.ndim == 4 and mask.ndim == 3:
            check.wrong_value(
                "mask of rank 3 is ambiguous: make it (B, 1, Sq, Sk) or (1, H, Sq, Sk), "
                f"got shape {tuple(mask.shape)}"
            )
        arrays["mask"] = check.broadcastable("mask", mask, tuple(x.shape), "x's shape")

    batch = x.shape[0] if x.ndim > 2 else 1
    if causal:
        numbers["causal"] = True
        check.q_offset(q_offset, batch, arrays, numbers)
    else:
        check.q_offset(q_offset, batch, {}, {})

    # `vmap` needs a batch axis to fold its own into.
    lacks_batch = x.ndim == whole_axes
    if lacks_batch:
        arrays = {name: array if name == "q_offsets" else array[None] for name, array in arrays.items()}
    if "q_offsets" in arrays and x.ndim > 3:
        arrays["q_offsets"] = arrays["q_offsets"][(..., *[None] * (x.ndim - 3))]
    out = operator(arrays, numbers)["out"]
    return out.squeeze(0) if lacks_batch else out
