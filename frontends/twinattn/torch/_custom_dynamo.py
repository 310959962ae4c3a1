"""Traces a user's functions inside `torch.compile`. Importing this file imports Dynamo.

Dynamo has to run them itself, to guard on all that they close over, but it follows operators on tensors only.
So they get tiny tensors. While the graph is still being built, the nodes that they added are replayed on
traced values and removed, which leaves the trace as a constant.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

from twinattn import expr
from twinattn._custom.tracing import trace
from twinattn._custom.values import Expr, Tape
from twinattn.torch._custom_tracing import settled

_DTYPES = {"bool": torch.bool, "int32": torch.int32, "int64": torch.int64, "real": torch.float32}


@torch.compiler.allow_in_graph
def _read(kind: str, position: int, *indices: Any, axis: int | None = None) -> Tensor:
    """Stands for an argument, for an element of it, or for its size along `axis`."""
    # Indexing another tensor with one of rank 0 would ask for its value, and fail before we could say why.
    return torch.empty(1, dtype=_DTYPES[kind], device="cpu")


@torch.compiler.allow_in_graph
def call_function(name: str, *values: Any, **named: Any) -> Tensor:
    """Stands for a call to a function of `twinattn.expr`."""
    tape = Tape(settled)

    def traced(value: Tensor) -> Expr:
        return tape.add("score", next((k for k, dtype in _DTYPES.items() if dtype == value.dtype), "real"))

    values, named = torch.utils._pytree.tree_map_only(Tensor, traced, (values, named))
    return _read(getattr(expr, name)(*values, **named).kind, 0)


class _Array:
    def __init__(self, kind: str, rank: int, position: int, indices: tuple[Any, ...] = ()) -> None:
        self.kind, self.rank, self.position, self.indices = kind, rank, position, indices
        self.ndim = rank - len(indices)

    @property
    def shape(self) -> tuple[Tensor, ...]:
        return tuple([_read("int32", self.position, axis=n) for n in range(len(self.indices), self.rank)])

    def __getitem__(self, key: Any) -> Any:
        indices = self.indices + (key if isinstance(key, tuple) else (key,))
        if len(indices) < self.rank:
            return _Array(self.kind, self.rank, self.position, indices)
        return _read(self.kind, self.position, *indices)

    def _refuse(self, *others: Any) -> Any:
        torch._dynamo.graph_break(msg="custom_attention: an array is used without all its indices")

    __iter__ = __bool__ = __eq__ = __ne__ = _refuse


def _replayer(first: fx.Node, last: fx.Node, replayed: list[fx.Node]) -> Callable[..., Any]:
    """The function whose call lies between two markers, the second of which holds its result."""

    def replay(*arguments: Any) -> Any:
        values: dict[fx.Node, Any] = {}
        node = first
        while True:
            if node.target is _read or any(source in values for source in node.all_input_nodes):
                replayed.append(node)
                given: Any = fx.map_arg(
                    (node.args, node.kwargs), lambda n: values[n] if n in values else n.meta["example_value"]
                )
                if node is last:
                    return given[0][2]
                values[node] = _replay_node(node, arguments, *given)
            node = node.next

    return replay


def _replay_node(node: Any, arguments: Sequence[Any], values: Sequence[Any], named: dict[str, Any]) -> Any:
    if node.target is _read:
        argument, indices = arguments[values[1]], tuple(values[2:])
        if "axis" in named:
            return argument.shape[named["axis"]]
        return argument[indices] if indices else argument
    if node.target is call_function:
        return getattr(expr, values[0])(*values[1:], **named)
    if node.op == "call_method":
        return getattr(values[0], node.target)(*values[1:], **named)
    return node.target(*values, **named)


def _finish(context: Any) -> None:
    """Runs while Dynamo compiles `record`, and sets its variable `found`."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    replayed: list[fx.Node] = []
    functions = [
        markers and _replayer(markers[0].node, markers[1].node, replayed)
        for markers in context.get_local("calls").as_proxy()
    ]
    arrays = context.get_local("arrays").as_python_constant()
    try:
        found: Any = tuple(trace("custom_attention", functions[0], functions[1], arrays, Tape(settled)))
    except TypeError as error:
        found = str(error)
    for node in reversed(replayed):
        if not node.users:
            translator.output.remove_node(node)
    translator.symbolic_locals["found"] = ConstantVariable.create(found)


def record(score_fn: Any, mask_fn: Any, arrays: Sequence[tuple[str, int]]) -> Any:
    calls: list[Any] = []
    for function, leading in ((score_fn, ["real"]), (mask_fn, [])):
        if function is None:
            calls.append(None)
            continue
        first = _read("int32", 0)
        described = [*[(kind, 0) for kind in (*leading, *["int32"] * 4)], *arrays]
        arguments = [
            _Array(kind, rank, n) if rank else _read(kind, n) for n, (kind, rank) in enumerate(described)
        ]
        calls.append((first, _read("int32", 0, function(*arguments))))
    found = None
    comptime(_finish)
    if isinstance(found, str):
        # Outside a graph the same error is raised as it is.
        torch._dynamo.graph_break(msg=found)
    return found
