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


@cache
def _plan(op: Op, inputs: Names, wanted: Names) -> tuple[Names, Names, Names]:
    """The results to compute, the tensors to save, and the wanted results that have no gradient."""
    computed, backward = op.with_saved(wanted), op.backward
    if backward is None:
        return computed, (), ()
    saved = tuple(name for name in inputs + computed if backward.takes(name))
    return computed, saved, tuple(name for name in wanted if not backward.takes("d" + name))


class TwinattnOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *values: Tensor) -> tuple[Tensor, ...]:
        operator, run, tensors, numbers, wanted = call
        names = tuple(tensors)
        computed, saved, constant = _plan(operator.op, names, wanted)
        results = run(tensors, numbers, computed)
        ctx.save_for_backward(*[tensors[name] if name in tensors else results[name] for name in saved])
        if constant:
            ctx.mark_non_differentiable(*[results[name] for name in constant])
        ctx.set_materialize_grads(False)
        ctx.call = (operator, names, saved, numbers, wanted)
        return tuple([results[name] for name in wanted])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, inputs, saved, numbers, wanted = ctx.call
        backward = operator.backward
        if backward is None:
            raise RuntimeError(operator.op.no_derivative())
        given = {
            "d" + name: value for name, value in zip(wanted, cotangents, strict=True) if value is not None
        }
        if not given:
            return (None,) * (1 + len(inputs))
        tensors = dict(zip(saved, ctx.saved_tensors, strict=True)) | given
        for name in backward.op.inputs:
            if name not in tensors:
                tensors[name] = torch.zeros_like(tensors[name[1:]])
        needed = [name for name, needs in zip(inputs, ctx.needs_input_grad[1:], strict=True) if needs]
        gradients = backward(
            tensors, backward.op.own_numbers(numbers), backward.op.gradients_to_compute(needed)
        )
        return None, *[gradients.get("d" + name) if name in needed else None for name in inputs]


# This skips the hand-over to `torch.func` in `Function.apply`. The node then acts at one level of a
# transform, as a built-in op's does, so it can be the Autograd kernel.
_apply = super(torch.autograd.Function, TwinattnOp).apply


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
        return dict(
            zip(wanted, _apply((operator, run, tensors, numbers, wanted), *tensors.values()), strict=True)
        )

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
