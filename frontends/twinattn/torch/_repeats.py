"""Eager calls on q, k and v alone whose checks have passed before.

Small problems are bound by the host, so these go from a lookup straight to the kernel.
"""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.attention_checks import returned
from twinattn._ops.op import Numbers
from twinattn.torch._autograd import record
from twinattn.torch._launch import DTYPES, Tensors, launch
from twinattn.torch._operator import Operator, is_plain

_MOST_SIGNATURES = 1024


class Repeat:
    def __init__(
        self, operator: Operator, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]
    ) -> None:
        self.operator, self.numbers, self.wanted = operator, numbers, wanted
        self.native_numbers = operator.op.native_numbers(numbers)
        described = operator.op.describe(tensors, numbers)
        self.results = {name: (shape, DTYPES[dtype]) for name, (shape, dtype) in described.items()}
        self.scratch_bytes = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Any:
        tensors = {"q": q, "k": k, "v": v}
        if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
            return returned(record(self.operator, self._run, tensors, self.numbers, self.wanted))
        return returned(self._run(tensors, self.numbers, self.wanted))

    def _run(self, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]) -> Tensors:
        q, results = tensors["q"], {}
        for name in wanted:
            shape, dtype = self.results[name]
            results[name] = q.new_empty(shape, dtype=dtype)
        self.scratch_bytes = launch(
            self.operator.native, tensors | results, self.native_numbers, self.scratch_bytes
        )
        return results


REPEATS: dict[tuple[Any, ...], Repeat] = {}


def signature_of(q: Any, k: Any, v: Any, options: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """All that the checks look at, or None if the call must take the long way."""
    if not is_plain((q, k, v)):
        return None
    try:
        hash(options)
        # The types tell 1 from 1.0 and True, which the checks do too.
        kinds = tuple(map(type, options))
        return (
            q.shape,
            k.shape,
            v.shape,
            q.dtype,
            k.dtype,
            v.dtype,
            q.device,
            k.device,
            v.device,
            options,
            kinds,
        )
    except (TypeError, RuntimeError):  # an option that is a list, or a nested tensor, which has no shape
        return None


def remember(signature: tuple[Any, ...], repeat: Repeat) -> Repeat:
    if len(REPEATS) >= _MOST_SIGNATURES:
        REPEATS.clear()
    REPEATS[signature] = repeat
    return repeat
