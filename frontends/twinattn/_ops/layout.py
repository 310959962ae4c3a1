"""The layout conversions and their checks. kernels/layout/ops.h has the native side."""

import math
from dataclasses import replace
from typing import Any

from twinattn._ops.checks import FLOATS, INTEGERS, MAX_TOKENS, Checker, dtype_of
from twinattn._ops.op import Array, Arrays, Axes, Numbers, Op, Results

_TYPES = (*FLOATS, *INTEGERS, "uint32", "uint8", "bool")
# Each op needs one of these, and its gradient the other.
_SIZES = {"max_seqlen": int, "num_tokens": int}


def _source(arrays: Arrays) -> Array:
    return arrays["x" if "x" in arrays else "dout"]


def _describe_padded(arrays: Arrays, numbers: Numbers) -> Results:
    x = _source(arrays)
    shape = (arrays["cu_seqlens"].shape[0] - 1, numbers["max_seqlen"], *x.shape[1:])
    return {"out": (shape, dtype_of(x)), "dx": (shape, dtype_of(x))}


def _describe_packed(arrays: Arrays, numbers: Numbers) -> Results:
    x = _source(arrays)
    shape = (numbers["num_tokens"], *x.shape[2:])
    return {"out": (shape, dtype_of(x)), "dx": (shape, dtype_of(x))}


def _axes(arrays: Arrays, numbers: Numbers) -> Axes:
    # Packed sequences share their token axis, so the heads are what `vmap` folds into, as its batch.
    source, result = (".bd", "..bd") if _source(arrays).ndim == 3 else ("..bd", ".bd")
    return {"x": source, "dout": source, "out": result, "dx": result, "cu_seqlens": "."}


_PAD = Op(
    "thd_to_bshd",
    inputs=("x", "cu_seqlens"),
    results=("out",),
    numbers=_SIZES,
    describe=_describe_padded,
    axes=_axes,
    frontend_numbers=tuple(_SIZES),
)
_PACK = replace(_PAD, name="bshd_to_thd", describe=_describe_packed)


def _with_gradient(op: Op, inverse: Op) -> Op:
    backward = replace(
        inverse,
        name=f"{op.name}_backward",
        inputs=("dout", "cu_seqlens"),
        results=("dx",),
        native=inverse.name,
        native_names={"dout": ("x",), "dx": ("out",)},
    )
    return replace(op, backward=backward)


THD_TO_BSHD = _with_gradient(_PAD, _PACK)
BSHD_TO_THD = _with_gradient(_PACK, _PAD)


def _tokens(check: Checker, x: Any, token_axes: int, meaning: str) -> Array:
    x = check.array("x", x, _TYPES)
    if x.ndim < token_axes:
        check.wrong_value(f"x must be {meaning}, got shape {tuple(x.shape)}")
    return x


def _convert(operator: Any, x: Array, token_axes: int, cu_seqlens: Array, sizes: Numbers) -> Array:
    """A token may have any shape; the kernels see it as (H, D)."""
    token = tuple(x.shape[token_axes:])
    if len(token) != 2:
        x = x.reshape(*x.shape[:token_axes], token[0] if token else 1, math.prod(token[1:]))
    out = operator({"x": x, "cu_seqlens": cu_seqlens}, sizes)["out"]
    return out if len(token) == 2 else out.reshape((*out.shape[:-2], *token))


def run_thd_to_bshd(check: Checker, operator: Any, x: Any, cu_seqlens: Any, max_seqlen: Any) -> Array:
    x, cu_seqlens = _tokens(check, x, 1, "(T, ...)"), check.boundaries("cu_seqlens", cu_seqlens)
    sizes = {"max_seqlen": check.integer("max_seqlen", max_seqlen, 0, MAX_TOKENS), "num_tokens": x.shape[0]}
    return _convert(operator, x, 1, cu_seqlens, sizes)


def run_bshd_to_thd(check: Checker, operator: Any, x: Any, cu_seqlens: Any, num_tokens: Any) -> Array:
    x, cu_seqlens = _tokens(check, x, 2, "(B, S, ...)"), check.boundaries("cu_seqlens", cu_seqlens)
    check.shape("cu_seqlens", cu_seqlens, (x.shape[0] + 1,), "(B + 1,)")
    sizes = {"max_seqlen": x.shape[1], "num_tokens": check.integer("num_tokens", num_tokens, 0, MAX_TOKENS)}
    return _convert(operator, x, 2, cu_seqlens, sizes)
