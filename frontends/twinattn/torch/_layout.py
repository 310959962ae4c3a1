"""Conversions between packed and padded sequences. Each is the other's gradient."""

from torch import Tensor

from twinattn._ops.layout import BSHD_TO_THD, THD_TO_BSHD, run_bshd_to_thd, run_thd_to_bshd
from twinattn.torch._checks import TorchChecker
from twinattn.torch._operator import Operator

_THD_TO_BSHD = Operator(THD_TO_BSHD)
_BSHD_TO_THD = Operator(BSHD_TO_THD)


def thd_to_bshd(x: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Pads (T, ...) with zeros to (B, max_seqlen, ...). A longer sequence is invalid, and is never cut."""
    return run_thd_to_bshd(TorchChecker("thd_to_bshd"), _THD_TO_BSHD, x, cu_seqlens, max_seqlen)


def bshd_to_thd(x: Tensor, cu_seqlens: Tensor, num_tokens: int) -> Tensor:
    """Packs (B, S, ...) into (num_tokens, ...). The rows past `cu_seqlens[-1]` are zeros."""
    return run_bshd_to_thd(TorchChecker("bshd_to_thd"), _BSHD_TO_THD, x, cu_seqlens, num_tokens)
