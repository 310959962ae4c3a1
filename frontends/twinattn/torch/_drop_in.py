"""`torch.nn.functional.scaled_dot_product_attention`, on our kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from twinattn._ops.checks import FLOATS, dtype_of
from twinattn.torch._attention import attention
from twinattn.torch._checks import TorchChecker, autocast, autocasting, known


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the signature and meaning of PyTorch's function.

    Inputs are (..., heads, tokens, head size) and their leading axes broadcast. `is_causal` aligns top-left,
    and `attn_mask` is boolean (True keeps) or additive.
    """
    q_offset: int | None = 0
    if type(attn_mask).__name__ == "CausalBias":  # from torch.nn.attention.bias; it holds no values
        q_offset = None if attn_mask.variant.name == "LOWER_RIGHT" else 0  # type: ignore[union-attr]
        attn_mask, is_causal = None, True
    if autocasting():
        query, key, value, attn_mask = autocast(query), autocast(key), autocast(value), autocast(attn_mask)

    leading = None
    if attn_mask is not None or not _needs_no_broadcast(query, key, value, enable_gqa):
        leading, query, key, value, attn_mask = _to_rank_4(query, key, value, attn_mask, enable_gqa)
    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    # The output lies in memory as the query does, so that merging its heads afterwards needs no copy.
    by_token = known(query.stride(1) < query.stride(2))
    if by_token:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        out = attention(
            query,
            key,
            value,
            scale=scale,
            causal=is_causal,
            q_offset=q_offset,
            mask=attn_mask if is_bool else None,
            bias=None if is_bool else attn_mask,
            dropout=dropout_p,
            layout="bshd" if by_token else "bhsd",
        )
    except (ValueError, TypeError) as error:
        raise type(error)(f"scaled_dot_product_{error}") from None
    out = out.transpose(1, 2) if by_token else out
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])


def _needs_no_broadcast(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4 or tensor.is_nested:
            return False
    q, k, v = query.shape, key.shape, value.shape
    return q[0] == k[0] and k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _to_rank_4(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> tuple[Any, ...]:
    """Returns the output's leading axes, then the four tensors with one batch axis and one of heads."""
    check = TorchChecker("scaled_dot_product_attention")
    query = check.array("query", query, FLOATS)
    tensors = [query, check.like("key", key, "query", query), check.like("value", value, "query", query)]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if min(map(len, shapes)) < 2:
        check.wrong_value(f"query, key and value must have rank 2 or more, got shapes {shapes}")
    rank = max(map(len, shapes))
    padded = max(rank, 4)
    query, key, value = [tensor[(None,) * (padded - tensor.ndim)] for tensor in tensors]

    def broadcast(axis: int, among: tuple[Tensor, ...]) -> int:
        sizes = [tensor.shape[axis] for tensor in among if not known(tensor.shape[axis] == 1)]
        if any(known(size != sizes[0]) for size in sizes):
            advice = "; for grouped heads pass enable_gqa=True" if axis == -3 else ""
            check.wrong_value(
                f"the leading axes of query, key and value must broadcast, got {shapes}{advice}"
            )
        return sizes[0] if sizes else 1

    batch = [broadcast(axis, (query, key, value)) for axis in range(padded - 3)]
    heads = query.shape[-3] if enable_gqa else broadcast(-3, (query, key, value))
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        kv_heads = math.lcm(key.shape[-3], value.shape[-3])
        key, value = [tensor.repeat_interleave(kv_heads // tensor.shape[-3], -3) for tensor in (key, value)]
    kv_heads = broadcast(-3, (key, value))

    def merged(tensor: Tensor, heads: int) -> Tensor:
        return tensor.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        mask = check.array("attn_mask", mask, sorted({"bool", "float32", dtype_of(query)}))
        target = (*batch, heads, query.shape[-2], key.shape[-2])
        mask = check.broadcastable("attn_mask", mask, target, "(..., heads, queries, keys)")
        if len(batch) > 1:
            shared = all(known(size == 1) for size in mask.shape[:-3])
            mask = mask.flatten(0, -4) if shared else merged(mask, -1)
    leading = (*batch, heads)[padded - rank :]
    return leading, merged(query, heads), merged(key, kv_heads), merged(value, kv_heads), mask
