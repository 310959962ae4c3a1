"""The four fused softmaxes. They take any rank and row length, and a wholly hidden row gives zeros."""

from torch import Tensor

from twinattn._ops.softmax import run_softmax
from twinattn.compat.transformer_engine._options import hiding_mask
from twinattn.torch._checks import TorchChecker
from twinattn.torch._softmax import SOFTMAX


def _softmax(
    check: TorchChecker,
    x: Tensor,
    scale: float,
    mask: Tensor | None = None,
    causal: bool = False,
    q_offset: int | None = None,
) -> Tensor:
    return run_softmax(
        check, SOFTMAX, x, scale=scale, mask=mask, causal=causal, q_offset=q_offset, backend=None
    )


def scaled_softmax(x: Tensor, scale: float) -> Tensor:
    return _softmax(TorchChecker("scaled_softmax"), x, scale)


def scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    """True in `mask` hides."""
    check = TorchChecker("scaled_masked_softmax")
    return _softmax(check, check.array("x", x), scale, ~hiding_mask(check, "mask", mask))


def scaled_upper_triang_masked_softmax(x: Tensor, scale: float) -> Tensor:
    """Causal, aligned to the top left."""
    return _softmax(TorchChecker("scaled_upper_triang_masked_softmax"), x, scale, causal=True, q_offset=0)


def scaled_aligned_causal_masked_softmax(x: Tensor, scale: float) -> Tensor:
    """Causal, aligned to the bottom right."""
    return _softmax(TorchChecker("scaled_aligned_causal_masked_softmax"), x, scale, causal=True)
