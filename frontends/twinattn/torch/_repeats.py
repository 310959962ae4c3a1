"""Eager calls whose checks have passed before.

Small problems are bound by the host, so these go from one lookup straight to the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.attention_checks import returned
from twinattn._ops.op import Numbers
from twinattn.torch._autograd import record
from twinattn.torch._eager import ORDINARY_TYPES, is_observed, is_plain
from twinattn.torch._launch import Launch, Tensors, remember
from twinattn.torch._operator import Operator

Signature = tuple[Any, ...] | None


class Repeats:
    """The calls of one function. `names` are the op's names for the function's tensor arguments."""

    def __init__(self, operator: Operator, names: str) -> None:
        self.operator, self.names = operator, names.split()
        self.known: dict[Signature, Repeat] = {}

    def find(
        self, arguments: tuple[Any, ...], options: tuple[Any, ...], window: Any = None
    ) -> tuple[Signature, "Repeat | None"]:
        """A signature holds all that the checks and the launch look at. None is never remembered."""
        if is_observed():
            return None, None
        # The types tell 1 from 1.0 and True, as the checks do.
        parts: list[Any] = [options, *map(type, options)]
        if isinstance(window, tuple):
            parts += map(type, window)
        try:
            for value in arguments:
                if value is None:
                    parts.append(None)
                elif type(value) in ORDINARY_TYPES and value.data_ptr() and not value.is_neg():
                    parts += value.shape, value.stride(), value.dtype, value.device
                else:
                    return None, None
            signature = tuple(parts)
            return signature, self.known.get(signature)
        except (TypeError, RuntimeError):  # an option that is a list; a sparse, nested or wrapped tensor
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
                return remember(self.known, signature, Repeat(self.operator, given, numbers, wanted))(
                    arguments
                )
        results = self.operator(tensors, numbers, wanted)
        return returned(results) if wanted else None


class Repeat:
    def __init__(
        self, operator: Operator, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]
    ) -> None:
        self.operator, self.names, self.numbers, self.wanted = operator, tuple(tensors), numbers, wanted
        self.launch = Launch(operator.op, tensors, numbers, wanted)
        self.saving_launch: Launch | None = None

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        tensors = [value for value in arguments if value is not None]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            named = dict(zip(self.names, tensors, strict=True))
            if self.operator.needs_graph(named):
                return returned(record(self.operator, self._run_saving, named, self.numbers, self.wanted))
        results = self.launch(tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def _run_saving(self, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]) -> Tensors:
        self.saving_launch = self.saving_launch or Launch(self.operator.op, tensors, numbers, wanted)
        return dict(zip(wanted, self.saving_launch([*tensors.values()]), strict=True))
