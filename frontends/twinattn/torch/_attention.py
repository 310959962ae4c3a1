"""Fused attention on padded batches, packed sequences and packed projections."""

from typing import Any

from torch import Tensor

from twinattn._ops.attention import FORWARD, QKVPACKED_FORWARD
from twinattn._ops.attention_checks import (
    Window,
    prepare_attention,
    prepare_qkvpacked,
    prepare_varlen,
    wanted_results,
)
from twinattn.torch._checks import TorchChecker, autocast, autocast_bias, autocasting
from twinattn.torch._operator import Operator
from twinattn.torch._repeats import Repeats

_FORWARD = Operator(FORWARD)
_QKVPACKED = Operator(QKVPACKED_FORWARD)
_OPTIONAL = "q_lengths kv_lengths segment_ids mask bias alibi_slopes sinks"
_PADDED_CALLS = Repeats(_FORWARD, f"q k v {_OPTIONAL}")
_VARLEN_CALLS = Repeats(_FORWARD, "q k v cu_seqlens_q cu_seqlens_k alibi_slopes sinks")
_QKVPACKED_CALLS = Repeats(_QKVPACKED, f"qkv {_OPTIONAL}")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Returns softmax(scale * q k^T) v, or `(out, lse)` with `return_lse`.

    In the default layout `q` is (B, Sq, Hq, D), `k` is (B, Sk, Hkv, D) and `v` is (B, Sk, Hkv, Dv), where Hkv
    divides Hq. Query i stands at position i + `q_offset`, by default i + Sk - Sq. All the ways of hiding keys
    combine, True in `mask` keeps, and a row that sees no key gives 0. docs/api.md describes each keyword.
    """
    if autocasting():
        q, k, v, bias = autocast(q), autocast(k), autocast(v), autocast_bias(bias)
    arguments = (q, k, v, q_lengths, kv_lengths, segment_ids, mask, bias, alibi_slopes, sinks)
    options = (scale, causal, window, q_offset, softcap, dropout, return_lse, deterministic, backend, layout)
    signature, repeat = _PADDED_CALLS.find(arguments, options, window)
    if repeat:
        return repeat.run(arguments)
    check = TorchChecker("attention")
    arrays, numbers = prepare_attention(
        check,
        q,
        k,
        v,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        segment_ids=segment_ids,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        layout=layout,
        deterministic=deterministic,
        backend=backend,
    )
    return _PADDED_CALLS.run(signature, arguments, arrays, numbers, wanted_results(check, return_lse))


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` on sequences packed end to end: `q` is (Tq, Hq, D) and each `cu_seqlens` is (B + 1,).

    Tokens past the last boundary are padding. The `max_seqlen` hints never change the result.
    """
    if autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
    arguments = (q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes, sinks)
    options = (
        scale,
        causal,
        window,
        q_offset,
        softcap,
        dropout,
        return_lse,
        deterministic,
        backend,
        max_seqlen_q,
        max_seqlen_k,
    )
    signature, repeat = _VARLEN_CALLS.find(arguments, options, window)
    if repeat:
        return repeat.run(arguments)
    check = TorchChecker("attention_varlen")
    arrays, numbers = prepare_varlen(
        check,
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=q_offset,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        deterministic=deterministic,
        backend=backend,
    )
    return _VARLEN_CALLS.run(signature, arguments, arrays, numbers, wanted_results(check, return_lse))


def attention_qkvpacked(
    qkv: Tensor,
    *,
    axis: int = -3,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` on q, k and v stacked along `axis`. The backward pass fills one gradient buffer."""
    if autocasting():
        qkv, bias = autocast(qkv), autocast_bias(bias)
    arguments = (qkv, q_lengths, kv_lengths, segment_ids, mask, bias, alibi_slopes, sinks)
    options = (
        scale,
        causal,
        window,
        q_offset,
        softcap,
        dropout,
        return_lse,
        deterministic,
        backend,
        layout,
        axis,
    )
    signature, repeat = _QKVPACKED_CALLS.find(arguments, options, window)
    if repeat:
        return repeat.run(arguments)
    check = TorchChecker("attention_qkvpacked")
    arrays, numbers = prepare_qkvpacked(
        check,
        qkv,
        axis=axis,
        scale=scale,
        causal=causal,
        window=window,
        q_offset=q_offset,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        segment_ids=segment_ids,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        layout=layout,
        deterministic=deterministic,
        backend=backend,
    )
    return _QKVPACKED_CALLS.run(signature, arguments, arrays, numbers, wanted_results(check, return_lse))
