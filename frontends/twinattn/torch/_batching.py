"""The `vmap` rule of every op."""

from typing import TYPE_CHECKING, Any

import torch

from twinattn._ops.op import Numbers, missing_positions, shapes_of
from twinattn._ops.stacking import Folding
from twinattn.torch._launch import Tensors

if TYPE_CHECKING:
    from twinattn.torch._operator import Operator


def run_mapped(
    operator: "Operator",
    overload: Any,
    count: int,
    mapped: dict[str, int],
    tensors: Tensors,
    numbers: Numbers,
    wanted: tuple[str, ...],
) -> tuple[Any, Any]:
    """Returns the results and their mapped axes."""
    op = operator.op
    tensors = {name: t.movedim(mapped[name], 0) if name in mapped else t for name, t in tensors.items()}

    def call_at(index: int) -> Tensors:
        return {name: tensor[index] if name in mapped else tensor for name, tensor in tensors.items()}

    if overload is not operator.functional:
        for name in op.updates or op.results:
            if name in tensors and name not in mapped:
                raise ValueError(f"{op.name}: {name} is written, so vmap must map it too")
        for index in range(count):
            overload(**call_at(index), **numbers)
        return None, None

    if count == 0:
        # One call on zeros, the sums of nothing, gives the shapes and keeps the graph.
        zeros = {name: t.sum(0, dtype=t.dtype) if name in mapped else t for name, t in tensors.items()}
        results = [result[None][:0] for result in operator.dispatch(zeros, numbers, wanted).values()]
        return results, [0] * len(results)

    axes = op.axes(call_at(0), numbers)
    for name, size in missing_positions(op, call_at(0), axes).items():
        tensors[name] = torch.arange(size, device=tensors["seed"].device)
    first = call_at(0)
    described = op.describe(first, numbers)
    folding = Folding(
        torch, axes, shapes_of(first), {name: described[name][0] for name in wanted}, mapped, count
    )
    if folding.possible:
        results = list(folding.unfold(operator.dispatch(folding.fold(tensors), numbers, wanted)).values())
    else:
        calls = [operator.dispatch(call_at(index), numbers, wanted) for index in range(count)]
        results = [torch.stack([call[name] for call in calls]) for name in wanted]
    return results, [0] * len(results)
