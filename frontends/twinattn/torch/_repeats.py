"""Eager calls whose checks have passed before.

Small problems are bound by the host, so these go from one lookup straight to the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.attention_checks import returned
from twinattn._ops.op import Numbers
from twinattn.torch._autograd import Cotangents, Node, Recorded, apply_node, refuse_derivatives
from twinattn.torch._eager import ORDINARY_TYPES, is_observed, is_plain
from twinattn.torch._launch import Launch, Tensors, remember
from twinattn.torch._operator import Operator

Signature = tuple[Any, ...] | None


def _signature(parts: list[Any], values: tuple[Any, ...]) -> Signature:
    """`parts`, then all that the checks and a launch look at in `values`. None is never remembered."""
    try:
        for value in values:
            if value is None:
                parts.append(None)
            elif type(value) in ORDINARY_TYPES and value.data_ptr() and not value.is_neg():
                parts += value.shape, value.is_contiguous() or value.stride(), value.dtype, value.device
            else:
                return None
    except RuntimeError:  # a sparse, nested or wrapped tensor
        return None
    return tuple(parts)


class Repeats:
    """The calls of one function. `names` are the op's names for the function's tensor arguments."""

    def __init__(self, operator: Operator, names: str) -> None:
        self.operator, self.names = operator, names.split()
        self.known: dict[Signature, Repeat] = {}

    def find(
        self, arguments: tuple[Any, ...], options: tuple[Any, ...], window: Any = None
    ) -> tuple[Signature, "Repeat | None"]:
        if is_observed():
            return None, None
        # The types tell 1 from 1.0 and True, as the checks do.
        parts: list[Any] = [options, *map(type, options)]
        if isinstance(window, tuple):
            parts += map(type, window)
        signature = _signature(parts, arguments)
        try:
            return signature, self.known.get(signature)
        except (TypeError, RuntimeError):  # an option that is a list or a tensor
            return None, None

    def run(
        self,
        signature: Signature,
        arguments: tuple[Any, ...],
        tensors: Tensors,
        numbers: Numbers,
        wanted: tuple[str, ...] = (),
    ) -> Any:
        """Makes a checked call, and remembers it if the checks passed its tensors on as they were."""
        if signature is not None and is_plain(tensors.values()):
            given = {
                name: value for name, value in zip(self.names, arguments, strict=True) if value is not None
            }
            unchanged = len(given) == len(tensors) and all(tensors.get(n) is t for n, t in given.items())
            # A tensor among the options would be kept alive.
            if unchanged and not any(isinstance(option, Tensor) for option in signature[0]):
                repeat = remember(self.known, signature, Repeat(self.operator, given, numbers, wanted))
                return repeat.run(arguments)
        results = self.operator(tensors, numbers, wanted)
        return returned(results) if wanted else None


class Repeat:
    def __init__(
        self, operator: Operator, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]
    ) -> None:
        self.node = _RepeatedNode(operator, tuple(tensors), numbers, wanted)
        self.differentiable = [i for i, name in enumerate(tensors) if operator.op.differentiates(name)]
        self.launch = Launch(operator.op, tensors, numbers, wanted)
        self.recorded: Recorded | None = None

    def run(self, arguments: tuple[Any, ...]) -> Any:
        tensors = [value for value in arguments if value is not None]
        if torch.is_grad_enabled():
            for index in self.differentiable:
                if tensors[index].requires_grad:
                    results = apply_node(self.recorded or self._prepare_recording(tensors), *tensors)
                    return results[0] if len(results) == 1 else results
        results = self.launch.run(tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def _prepare_recording(self, tensors: list[Tensor]) -> Recorded:
        node, op = self.node, self.node.operator.op
        named = dict(zip(node.inputs, tensors, strict=True))
        if op.inference_only:
            refuse_derivatives(op, named, reverse=True)
        self.recorded = node, Launch(op, named, node.numbers, node.computed).run
        return self.recorded


class _RepeatedNode(Node):
    """Remembers backward passes too. A GPU's run on a thread that has just woken, where Python is slowest."""

    def __init__(self, *call: Any) -> None:
        super().__init__(*call)
        # A launch, and which of its results is each argument's gradient.
        self.known: dict[Signature, tuple[Launch, list[int | None]]] = {}

    def gradients(self, needs: tuple[bool, ...], saved: tuple[Tensor, ...], cotangents: Cotangents) -> Any:
        if is_observed() or torch.is_grad_enabled():
            return super().gradients(needs, saved, cotangents)
        tensors = [*saved]
        for cotangent in cotangents:
            if cotangent is not None:
                if cotangent._is_zerotensor():
                    return super().gradients(needs, saved, cotangents)
                tensors.append(cotangent)
        # Hooks and `.data` can change a saved tensor, so those are looked at again.
        signature = _signature([needs], saved + cotangents)
        known = self.known.get(signature) or self._prepare(signature, needs, self.named(saved, cotangents))
        if known is None:
            return super().gradients(needs, saved, cotangents)
        launch, places = known
        results = launch.run(tensors)
        return tuple([None if place is None else results[place] for place in places])

    def _prepare(
        self, signature: Signature, needs: tuple[bool, ...], tensors: Tensors
    ) -> tuple[Launch, list[int | None]] | None:
        op = self.operator.op.backward
        if op is None or signature is None or any(name not in tensors for name in op.inputs):
            return None
        if not is_plain(tensors.values()):
            return None
        needed = self.needed(needs)
        wanted = op.gradients_to_compute(needed)
        places = {name[1:]: place for place, name in enumerate(wanted) if name[1:] in needed}
        launch = Launch(op, tensors, op.own_numbers(self.numbers), wanted)
        return remember(self.known, signature, (launch, [None, *map(places.get, self.inputs)]))
