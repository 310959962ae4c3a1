"""FP8 recipes, the amax history of delayed scaling, and FP8 outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from twinattn.compat.transformer_engine._call import Call
from twinattn.torch._checks import TorchChecker

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# What is rounded, in the order of the buffers' columns: values to E4M3, and gradients to E5M2.
_TENSORS = ("q", "k", "v", "weights", "out", "dout", "dscores", "dq", "dk", "dv")


@dataclass(frozen=True)
class Float8CurrentScaling:
    """Scales each tensor by its own largest magnitude. `fused=True` runs `attention(fp8=True)` instead."""

    fused: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        TorchChecker("Float8CurrentScaling").flag("fused", self.fused)


@dataclass(frozen=True)
class DelayedScaling:
    """Scales each tensor by the largest magnitudes of earlier steps.

    Args:
        margin: from 0 to 16. The scale leaves `2 ** margin` of headroom.
        amax_history_len: how many steps are remembered, at least 1.
        amax_compute_algo: `"max"` takes the largest magnitude of those steps, and `"most_recent"` the last's.

    Raises:
        ValueError: an argument is out of range.
        TypeError: an argument has the wrong type.
    """

    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        check = TorchChecker("DelayedScaling")
        check.integer("margin", self.margin, 0, 16)
        check.integer("amax_history_len", self.amax_history_len, 1)
        check.choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))


Recipe = DelayedScaling | Float8CurrentScaling


def is_fused(recipe: Recipe | None) -> bool:
    return isinstance(recipe, Float8CurrentScaling) and recipe.fused


class Float8Output(NamedTuple):
    """The output as `data * scale_inv`. Gradients flow through `dequantize()`."""

    data: Tensor  # float8_e4m3fn
    scale_inv: Tensor  # a float32 scalar
    dequantized: Tensor

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        return self.dequantized if dtype is None else self.dequantized.to(dtype)


def _scale_for(amax: Tensor, to: torch.dtype) -> Tensor:
    """What maps `amax` to the type's largest value, without overflowing; 1 for an `amax` of 0."""
    return torch.where(amax == 0, 1, torch.full_like(amax, torch.finfo(to).max) / amax.clamp(min=2.0**-100))


def _quantized(x: Tensor, scale: Tensor, to: torch.dtype) -> Tensor:
    return (x.float() * scale).clamp(torch.finfo(to).min, torch.finfo(to).max).to(to)


class History(torch.nn.Module):
    """`amax_history` has the newest step first, and `scale` holds the scales that were last used."""

    amax_history: Tensor
    scale: Tensor

    def __init__(self, recipe: DelayedScaling) -> None:
        super().__init__()
        self.recipe = recipe
        self.register_buffer(
            "amax_history", torch.zeros(recipe.amax_history_len, len(_TENSORS), dtype=torch.float32)
        )
        self.register_buffer("scale", torch.ones(len(_TENSORS), dtype=torch.float32))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "History":
        """Follows a model to its device, but not to a 16-bit type, whose range is too small."""

        def keeping_type(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(keeping_type, recurse)

    def scale_for(self, name: str, amax: Tensor, to: torch.dtype) -> Tensor:
        column = _TENSORS.index(name)
        if to == _E4M3 and ModuleTracker().is_bw:
            # Checkpointing is repeating a forward pass, which must round as it did and count once.
            return self.scale[column].clone()
        history = self.amax_history[:, column]
        past = history.amax() if self.recipe.amax_compute_algo == "max" else history[0]
        # With nothing to go by, a scale of 1 would flush most gradients to zero.
        scale = _scale_for(torch.where(past > 0, past, amax), to) / 2**self.recipe.margin
        self.scale[column] = scale
        if self.training:
            history.copy_(torch.cat([amax[None], history[:-1]]))
        return scale


class _Rounder:
    """The rounding of one eager call. Without a history it scales by the current magnitudes."""

    def __init__(self, history: History | None) -> None:
        self.history = history
        self.scales: dict[str, Tensor] = {}

    def __call__(self, name: str, x: Tensor) -> Tensor:
        return _Round.apply(x, name, self)

    def rounded(self, name: str, x: Tensor, to: torch.dtype) -> Tensor:
        values = x.float()
        amax = values.nan_to_num(0, 0, 0).abs().amax() if x.numel() else values.new_zeros(())
        scale = self.history.scale_for(name, amax, to) if self.history else _scale_for(amax, to)
        self.scales[name] = scale
        # NaN and Inf pass through, so that a loss scaler still sees an overflow.
        return torch.where(values.isfinite(), _quantized(x, scale, to).float() / scale, values).to(x.dtype)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, rounder: _Rounder) -> Tensor:
        ctx.tensor_name, ctx.rounder = name, rounder
        if name not in _TENSORS:
            return x.view_as(x)
        rounded = rounder.rounded(name, x.detach(), _E4M3)
        if torch.compiler.is_exporting():  # which drops `backward`, and differentiates these lines instead
            return torch.where(x.isfinite(), rounded + (x - x.detach()), x)
        return rounded

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if "d" + ctx.tensor_name in _TENSORS:
            gradient = ctx.rounder.rounded("d" + ctx.tensor_name, gradient, _E5M2)
        return gradient, None, None


def history_for(check: TorchChecker, recipe: Recipe | None) -> History | None:
    if recipe is not None and not isinstance(recipe, (DelayedScaling, Float8CurrentScaling)):
        check.wrong_type(
            f"fp8_recipe must be twinattn's DelayedScaling or Float8CurrentScaling, "
            f"got {check.kind_of(recipe)}"
        )
    return History(recipe) if isinstance(recipe, DelayedScaling) else None


def attend_in_fp8(
    call: Call, q: Any, k: Any, v: Any, history: History | None, fp8_output: bool, with_max_logits: bool
) -> tuple[Any, Tensor | None]:
    if history is None and not fp8_output:
        return call.unfused(q, k, v, with_max_logits, fp8=True)
    return _attend_eagerly(call, q, k, v, history, fp8_output, with_max_logits)


# The backward pass writes the history, at a time that a compiled graph would be free to change.
@torch.compiler.disable
def _attend_eagerly(
    call: Call, q: Any, k: Any, v: Any, history: History | None, fp8_output: bool, with_max_logits: bool
) -> tuple[Any, Tensor | None]:
    if history is not None:
        call.check.array("the module's amax_history", history.amax_history)
    rounder = _Rounder(history)
    out, max_logits = call.unfused(q, k, v, with_max_logits, rounding=rounder)
    if not fp8_output:
        return out, max_logits
    scale = rounder.scales["out"]
    return Float8Output(_quantized(out.detach(), scale, _E4M3), 1 / scale, out), max_logits
