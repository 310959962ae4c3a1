"""Differentiates a score, in forward mode: there the branch that `where` drops cannot leak a NaN."""

import math
from typing import Any

from twinattn._custom.graph import Graph, graph_of, replay
from twinattn._custom.values import Expr, apply, select

# A value's derivative: traced, a plain number, or None for zero.
Tangent = Any


def _partials(operation: str, result: Expr, x: Expr, y: Any = None) -> tuple[Any, ...]:
    """The derivative by each operand. As in both frameworks, a tie shares it equally."""
    if operation in ("minimum", "maximum"):
        share = select(x == y, 0.5, select(x == result, 1.0, 0.0))
        return share, 1 - share
    return {
        "add": lambda: (1.0, 1.0),
        "subtract": lambda: (1.0, -1.0),
        "multiply": lambda: (y, x),
        "divide": lambda: (1 / y, -result / y),
        "abs": lambda: (select(x > 0, 1.0, select(x < 0, -1.0, 0.0)),),
        "sqrt": lambda: (0.5 / result,),
        "exp": lambda: (result,),
        "exp2": lambda: (result * math.log(2),),
        "log": lambda: (1 / x,),
        "tanh": lambda: (1 - result * result,),
        "sin": lambda: (apply("cos", x),),
        "cos": lambda: (-apply("sin", x),),
    }[operation]()


def _derivative(graph: Graph, values: list[Expr], source: int) -> Tangent:
    tangents: list[Tangent] = []
    for index, node in enumerate(graph.nodes):
        incoming = [tangents[operand] for operand in node.operands]
        operands = [values[operand] for operand in node.operands]
        tangent: Tangent = None
        if index == source:
            tangent = 1.0
        elif node.kind != "real" or node.operation == "floor" or all(each is None for each in incoming):
            pass
        elif node.operation == "where":
            tangent = select(operands[0], *(0.0 if each is None else each for each in incoming[1:]))
        else:
            partials = _partials(node.operation, values[index], *operands)
            terms = [p * t for p, t in zip(partials, incoming, strict=True) if t is not None]
            tangent = sum(terms[1:], terms[0])
        tangents.append(tangent)
    return tangents[graph.results[0]]


def with_derivatives(score: Graph, slots: frozenset[int]) -> Graph:
    """The score and its slope; then each read of an array in `slots`, and the derivative by what it read."""
    tape, values = replay(score)
    slope, pairs = 0.0, []
    for index, node in enumerate(score.nodes):
        if node.operation == "score" or (node.operation == "load" and node.detail[0] in slots):
            tangent = _derivative(score, values, index)
            if tangent is not None and node.operation == "score":
                slope = tangent
            elif tangent is not None:
                pairs += [values[index], tape.lift(tangent)]
    return graph_of(tape, [values[score.results[0]], tape.lift(slope), *pairs])
