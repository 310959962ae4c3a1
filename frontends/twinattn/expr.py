"""The functions that a `score_fn` or a `mask_fn` may call. Each takes traced values and plain numbers."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from twinattn._custom.picture import MaskPicture, draw_mask
from twinattn._custom.values import RECORDERS, Expr, apply, select, tape_of

__all__ = [
    "Expr",
    "MaskPicture",
    "abs",
    "ceil",
    "clip",
    "cos",
    "draw_mask",
    "exp",
    "exp2",
    "floor",
    "log",
    "log2",
    "maximum",
    "minimum",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "to_float",
    "to_int",
    "where",
]

# The largest float32 that int32 can hold.
_LARGEST_INT = 2.0**31 - 128
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _recorded(function: _Function) -> _Function:
    name = function.__name__

    @functools.wraps(function)
    def call(*values: Any, **named: Any) -> Any:
        for recorder in RECORDERS:
            if (stand_in := recorder(name, values, named)) is not None:
                return stand_in
        return function(*values, **named)

    return cast(_Function, call)


def _of_reals(operation: str, plain: Callable[[float], float], x: Any) -> Any:
    return float(plain(x)) if tape_of(x) is None else apply(operation, x, at_least="real")


@_recorded
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """The value that is not chosen may be NaN or infinite: it affects neither the result nor a gradient."""
    return select(condition, if_true, if_false)


@_recorded
def abs(x: Any) -> Any:
    return builtins.abs(x) if tape_of(x) is None else apply("abs", x)


@_recorded
def minimum(x: Any, y: Any) -> Any:
    return min(x, y) if tape_of(x, y) is None else apply("minimum", x, y)


@_recorded
def maximum(x: Any, y: Any) -> Any:
    return max(x, y) if tape_of(x, y) is None else apply("maximum", x, y)


@_recorded
def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


@_recorded
def floor(x: Any) -> Any:
    """A float, as is `ceil`. `to_int` makes an index of it."""
    return _of_reals("floor", math.floor, x)


@_recorded
def ceil(x: Any) -> Any:
    return -floor(-to_float(x))


@_recorded
def sqrt(x: Any) -> Any:
    return _of_reals("sqrt", math.sqrt, x)


@_recorded
def exp(x: Any) -> Any:
    return _of_reals("exp", math.exp, x)


@_recorded
def exp2(x: Any) -> Any:
    return _of_reals("exp2", lambda power: 2.0**power, x)


@_recorded
def log(x: Any) -> Any:
    return _of_reals("log", math.log, x)


@_recorded
def log2(x: Any) -> Any:
    """Rounded like any float: at a power of two it may fall just short of the whole number."""
    return log(x) / math.log(2)


@_recorded
def tanh(x: Any) -> Any:
    return _of_reals("tanh", math.tanh, x)


@_recorded
def sigmoid(x: Any) -> Any:
    small = exp(where(x < 0, x, -x))
    return where(x < 0, small, 1) / (1 + small)


@_recorded
def sin(x: Any) -> Any:
    return _of_reals("sin", math.sin, x)


@_recorded
def cos(x: Any) -> Any:
    return _of_reals("cos", math.cos, x)


@_recorded
def to_float(x: Any) -> Any:
    tape = tape_of(x)
    return float(x) if tape is None else tape.lift(x, "real")


@_recorded
def to_int(x: Any) -> Any:
    """Rounds a float toward zero, to an int32. It saturates, and NaN gives 0."""
    tape = tape_of(x)
    if tape is None:
        return int(x)
    x = tape.lift(x, "int32")
    if x.kind != "real":
        return x
    return tape.add("cast", "int32", where(x == x, clip(x, -_LARGEST_INT, _LARGEST_INT), 0))
