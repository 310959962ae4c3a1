"""Writes a variant's graphs as Triton functions. Only this file's templates and numbers enter the text."""

import math
from functools import lru_cache

from twinattn._custom.graph import Graph, Node
from twinattn._custom.variant import Variant

_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int64", "real": "tl.float32"}
_SYMBOLS = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<="},
    **{"equal": "==", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
_TEMPLATES = {
    **{name: name for name in ("score", "b", "h", "i", "j")},
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "exp", "exp2", "log", "sin", "cos")},
    **{name: f"{name}({{0}}, {{1}})" for name in ("floor_divide", "remainder")},
    **{name: f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("minimum", "maximum")},
    "cast": "{0}.to({type})",
    "where": "tl.where({0}, {1}, {2})",
    "low": "tl.min({0}, 1)",
    "high": "tl.max({0}, 1)",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "tanh({0}, C.coarse)",
    "left_shift": "{0} << ({1} & {last_bit})",
    "right_shift": "{0} >> ({1} & {last_bit})",
}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
_ARGUMENTS = "b, h, i, j, arrays, C: tl.constexpr"


def _literal(value: float, kind: str) -> str:
    if kind == "real" and not abs(value) < _FLOAT32_OVERFLOW:
        return f"tl.full((), float('{value * math.inf}'), tl.float32)"
    return f"tl.full((), {value!r}, {_TYPES[kind]})"


def _address(node: Node, arrays: str) -> str:
    """Each of `arrays` is its pointer, and then a size and a stride for each axis."""
    array = f"{arrays}[{node.detail[0]:d}]"
    terms = [
        f"clamped(v{index}, {array}[{2 * axis + 1}]) * {array}[{2 * axis + 2}]"
        for axis, index in enumerate(node.operands)
    ]
    return f"{array}[0] + ({' + '.join(terms) or 0})"


def _expression(node: Node, graph: Graph) -> str:
    if node.operation == "constant":
        return _literal(node.detail[0], node.kind)
    if node.operation == "size":
        return f"arrays[{node.detail[0]:d}][{2 * node.detail[1] + 1:d}]"
    if node.operation == "load":
        return f"fetch({_address(node, 'arrays')}, C.hides_loads)" + (" != 0" if node.kind == "bool" else "")
    if node.operation == "divide":
        divisor = graph.nodes[node.operands[1]]
        if divisor.operation == "constant" and 2.0**-100 < abs(divisor.detail[0]) < 2.0**100:
            return f"v{node.operands[0]} * {_literal(1 / divisor.detail[0], 'real')}"
    names = (f"v{operand}" for operand in node.operands)
    last_bit = 63 if node.kind == "int64" else 31
    return _TEMPLATES[node.operation].format(*names, type=_TYPES[node.kind], last_bit=last_bit)


def _function(header: str, graph: Graph, ending: list[str]) -> str:
    body = [f"v{index} = {_expression(node, graph)}" for index, node in enumerate(graph.nodes)]
    return "\n    ".join([f"@triton.jit\ndef {header}:", *body, *ending]) + "\n\n"


def _returning(header: str, graph: Graph) -> str:
    return _function(header, graph, ["return " + ", ".join(f"v{result}" for result in graph.results[:2])])


def _scatter(graph: Graph) -> str:
    ending = []
    for read, partial in zip(graph.results[2::2], graph.results[3::2], strict=True):
        node = graph.nodes[read]
        sides = f"{'i' in node.inputs}, {'j' in node.inputs}"
        ending.append(f"add_to({_address(node, 'gradients')}, dscore, v{partial}, {sides})")
    return _function(f"scatter(dscore, gradients, score, {_ARGUMENTS})", graph, ending)


@lru_cache(maxsize=256)
def functions_of(variant: Variant) -> dict[str, str]:
    """The source of each function that the variant has, by its name."""
    sources = {}
    if variant.mask.results:
        sources["mask"] = _returning(f"mask({_ARGUMENTS})", variant.mask)
        sources["bounds"] = _returning(f"bounds({_ARGUMENTS})", variant.bounds)
    if variant.score.results:
        sources["change"] = _returning(f"change(score, {_ARGUMENTS})", variant.score)
        sources["slopes"] = _returning(f"slopes(score, {_ARGUMENTS})", variant.slopes)
    if len(variant.slopes.results) > 2:
        sources["scatter"] = _scatter(variant.slopes)
    return sources
