"""The stand-ins that a user's function is called with. Their operators write to a tape."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

# An operation on two kinds works in the later one. "real" is the accumulator's type.
KINDS = ("bool", "int32", "int64", "real")
_LARGEST_UNROLLED_POWER = 64
# A framework's compiler may call a function with stand-ins of its own. Given the name and the arguments of a
# function of twinattn.expr, its recorder returns a stand-in for the result, or None if it has no part in it.
RECORDERS: list[Callable[[str, tuple[Any, ...], dict[str, Any]], Any]] = []


class Tape:
    """One line for each distinct value: its operation, kind, operands and detail.

    `settle` turns a framework's symbolic number into a Python one, and leaves anything else alone.
    """

    def __init__(self, settle: Callable[[Any], Any] = lambda value: value) -> None:
        self.settle = settle
        self.lines: dict[str, int] = {}
        self.used: set[int] = set()

    def add(self, operation: str, kind: str, *operands: "Expr", detail: str = "") -> "Expr":
        for operand in operands:
            self.used.add(operand.index)
        line = f"{operation} {kind} {','.join([str(operand.index) for operand in operands])} {detail}"
        if line not in self.lines:
            self.lines[line] = len(self.lines)
        return Expr(self, self.lines[line], kind)

    def lift(self, value: Any, at_least: str = "bool") -> "Expr":
        """`value` on this tape, widened to a kind."""
        if isinstance(value, Expr):
            if value.tape is not self:
                raise TypeError("it uses a traced value that was kept from another call")
            return value if _widest(value.kind, at_least) == value.kind else self.add("cast", at_least, value)
        value = self.settle(value)
        kind = _widest(_kind_of(value), at_least)
        return self.add("constant", kind, detail=repr(float(value) if kind == "real" else int(value)))

    def alike(self, values: tuple[Any, ...], at_least: str) -> list["Expr"]:
        for value in values:
            at_least = _widest(at_least, _kind_of(self.settle(value)))
        return [self.lift(value, at_least) for value in values]


def _widest(kind: str, other: str) -> str:
    return kind if KINDS.index(kind) >= KINDS.index(other) else other


def _kind_of(value: Any) -> str:
    if isinstance(value, Expr):
        return value.kind
    if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):
        return "bool"
    if isinstance(value, (int, Integral)):
        if not -(1 << 63) <= int(value) < 1 << 63:
            raise TypeError(f"the integer {value} does not fit 64 bits")
        return "int32" if -(1 << 31) <= int(value) < 1 << 31 else "int64"
    if isinstance(value, (float, Real)):
        return "real"
    if isinstance(value, TracedArray):
        value.refuse_whole()
    if hasattr(value, "shape"):
        raise TypeError("it uses an array that is not among its arguments")
    raise TypeError(f"expected a number or a traced value, got {type(value).__name__}")


def tape_of(*values: Any) -> Tape | None:
    for value in values:
        if isinstance(value, (Expr, TracedArray)):
            return value.tape
    return None


def apply(operation: str, *values: Any, at_least: str = "int32", kind: str = "") -> "Expr":
    """One of `values` must be traced. The result has their common kind unless `kind` is given."""
    tape = tape_of(*values)
    assert tape is not None
    operands = tape.alike(values, at_least)
    if operands[0].kind == "real" and operation.startswith(("bitwise", "left", "right")):
        raise TypeError(f"{operation} takes integers or truth values, got a float (& binds tighter than <)")
    return tape.add(operation, kind or operands[0].kind, *operands)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    tape = tape_of(condition, if_true, if_false)
    if tape is None:
        return if_true if condition else if_false
    condition = tape.lift(condition)
    if condition.kind != "bool":
        raise TypeError(f"the condition of where must be a truth value, got {condition.kind}")
    choices = tape.alike((if_true, if_false), "bool")
    return tape.add("where", choices[0].kind, condition, *choices)


def _either_is_real(x: Any, y: Any) -> bool:
    tape = tape_of(x, y)
    assert tape is not None
    return "real" in (_kind_of(tape.settle(x)), _kind_of(tape.settle(y)))


def _floor_divide(x: Any, y: Any) -> "Expr":
    if _either_is_real(x, y):
        return apply("floor", apply("divide", x, y, at_least="real"))
    return apply("floor_divide", x, y)


def _remainder(x: Any, y: Any) -> "Expr":
    if _either_is_real(x, y):
        return x - _floor_divide(x, y) * y
    return apply("remainder", x, y)


def _power(base: Any, exponent: Any) -> "Expr":
    if not isinstance(base, Expr):
        base = exponent.tape.settle(base)
        if _kind_of(base) == "bool" or not base > 0:
            raise TypeError(f"the base of a traced exponent must be positive, got {base}")
        return apply("exp2", exponent * math.log2(base))
    exponent = base.tape.settle(exponent)
    if _kind_of(exponent) and not isinstance(exponent, Expr) and float(exponent).is_integer():
        if abs(exponent) > _LARGEST_UNROLLED_POWER:
            raise TypeError(f"a whole exponent must be at most {_LARGEST_UNROLLED_POWER}, got {exponent}")
        base = base.tape.lift(base, "real" if exponent < 0 else _kind_of(exponent))
        product = base if exponent else base.tape.lift(1, base.kind)
        for _ in range(abs(int(exponent)) - 1):
            product = product * base
        return 1 / product if exponent < 0 else product
    logarithm = apply("log", base, at_least="real")
    return apply("exp", select((logarithm == -math.inf) & (exponent == 0), 0, exponent * logarithm))


def _operators(function: Callable[[Any, Any], "Expr"]) -> tuple[Any, Any]:
    """An operator and its reflection."""
    return lambda x, y: function(x, y), lambda x, y: function(y, x)


def _binary(operation: str, at_least: str = "int32", kind: str = "") -> tuple[Any, Any]:
    return _operators(lambda x, y: apply(operation, x, y, at_least=at_least, kind=kind))


class Expr:
    """A number or a truth value that differs from one query and key to the next."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to these operators

    def __init__(self, tape: Tape, index: int, kind: str) -> None:
        self.tape, self.index, self.kind = tape, index, kind

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide", "real")
    __floordiv__, __rfloordiv__ = _operators(_floor_divide)
    __mod__, __rmod__ = _operators(_remainder)
    __pow__, __rpow__ = _operators(_power)
    __and__, __rand__ = _binary("bitwise_and", "bool")
    __or__, __ror__ = _binary("bitwise_or", "bool")
    __xor__, __rxor__ = _binary("bitwise_xor", "bool")
    __lshift__, __rlshift__ = _binary("left_shift")
    __rshift__, __rrshift__ = _binary("right_shift")
    __lt__, __gt__ = _binary("less", kind="bool")
    __le__, __ge__ = _binary("less_equal", kind="bool")

    def __eq__(self, other: Any) -> "Expr":  # type: ignore[override]
        return apply("equal", self, other, kind="bool")

    def __ne__(self, other: Any) -> "Expr":  # type: ignore[override]
        return ~apply("equal", self, other, kind="bool")

    def __invert__(self) -> "Expr":
        return self ^ (True if self.kind == "bool" else -1)

    def __neg__(self) -> "Expr":
        return self * -1 if self.kind == "real" else 0 - self

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Python needs a traced value's truth (in `if`, `and`, `or`, `not`, `min`, `max` or `a < b < c`), "
            "which differs from pair to pair: use expr.where, &, |, ~, expr.minimum or expr.maximum"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no single number to give to `int`, `float`, `range`, `math`, or a list or an "
            "array that is not among the arguments: use expr.to_int or expr.to_float to convert it"
        )

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a traced value was handed to a function of NumPy or of a framework")

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"


class TracedArray:
    """One of `arrays`, with the indices that it has been given so far."""

    def __init__(self, tape: Tape, slot: int, kind: str, rank: int, indices: tuple[Expr, ...] = ()) -> None:
        self.tape, self.slot, self.kind, self.rank, self.indices = tape, slot, kind, rank, indices
        self.ndim = rank - len(indices)

    @property
    def shape(self) -> tuple[Expr, ...]:
        axes = range(len(self.indices), self.rank)
        return tuple([self.tape.add("size", "int32", detail=f"{self.slot},{axis}") for axis in axes])

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices
        for part in key if isinstance(key, tuple) else (key,):
            index = self.tape.lift(part)
            if index.kind not in ("int32", "int64"):
                raise TypeError(f"an index of arrays[{self.slot}] must be an integer, got {index.kind}")
            indices += (index,)
        if len(indices) > self.rank:
            raise TypeError(f"arrays[{self.slot}] has rank {self.rank}, got {len(indices)} indices")
        if len(indices) < self.rank:
            return TracedArray(self.tape, self.slot, self.kind, self.rank, indices)
        return self.tape.add("load", self.kind, *indices, detail=str(self.slot))

    def refuse_whole(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(f"arrays[{self.slot}] needs {self.rank} indices, got {len(self.indices)}")

    # Python would otherwise index it without end, or compare it by identity.
    __iter__ = __bool__ = __array__ = __eq__ = __ne__ = refuse_whole
