"""One autograd node for every op."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from twinattn._ops.op import Numbers, Op
from twinattn.torch._launch import Tensors

if TYPE_CHECKING:
    from twinattn.torch._operator import Operator

Names = tuple[str, ...]
Run = Callable[[Tensors, Numbers, Names], Tensors]
Cotangents = tuple[Tensor | None, ...]


@cache
def _plan(op: Op, inputs: Names, wanted: Names) -> tuple[Names, Names, list[int], list[int]]:
    computed, backward = op.with_saved(wanted), op.backward
    if backward is None:
        return computed, (), [], []
    held = inputs + computed
    saved = tuple(name for name in held if backward.takes(name))
    constant = [index for index, name in enumerate(wanted) if not backward.takes("d" + name)]
    return computed, saved, [held.index(name) for name in saved], constant


class Node:
    """All that the graph keeps of a call but its tensors."""

    def __init__(self, operator: "Operator", inputs: Names, numbers: Numbers, wanted: Names) -> None:
        self.operator, self.inputs, self.numbers, self.wanted = operator, inputs, numbers, wanted
        # The results to compute; the tensors to save, and their places among the inputs and those results;
        # and the places of the wanted results that have no gradient.
        self.computed, self.saved, self.saved_at, self.constant_at = _plan(operator.op, inputs, wanted)

    def named(self, saved: tuple[Tensor, ...], cotangents: Cotangents) -> Tensors:
        """The backward op's inputs, as far as they exist."""
        pairs = zip(self.wanted, cotangents, strict=True)
        given = {"d" + name: value for name, value in pairs if value is not None}
        return dict(zip(self.saved, saved, strict=True)) | given

    def needed(self, needs: tuple[bool, ...]) -> list[str]:
        return [name for name, need in zip(self.inputs, needs[1:], strict=True) if need]

    def gradients(self, needs: tuple[bool, ...], saved: tuple[Tensor, ...], cotangents: Cotangents) -> Any:
        """`needs` and the result have one entry for each argument of `TwinattnOp.forward`."""
        backward = self.operator.backward
        if backward is None:
            raise RuntimeError(self.operator.op.no_derivative())
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(needs)
        tensors, needed = self.named(saved, cotangents), self.needed(needs)
        for name in backward.op.inputs:
            if name not in tensors:
                tensors[name] = torch.zeros_like(tensors[name[1:]])
        found = backward(
            tensors, backward.op.own_numbers(self.numbers), backward.op.gradients_to_compute(needed)
        )
        return None, *[found.get("d" + name) if name in needed else None for name in self.inputs]


# A node, and the function from a list of its inputs to a list of its computed results.
Recorded = tuple[Node, Callable[[list[Tensor]], list[Tensor]]]


class TwinattnOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Recorded, *values: Tensor) -> tuple[Tensor, ...]:
        node, compute = call
        held = [*values]
        results = compute(held)
        held += results
        ctx.save_for_backward(*[held[index] for index in node.saved_at])
        if node.constant_at:
            ctx.mark_non_differentiable(*[results[index] for index in node.constant_at])
        ctx.set_materialize_grads(False)
        ctx.node = node
        return tuple(results[: len(node.wanted)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return ctx.node.gradients(ctx.needs_input_grad, ctx.saved_tensors, cotangents)


# This skips the hand-over to `torch.func` in `Function.apply`. The node then acts at one level of a
# transform, as a built-in op's does, so it can be the Autograd kernel.
apply_node = super(torch.autograd.Function, TwinattnOp).apply


def record(
    operator: "Operator",
    run: Run,
    tensors: Tensors,
    numbers: Numbers,
    wanted: tuple[str, ...],
    dispatched: bool = False,
) -> Tensors:
    """Calls `run` under a node of the graph."""
    if operator.op.inference_only:
        refuse_derivatives(operator.op, tensors, reverse=True)
    if not dispatched:
        node = Node(operator, tuple(tensors), numbers, wanted)

        def compute(_: list[Tensor]) -> list[Tensor]:
            return [*run(tensors, numbers, node.computed).values()]

        return dict(zip(wanted, apply_node((node, compute), *tensors.values()), strict=True))

    def run_for_outer_levels(*arguments: Any) -> Tensors:
        # A node's forward pass turns both modes off, but the transforms around this one still need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return run(*arguments)

    with enable_single_level_autograd_function():
        return record(operator, run_for_outer_levels, tensors, numbers, wanted)


def refuse_derivatives(op: Op, tensors: Tensors, reverse: bool) -> None:
    """Raises on a forward-mode tangent and, with `reverse`, on a tensor that autograd is recording."""
    for name, tensor in tensors.items():
        if reverse and tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{op.no_derivative()}, but {name} requires one; call it under torch.no_grad()"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{op.name}: has no forward-mode derivative, but {name} has a tangent")
