"""What PyTorch lends to the algorithms that both frameworks share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from twinattn._ops.algorithms.framework import Framework
from twinattn._ops.op import Arrays, Numbers, Op
from twinattn.torch._launch import architecture_of
from twinattn.torch._private import constant_under_dynamo, forward_mode_active


class _HalfProduct(torch.autograd.Function):
    """A batched product on a GPU's matrix units that keeps its float32 sums."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b, out_dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        gradient = gradient.to(a.dtype)
        return torch.bmm(gradient, b.mT), torch.bmm(a.mT, gradient)


@constant_under_dynamo  # which cannot trace these settings
def _float32_is_exact(on_gpu: bool) -> bool:
    """Not once `torch.set_float32_matmul_precision` allows TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


@constant_under_dynamo  # which in some versions says yes under `torch.compile` too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


class TorchFramework(Framework):
    """`operator_of` gives the function that calls an op."""

    xp = torch

    def __init__(
        self, operator_of: Callable[[Op], Callable[..., Arrays]], differentiable: bool = True
    ) -> None:
        self.operator_of, self.differentiable = operator_of, differentiable

    def run(self, op: Op, arrays: Arrays, numbers: Numbers, wanted: tuple[str, ...]) -> Arrays:
        return self.operator_of(op)(arrays, numbers, wanted)

    def architecture(self, array: Tensor) -> str:
        return architecture_of(array.get_device())

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def constant(self, array: Tensor) -> Tensor:
        return array.detach()

    def indices(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=like.device)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.element_size() == 2:
            # A function with a tangent of its own would neither compile nor nest, and an exported program
            # keeps only a function's forward pass.
            needs_plain_ops = self.differentiable and (forward_mode_active() or _is_exporting())
            if a.is_cuda and not torch.version.hip and a.numel() and b.numel() and not needs_plain_ops:
                return _HalfProduct.apply(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2])
            return a.float() @ b.float()
        if a.dtype == torch.float32 and not _float32_is_exact(a.is_cuda):
            return (a.double() @ b.double()).float()
        return a @ b
