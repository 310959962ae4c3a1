"""Inference with a KV cache."""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.attention_checks import Window, wanted_results
from twinattn._ops.cache import APPEND, CACHED_ATTENTION, prepare_append, prepare_cached_attention
from twinattn._ops.op import Numbers
from twinattn.torch._checks import TorchChecker, autocast_to, autocasting
from twinattn.torch._launch import Tensors
from twinattn.torch._operator import Operator
from twinattn.torch._repeats import Repeats

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def _lies_in_a_cache(tokens: Tensor, k_cache: Tensor, v_cache: Tensor) -> bool:
    return _is_alias_of(tokens, k_cache) or _is_alias_of(tokens, v_cache)


def _moves_tokens(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor) -> bool:
    return _lies_in_a_cache(k, k_cache, v_cache) or _lies_in_a_cache(v, k_cache, v_cache)


class _AppendOperator(Operator):
    """Copies new tokens that are a view of a cache, which the kernel could overwrite before reading them."""

    def run(self, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]) -> Tensors:
        for name in ("k", "v"):
            if _lies_in_a_cache(tensors[name], tensors["k_cache"], tensors["v_cache"]):
                tensors = tensors | {name: tensors[name].clone()}
        return super().run(tensors, numbers, wanted)


_APPENDS = Repeats(_AppendOperator(APPEND), "k_cache v_cache k v starts page_table cu_seqlens")
_ATTENTION_CALLS = Repeats(
    Operator(CACHED_ATTENTION),
    "q k_cache v_cache kv_lengths page_table cu_seqlens_q kv_starts alibi_slopes sinks",
)


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    *,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Writes sequence b's new tokens from position `starts[b]`, or skips it if that is negative.

    A cache is (B, capacity, Hkv, D), or (pages, page size, Hkv, D) with a (B, pages per sequence)
    `page_table`. `k` and `v` are (B, S, Hkv, D), or (T, Hkv, D) with `cu_seqlens`.
    The caches are written in place, and returned.
    """
    if autocasting():
        k, v = autocast_to(k, k_cache), autocast_to(v, v_cache)
    arguments = (k_cache, v_cache, k, v, starts, page_table, cu_seqlens)
    signature, repeat = _APPENDS.find(arguments, ())
    if repeat and not _moves_tokens(k_cache, v_cache, k, v):
        repeat.run(arguments)
    else:
        tensors = prepare_append(TorchChecker("append_to_cache"), *arguments)
        if signature is not None and _moves_tokens(k_cache, v_cache, k, v):
            signature = None
        _APPENDS.run(signature, arguments, tensors, {})
    return k_cache, v_cache


def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_lengths: Tensor,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    kv_starts: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attends from each sequence's last tokens to its first `kv_lengths[b]` cached ones, which include them.

    `q` is (B, Sq, Hq, D), or (T, Hq, D) with `cu_seqlens_q`. `kv_starts` hides left padding. Has no gradient.
    """
    if autocasting():
        q = autocast_to(q, k_cache)
    arguments = (q, k_cache, v_cache, kv_lengths, page_table, cu_seqlens_q, kv_starts, alibi_slopes, sinks)
    options = (scale, causal, window, softcap, return_lse, backend)
    signature, repeat = _ATTENTION_CALLS.find(arguments, options, window)
    if repeat:
        return repeat.run(arguments)
    check = TorchChecker("attention_with_cache")
    arrays, numbers = prepare_cached_attention(
        check,
        q,
        k_cache,
        v_cache,
        kv_lengths,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        scale=scale,
        causal=causal,
        window=window,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        backend=backend,
    )
    return _ATTENTION_CALLS.run(signature, arguments, arrays, numbers, wanted_results(check, return_lse))
