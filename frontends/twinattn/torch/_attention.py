"""Fused attention on padded batches, packed sequences and packed projections."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from twinattn import _native
from twinattn._ops.attention import FORWARD, QKVPACKED_FORWARD
from twinattn._ops.attention_checks import (
    Window,
    prepare_attention,
    prepare_qkvpacked,
    prepare_varlen,
    returned,
    wanted_results,
)
from twinattn._ops.op import Numbers
from twinattn.torch._checks import TorchChecker, autocast, autocast_bias, autocasting
from twinattn.torch._launch import HOST, Tensors
from twinattn.torch._operator import Operator
from twinattn.torch._trusting import trusting_first


def _contiguous_like(tensor: Tensor) -> Tensor:
    return _native.empty_like(HOST, tensor, False, None, None)


class AttentionOperator(Operator):
    """Allocates most results from an input of their shape, which is faster than describing them."""

    def empty_results(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        if self.written:
            return {name: _contiguous_like(tensors[name[1:]]) for name in wanted}
        # An op with no sibling is one itself: its inputs are FP8, or it has no values.
        if wanted != ("out",) or self.sibling is None:
            return self.allocate(tensors, numbers, wanted)
        if "qkv" in tensors:
            shape = list(tensors["qkv"].shape)
            del shape[numbers.get("axis", 0)]
            return {"out": tensors["qkv"].new_empty(shape)}
        q, v = tensors["q"], tensors["v" if "v" in tensors else "v_cache"]
        if v.ndim == q.ndim > 0 and v.shape[-1] == q.shape[-1]:
            return {"out": _contiguous_like(q)}
        return self.allocate(tensors, numbers, wanted)


_FORWARD = AttentionOperator(FORWARD)
_QKVPACKED = AttentionOperator(QKVPACKED_FORWARD)


def autocast_arguments(*arguments: Any, **keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if "bias" in keywords:
        keywords["bias"] = autocast_bias(keywords["bias"])
    return tuple(map(autocast, arguments)), keywords


@trusting_first(_FORWARD, prepare_attention, autocast_arguments)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    broadcast_dropout: bool = False,
    layout: str = "bshd",
    fp8: bool = False,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
    forward_mode: bool = False,
) -> Any:
    """Returns softmax(scale * q k^T) v, or `(out, lse)` with `return_lse`."""
    if autocasting():
        q, k, v, bias = autocast(q), autocast(k), autocast(v), autocast_bias(bias)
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
        block_mask=block_mask,
        block_size=block_size,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        broadcast_dropout=broadcast_dropout,
        layout=layout,
        fp8=fp8,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        deterministic=deterministic,
        backend=backend,
    )
    check.flag("forward_mode", forward_mode)
    return returned(_FORWARD(arrays, numbers, wanted_results(check, return_lse)))


@trusting_first(_FORWARD, prepare_varlen, autocast_arguments)
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    broadcast_dropout: bool = False,
    fp8: bool = False,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
    forward_mode: bool = False,
) -> Any:
    """`attention` on sequences packed end to end: `q` is (Tq, Hq, D) and each `cu_seqlens` is (B + 1,)."""
    if autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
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
        broadcast_dropout=broadcast_dropout,
        fp8=fp8,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        deterministic=deterministic,
        backend=backend,
    )
    check.flag("forward_mode", forward_mode)
    return returned(_FORWARD(arrays, numbers, wanted_results(check, return_lse)))


@trusting_first(_QKVPACKED, prepare_qkvpacked, autocast_arguments)
def attention_qkvpacked(
    qkv: Tensor,
    *,
    axis: int = -3,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    mask: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] = 128,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    seed: int | Tensor | None = None,
    broadcast_dropout: bool = False,
    layout: str = "bshd",
    fp8: bool = False,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
    forward_mode: bool = False,
) -> Any:
    """`attention` on q, k and v stacked along `axis`. The backward pass fills one gradient buffer."""
    if autocasting():
        qkv, bias = autocast(qkv), autocast_bias(bias)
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
        block_mask=block_mask,
        block_size=block_size,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        broadcast_dropout=broadcast_dropout,
        layout=layout,
        fp8=fp8,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        deterministic=deterministic,
        backend=backend,
    )
    check.flag("forward_mode", forward_mode)
    return returned(_QKVPACKED(arrays, numbers, wanted_results(check, return_lse)))
