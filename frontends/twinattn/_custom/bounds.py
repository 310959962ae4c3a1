"""Decides a mask for a whole tile by interval arithmetic, at the cost of its sides and not of its area.

A value that depends on i alone or on j alone has exact bounds. The rules below combine them, and where there
is none the bounds are the whole kind's, so the tile stays undecided and its pairs are looked at one by one.
"""

import operator
from functools import partial, reduce
from typing import Any

from twinattn._custom.graph import Graph, Node, graph_of, replay
from twinattn._custom.values import Expr, Tape, apply, select

# Integers are bounded in int64, where int32 arithmetic cannot overflow.
Interval = tuple[Any, ...]

_WHOLE = {"bool": (False, True), "int32": (-(1 << 31), (1 << 31) - 1), "int64": (-(1 << 63), (1 << 63) - 1)}


def _hull(*values: Expr) -> Interval:
    if values[0].kind == "bool":
        return reduce(operator.and_, values), reduce(operator.or_, values)
    return tuple(reduce(partial(apply, end), values) for end in ("minimum", "maximum"))


def _logical(operation: str, x: Interval, y: Interval) -> Interval:
    if operation in ("bitwise_and", "bitwise_or"):
        return apply(operation, x[0], y[0], at_least="bool"), apply(operation, x[1], y[1], at_least="bool")
    if operation == "bitwise_xor":
        return _hull(*(a ^ b for a in x for b in y))
    if operation == "equal":
        return (x[1] <= y[0]) & (y[1] <= x[0]), (x[0] <= y[1]) & (y[0] <= x[1])
    return apply(operation, x[1], y[0], kind="bool"), apply(operation, x[0], y[1], kind="bool")


def _arithmetic(operation: str, x: Interval, y: Any = None) -> tuple[Interval, Any] | None:
    """Bounds that ignore overflow, and the condition under which they hold."""
    if operation == "abs":
        return (apply("maximum", apply("maximum", x[0], -x[1]), 0), apply("maximum", -x[0], x[1])), True
    if operation == "add":
        return (x[0] + y[0], x[1] + y[1]), True
    if operation == "subtract":
        return (x[0] - y[1], x[1] - y[0]), True
    if operation == "multiply":
        return _hull(*(a * b for a in x for b in y)), True
    if operation == "floor_divide":
        return (x[0] // y[0], x[1] // y[0]), (y[0] == y[1]) & (y[0] > 0)
    return None


def _combine(tape: Tape, node: Node, operands: list[Interval]) -> Interval | None:
    operation = node.operation
    if operation == "cast":
        return tuple(tape.lift(end, "int64") for end in operands[0])
    if operation == "where":
        (certain, possible), x, y = operands
        either = _hull(*x, *y)
        return tuple(select(certain, x[end], select(possible, either[end], y[end])) for end in (0, 1))
    if operation in ("minimum", "maximum"):
        return tuple(apply(operation, a, b) for a, b in zip(*operands, strict=True))
    if node.kind == "bool" and operation != "load":
        return _logical(operation, *operands)
    if node.kind == "int32" and operation != "load" and (found := _arithmetic(operation, *operands)):
        (low, high), holds = found
        least, most = _WHOLE["int32"]
        holds = (low >= least) & (high <= most) & holds
        return select(holds, low, least), select(holds, high, most)
    return None


def tile_bounds(mask: Graph) -> Graph:
    """Whether all of a tile's pairs are certainly visible, and whether any may be."""
    tape, values = replay(mask)
    intervals: list[Any] = []
    for node, value in zip(mask.nodes, values, strict=True):
        sides = len(node.inputs & {"i", "j"})
        operands = [intervals[operand] for operand in node.operands]
        if node.kind == "real":
            intervals.append(None)
            continue
        if sides == 0:
            interval: Any = (value, value)
        elif sides == 1:
            whole = tape.lift(value, "int32")
            interval = [tape.add(end, whole.kind, whole) for end in ("low", "high")]
            interval = [end > 0 for end in interval] if node.kind == "bool" else interval
        else:
            bounded = all(operand is not None for operand in operands)
            interval = (bounded and _combine(tape, node, operands)) or _WHOLE[node.kind]
        intervals.append([tape.lift(end, "bool" if node.kind == "bool" else "int64") for end in interval])
    return graph_of(tape, intervals[mask.results[0]])
