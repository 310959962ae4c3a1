"""FP8 emulation with per-tensor current scaling."""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops import fp8


def _rounded(x: Tensor, to: fp8.Format) -> Tensor:
    rounded = fp8.round_with_current_scale(torch, x.float(), to)
    # If a Function returns the result of a cast that does nothing, PyTorch 2.11 compiles its gradient to 0.
    return rounded if rounded.dtype == x.dtype else rounded.to(x.dtype)


class _Round(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, name: str) -> Tensor:
        return _rounded(x, fp8.E4M3) if name in fp8.ROUNDED_VALUES else x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.rounds_gradient = inputs[1] in fp8.ROUNDED_GRADIENTS

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rounded(gradient, fp8.E5M2) if ctx.rounds_gradient else gradient, None


def round_to_fp8(name: str, x: Tensor) -> Tensor:
    """Gradients pass straight through the rounding of a value."""
    return _Round.apply(x, name)
