"""flash-attn's conventions, translated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from twinattn._ops.checks import Checker


def score_options(
    check: Checker, softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any
) -> dict[str, Any]:
    """A negative side of the window is unbounded, and a softcap that is not positive is off."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        check.wrong_value(f"window_size must be a pair (left, right), got {window_size!r}")
    sides = [check.integer("window_size's sides", side, -(1 << 63)) for side in window_size]
    left, right = [None if side < 0 else side for side in sides]
    return {
        "scale": None if softmax_scale is None else check.real("softmax_scale", softmax_scale),
        "causal": causal,
        "window": None if left is None and right is None else (left, right),
        "softcap": softcap if check.real("softcap", softcap) > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def call(check: Checker, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Lets an error name the function that the user called."""
    try:
        return function(*arguments, **keywords)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{check.function}: {str(error).removeprefix(function.__name__ + ': ')}") from None


def heads_first(lse: Tensor) -> Tensor:
    """(B, H, Sq) or (H, Tq), with +inf for a row that sees no key."""
    return lse.masked_fill(lse == -torch.inf, torch.inf).transpose(-1, -2).contiguous()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: str, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.function = function
        return out.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.function}: reads a KV cache, so it is for inference only and has no gradient"
        )


def without_gradient(check: Checker, out: Tensor, *inputs: Tensor | None) -> Tensor:
    """flash-attn's cache calls run outside `no_grad` too. Here a backward pass through one then raises."""
    tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return _NoGradient.apply(check.function, out, *tracked) if tracked and torch.is_grad_enabled() else out
