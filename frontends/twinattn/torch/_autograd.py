"""One autograd node for every op."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from twinattn import _native
from twinattn._ops.algorithms.framework import Framework
from twinattn._ops.derivatives import rule_of
from twinattn._ops.op import Numbers, Op
from twinattn.torch import _private
from twinattn.torch._batching import map_calls
from twinattn.torch._launch import Names, Tensors
from twinattn.torch._private import forward_mode_active, is_observed, tangents_possible

Run = Callable[[Tensors, Numbers, Names], Tensors]
Optionals = tuple[Tensor | None, ...]
_Picker = Callable[[dict[str, Any]], tuple[Any, ...]]

# Dual levels do not nest: `torch.func` nests its own levels inside this one.
DUAL_LEVEL = 0


def _picker(names: Sequence[str]) -> _Picker:
    """`itemgetter`, but it returns a tuple for any number of names."""
    if len(names) == 1:
        return lambda values: (values[names[0]],)
    return itemgetter(*names) if names else lambda values: ()


class Backward(Protocol):
    """The two routes of an `Operator`."""

    def run_directly(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors | None: ...
    def dispatch(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors: ...


class Node:
    """What the graph does for the calls of an op that have these inputs and want these results.

    A backward pass that nothing differentiates goes straight to `backward`. All else follows the op's rule.
    Small calls wait for this code, so it has no loops: even `zip` and `map` take microseconds to set up.
    """

    def __init__(
        self, framework: Framework, op: Op, backward: Backward | None, inputs: Names, wanted: Names
    ) -> None:
        self.framework, self.op, self.backward, self.rule = framework, op, backward, rule_of(op)
        self.inputs, self.wanted = inputs, wanted
        if op.backward:
            self.shares_numbers = op.numbers.keys() <= op.backward.numbers.keys()
            self.computed = op.with_saved(wanted)
            self.saved = tuple(filter(op.backward.takes, inputs + self.computed))
            self.constants = [name for name in wanted if not op.backward.takes("d" + name)]
        else:
            results = self.rule.saved if self.rule else ()
            self.computed = (*wanted, *[name for name in results if name not in wanted])
            self.saved, self.constants = (*inputs, *results) if self.rule else (), []
        # What the backward op is given, and how many tensors it gets when no cotangent is missing.
        self.given = (*self.saved, *["d" + name for name in wanted])
        self.most_given = len({*self.given, *(op.backward.inputs if op.backward else ())})
        self.pick_saved, self.pick_wanted = _picker(self.saved), _picker(wanted)
        # By `needs_input_grad`: the results to ask of the backward op, and each argument's among them.
        self.requests: dict[tuple[bool, ...], tuple[Names, _Picker]] = {}

    def tangents(self, ctx: Any, numbers: Numbers, tangents: Optionals) -> Optionals:
        """One for each wanted result."""
        assert self.rule
        tensors = dict(zip(self.inputs + self.computed, ctx.saved_tensors, strict=True))
        given = _native.named(self.inputs, tangents)
        found = self.rule.tangents(self.framework, tensors, numbers, given, self.wanted)
        missing = [name for name in self.wanted if name not in found and name not in self.constants]
        return tuple(
            map((found | {name: torch.zeros_like(tensors[name]) for name in missing}).get, self.wanted)
        )

    def gradients_by_rule(self, ctx: Any, numbers: Numbers, cotangents: Optionals) -> Optionals:
        """One for each argument of the function's `forward`."""
        if self.rule is None:
            raise RuntimeError(self.op.no_derivative())
        tensors, given = _native.named(self.saved, ctx.saved_tensors), _native.named(self.wanted, cotangents)
        needed = self._needed(ctx.needs_input_grad)
        found = self.rule.gradients(self.framework, tensors, numbers, given, needed)
        return None, *map(found.get, self.inputs)

    def add_zeros(self, tensors: Tensors) -> bool:
        """Stands in for the missing cotangents that the backward op requires, unless all are missing."""
        assert self.op.backward
        if len(tensors) == len(self.saved):
            return False
        for name in self.op.backward.inputs:
            if name not in tensors:
                tensors[name] = torch.zeros_like(tensors[name[1:]])
        return True

    def _needed(self, needs: tuple[bool, ...]) -> list[str]:
        return [name for name, need in zip(self.inputs, needs[1:], strict=True) if need]

    def request(self, needs: tuple[bool, ...]) -> tuple[Names, _Picker]:
        assert self.op.backward
        needed = self._needed(needs)
        wanted = self.op.backward.gradients_to_compute(needed)
        names = ["d" + name if name in needed and "d" + name in wanted else "" for name in self.inputs]
        request = self.requests[needs] = wanted, _picker(["", *names])
        return request


# A function's first argument. The tensors follow it again, where autograd can see them.
_Call = tuple[Node, Run, Tensors, Numbers]


def _forward(ctx: Any, call: _Call, *_: Tensor) -> tuple[Tensor, ...]:
    node, run, tensors, numbers = call
    results = run(tensors, numbers, node.computed)
    held = tensors | results
    ctx.save_for_backward(*node.pick_saved(held))
    if tangents_possible():
        ctx.save_for_forward(*[held[name] for name in node.inputs + node.computed])
    if node.constants:
        ctx.mark_non_differentiable(*[results[name] for name in node.constants])
    ctx.set_materialize_grads(False)
    ctx.call = node, numbers
    return node.pick_wanted(results)


def _backward(ctx: Any, *cotangents: Tensor | None) -> Optionals:
    node, numbers = ctx.call
    backward, observed = node.backward, is_observed()
    if backward is None or (node.rule and (torch.is_grad_enabled() or (observed and forward_mode_active()))):
        return node.gradients_by_rule(ctx, numbers, cotangents)
    tensors, needs = _native.named(node.given, ctx.saved_tensors + cotangents), ctx.needs_input_grad
    if len(tensors) != node.most_given and not node.add_zeros(tensors):
        return (None,) * len(needs)
    wanted, pick = node.requests.get(needs) or node.request(needs)
    numbers = numbers if node.shares_numbers else node.op.backward.own_numbers(numbers)
    results = None if observed else backward.run_directly(tensors, numbers, wanted)
    if results is None:
        results = backward.dispatch(tensors, numbers, wanted)
    return pick({**results, "": None})


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Optionals:
    node, numbers = ctx.call
    return node.tangents(ctx, numbers, tangents)


class TwinattnOp(torch.autograd.Function):
    forward = staticmethod(_forward)
    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class TwinattnOpAtOneLevel(_private.SingleLevelFunction or torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(_forward)
    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class TwinattnOpAtAllLevels(torch.autograd.Function):
    """The public way through `torch.func`. It returns all that it computes, as it can save nothing else."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(call: Callable[[], tuple[Node, Run, Run, Numbers]], *values: Tensor) -> tuple[Tensor, ...]:
        node, run, _, numbers = call()
        return tuple(run(dict(zip(node.inputs, values, strict=True)), numbers, node.computed).values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        node, _, _, numbers = inputs[0]()
        tensors = dict(zip(node.inputs, inputs[1:], strict=True))
        results = dict(zip(node.computed, output, strict=True))
        _forward(ctx, (node, lambda *_: results, tensors, numbers))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], call: Any, *values: Tensor) -> tuple[Any, Any]:
        node, _, again, numbers = call()
        mapped = {name: axis for name, axis in zip(node.inputs, in_dims[1:], strict=True) if axis is not None}
        tensors = dict(zip(node.inputs, values, strict=True))
        results, axes = map_calls(
            node.op, again, (), info.batch_size, mapped, tensors, numbers, node.computed
        )
        return tuple(results), tuple(axes)


_apply = _private.direct_apply(TwinattnOp)
_private.direct_backward(TwinattnOp)


def record(node: Node, run: Run, tensors: Tensors, numbers: Numbers) -> tuple[Tensor, ...]:
    """Calls `run` under a node of the graph, outside `torch.func`."""
    if node.op.inference_only:
        refuse_gradients(node.op, tensors)
    return _apply((node, run, tensors, numbers), *tensors.values())


def record_in_kernel(node: Node, run: Run, tensors: Tensors, numbers: Numbers) -> tuple[Tensor, ...]:
    """The same from an op's Autograd kernel, which `torch.func` calls once for each of its levels."""
    if node.op.inference_only or not (_private.SingleLevelFunction and _private.transforms_active()):
        return record(node, run, tensors, numbers)

    def run_for_outer_levels(*arguments: Any) -> Tensors:
        with _private.outer_levels_recording():
            return run(*arguments)

    call = node, run_for_outer_levels, tensors, numbers
    return _private.apply_at_one_level(TwinattnOpAtOneLevel, call, *tensors.values())


def record_around_op(node: Node, run: Run, again: Run, tensors: Tensors, numbers: Numbers) -> Tensors:
    """`again` leads back here, for the levels outside a `vmap`."""
    # In a function, the call is hidden from `torch.func`, which would look for tensors in a tuple.
    results = TwinattnOpAtAllLevels.apply(lambda: (node, run, again, numbers), *tensors.values())
    return dict(zip(node.wanted, results, strict=False))


def refuse_gradients(op: Op, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{op.no_derivative()}, but {name} requires one; call it under torch.no_grad()"
            )


def split_duals(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The primal values, and the tangents of those that have one at this level."""
    primals, tangents = tensors.copy(), {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not tensor.is_inference():
            primal, tangent = forward_ad.unpack_dual(tensor, level=DUAL_LEVEL)
            if tangent is not None:
                primals[name], tangents[name] = primal, tangent
    return primals, tangents
