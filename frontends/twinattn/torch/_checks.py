"""The shared checks, on tensors."""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.checks import Checker


def known(condition: Any) -> bool:
    """Whether a condition holds for every value of its symbolic sizes. Sets no guard."""
    if not torch.compiler.is_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


autocasting = torch._C._is_any_autocast_enabled


def autocast(value: Any) -> Any:
    """Casts a floating tensor as autocast does for SDPA. Anything else is left to the checks."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
        return value
    device = value.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return value.to(torch.get_autocast_dtype(device))
    return value


def autocast_bias(bias: Any) -> Any:
    """The kernels add a float32 bias as it is, which is cheaper and more exact than casting it."""
    return bias if isinstance(bias, Tensor) and bias.dtype == torch.float32 else autocast(bias)


def autocast_to(value: Any, cache: Any) -> Any:
    """A cache is never copied, so under autocast its type is the one to compute in."""
    both_floating = all(
        isinstance(tensor, Tensor) and tensor.is_floating_point() for tensor in (value, cache)
    )
    return value.to(cache.dtype) if both_floating and value.dtype != torch.float64 else value


class TorchChecker(Checker):
    symbolic_ints = (torch.SymInt,)
    symbolic_floats = (torch.SymFloat,)

    def __init__(self, function: str) -> None:
        self.function = function
        self.first = ""
        self.eager = not torch.compiler.is_compiling()
        self.device: torch.device | None = None

    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def known(self, condition: Any) -> bool:
        return condition if self.eager and type(condition) is bool else known(condition)

    def adopt(self, name: str, array: Tensor) -> Tensor:
        if array.layout != torch.strided or array.is_nested:
            self.wrong_type(f"{name} must be a dense tensor, got a sparse or nested one")
        device = array.device
        if self.device is None:
            if device.type not in ("cpu", "cuda", "meta"):
                self.wrong_value(f"{name} must be on the CPU or on a CUDA or ROCm GPU, got {device}")
            self.first, self.device = name, device
        elif device != self.device:
            self.wrong_value(f"{name} must be on {self.first}'s device {self.device}, got {device}")
        return array

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def seed_array(self, seed: Tensor | int | None) -> Tensor:
        if seed is None:
            # Drawn on the device, so that a replayed CUDA graph draws anew.
            return torch.randint(1 << 62, (1,), dtype=torch.int64, device=self.device)
        if isinstance(seed, Tensor):
            # As everywhere in PyTorch, a scalar on the CPU goes with any device.
            seed = seed.to(self.device) if seed.is_cpu else self.adopt("seed", seed)
            return seed.to(torch.int64).reshape(1)
        return torch.full((1,), seed, dtype=torch.int64, device=self.device)
