"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor

from twinattn.compat.transformers._mask import MOST_DECODED_TOKENS, Visibility
from twinattn.torch import attention, attention_varlen, attention_with_cache, unfused_attention

# These would change the result. Models also forward many keywords that are not meant for attention.
_UNSUPPORTED = ("head_mask", "indices", "block_indices", "sinks", "block_table")


def _on(device: torch.device, value: Any) -> Any:
    """A model's layers may be spread over devices."""
    return value.to(device) if isinstance(value, Tensor) else value


def _without_mask(queries: int, keys: int, causal: bool, width: int | None) -> Visibility:
    """One query is the last token; more are the first, since they can only be a static cache's prefill."""
    seen = Visibility(causal=causal, window=None if width is None else (width - 1, width - 1))
    if queries > 1 and queries != keys and (causal or width is not None):
        seen.q_offset = 0
    elif queries <= MOST_DECODED_TOKENS:
        seen.cache_range = (None, None)
    return seen


def _read_mask(mask: Any, bias: Tensor | None, q: Tensor, k: Tensor) -> tuple[Visibility, Tensor | None]:
    if isinstance(mask, Visibility):
        assert mask.shape
        if not mask.hides_nothing() and (mask.shape[2] != q.shape[1] or mask.shape[3] != k.shape[1]):
            raise ValueError(
                f"twinattn: attention_mask was made for {mask.shape[2]} queries and {mask.shape[3]} keys, "
                f"got {q.shape[1]} and {k.shape[1]}"
            )
        return mask, bias
    if not isinstance(mask, Tensor):
        raise TypeError(f"twinattn: attention_mask must be a tensor, got {type(mask).__name__}")
    if mask.ndim != 4:
        raise ValueError(
            f"twinattn: a layer's attention_mask must have rank 4, got shape {tuple(mask.shape)}"
        )
    if mask.is_floating_point():
        return Visibility(), mask if bias is None else bias + mask
    return Visibility(mask=mask), bias


def _segments(boundaries: Tensor, tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[0] * tokens.shape[1], device=tokens.device)
    return torch.searchsorted(boundaries.long(), positions, right=True).view(tokens.shape[:2])


def _may_decode(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    """The cache kernel has no gradient, and does not cast its cache."""
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    return not trains and q.dtype == k.dtype == v.dtype and q.shape[1] <= MOST_DECODED_TOKENS


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
    dropout: float = 0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = False,
    deterministic: bool | None = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, H, S, D), and returns (B, S, H, D) with the weights if they are asked for.

    As in eager attention a mask says everything: `is_causal` and `sliding_window` count only without one.
    """
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise ValueError(f"twinattn: {name} is not supported, got {type(others[name]).__name__}")
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("twinattn: cu_seq_lens_q and cu_seq_lens_k go together, got only one")
    q, k, v, device = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), query.device
    if q.shape[0] != k.shape[0] and q.shape[0] == 1:  # learned queries
        q = q.expand(k.shape[0], -1, -1, -1)
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        seen, bias = _without_mask(q.shape[1], k.shape[1], bool(causal), sliding_window), position_bias
    else:
        seen, bias = _read_mask(attention_mask, position_bias, q, k)
    if bias is not None and bias.dtype != q.dtype:
        bias = bias.float()

    scores: dict[str, Any] = {"causal": seen.causal, "window": seen.window}
    scores.update(scale=scaling, softcap=softcap or None, sinks=s_aux)
    training: dict[str, Any] = {"dropout": dropout, "deterministic": bool(deterministic)}
    simple = bias is None and not output_attentions
    segment_ids = _on(device, seen.segment_ids)
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        # These replace the sequences that Transformers guessed from the positions.
        cu_q, cu_k = cu_seq_lens_q.to(device), cu_seq_lens_k.to(device)
        if simple and seen.mask is None and seen.kv_lengths is None:
            out = attention_varlen(
                q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, **scores, **training
            )
            return out.unflatten(0, q.shape[:2]), None
        if q.shape[1] != k.shape[1] and (seen.causal or seen.window or q.shape[0] > 1):
            raise ValueError(
                "twinattn: cu_seq_lens_q with padding, a bias or output_attentions needs as many queries "
                f"as keys, got {q.shape[1]} and {k.shape[1]}"
            )
        segment_ids = (_segments(cu_q, q), _segments(cu_k, k))
    elif simple and not dropout and seen.cache_range is not None and _may_decode(q, k, v, s_aux):
        lengths, starts = (_on(device, bound) for bound in seen.cache_range)
        if lengths is None:
            lengths = torch.full(k.shape[:1], k.shape[1], device=device)
        return attention_with_cache(q, k, v, lengths, kv_starts=starts, **scores), None

    scores.update(q_offset=_on(device, seen.q_offset), kv_lengths=_on(device, seen.kv_lengths))
    scores.update(segment_ids=segment_ids, mask=_on(device, seen.mask), bias=bias)
    if output_attentions:
        return unfused_attention(q, k, v, return_weights=True, **scores, **training)
    return attention(q, k, v, **scores, **training), None
