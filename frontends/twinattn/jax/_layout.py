"""Conversions between packed and padded sequences. Each is the other's gradient."""

from jax import Array

from twinattn._ops.layout import BSHD_TO_THD, THD_TO_BSHD, run_bshd_to_thd, run_thd_to_bshd
from twinattn.jax._checks import JaxChecker
from twinattn.jax._operator import Operator

_THD_TO_BSHD = Operator(THD_TO_BSHD)
_BSHD_TO_THD = Operator(BSHD_TO_THD)


def thd_to_bshd(x: Array, cu_seqlens: Array, max_seqlen: int) -> Array:
    """Pads (T, ...) with zeros to (B, max_seqlen, ...). A longer sequence is invalid, and is never cut."""
    return run_thd_to_bshd(JaxChecker("thd_to_bshd"), _THD_TO_BSHD, x, cu_seqlens, max_seqlen)


def bshd_to_thd(x: Array, cu_seqlens: Array, num_tokens: int) -> Array:
    """Packs (B, S, ...) into (num_tokens, ...). The rows past `cu_seqlens[-1]` are zeros."""
    return run_bshd_to_thd(JaxChecker("bshd_to_thd"), _BSHD_TO_THD, x, cu_seqlens, num_tokens)
