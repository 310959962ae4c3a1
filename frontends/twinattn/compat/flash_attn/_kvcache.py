"""`flash_attn_with_kvcache`: rotate, append, attend."""

from typing import Any

import torch
from torch import Tensor

from twinattn._ops.cache import prepare_append, prepare_cached_attention
from twinattn._ops.checks import FLOATS, INTEGERS, Checker
from twinattn.compat.flash_attn._conventions import call, heads_first, score_options, without_gradient
from twinattn.torch import append_to_cache, attention_with_cache
from twinattn.torch._checks import TorchChecker


def _check_rotary(check: Checker, cos: Any, sin: Any, head_size: int, capacity: int) -> None:
    check.rank("rotary_cos", check.array("rotary_cos", cos, FLOATS), 2, "(positions, rotary size / 2)")
    check.shape("rotary_sin", check.array("rotary_sin", sin, FLOATS), cos.shape, "rotary_cos.shape")
    if check.known(2 * cos.shape[1] > head_size) or check.known(cos.shape[0] < capacity):
        check.wrong_value(
            f"rotary_cos must have a row for each of the cache's {capacity} positions "
            f"and at most {head_size // 2} columns, got shape {tuple(cos.shape)}"
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, advance: bool, interleaved: bool) -> Tensor:
    """Rotates the leading features of (B, S, H, D), at positions that start at `starts` and may advance."""
    positions = starts[:, None] + torch.arange(x.shape[1] if advance else 1, device=x.device)
    positions = positions.clamp(0, cos.shape[0] - 1)  # the kernels report invalid lengths
    wide, pairs = torch.promote_types(x.dtype, torch.float32), cos.shape[1]
    cos, sin = cos[positions][:, :, None].to(wide), sin[positions][:, :, None].to(wide)
    axis, split = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, split).unbind(axis)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def _lengths(check: Checker, cache_seqlens: Any, q: Tensor) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return check.per_sequence("cache_seqlens", cache_seqlens, q.shape[0])
    return torch.full(q.shape[:1], check.integer("cache_seqlens", cache_seqlens, 0), device=q.device)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches from `cache_seqlens` on, then attends to the caches.

    `cache_seqlens` counts `cache_leftpad` but not the new tokens. `num_splits` must be 0, which leaves the
    choice to the kernel. Has no gradient.
    """
    check = TorchChecker("flash_attn_with_kvcache")
    options = score_options(check, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if check.integer("num_splits", num_splits, 0):
        # A fixed count promises a row the same bits in any batch.
        check.wrong_value(f"num_splits must be 0, since the kernel picks its own splits, got {num_splits}")
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check.rank(name, check.array(name, tensor, FLOATS), 4, "(B, S, H, D)")
    appends, rotates = k is not None or v is not None, rotary_cos is not None or rotary_sin is not None
    if appends and cache_seqlens is None:
        check.wrong_value("cache_seqlens must say where k and v go, got None")
    if rotates and not appends:
        check.wrong_value("rotary_cos and rotary_sin need new keys, got k=None")

    batch, capacity, table = q.shape[0], k_cache.shape[1], block_table
    if block_table is not None:
        if cache_batch_idx is not None:
            check.wrong_value("block_table and cache_batch_idx each say where a sequence is, got both")
        check.rank(
            "block_table", check.array("block_table", block_table, INTEGERS), 2, "(B, blocks per sequence)"
        )
        capacity *= block_table.shape[1]
    elif cache_batch_idx is not None:  # each row of the cache is one page
        table = check.per_sequence("cache_batch_idx", cache_batch_idx, batch)[:, None]
    else:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if cache_leftpad is not None:
        check.per_sequence("cache_leftpad", cache_leftpad, batch)
    options.update(page_table=table, kv_starts=cache_leftpad)
    lengths, inputs = _lengths(check, capacity if cache_seqlens is None else cache_seqlens, q), (q, k, v)
    return_lse = check.flag("return_softmax_lse", return_softmax_lse)

    with torch.no_grad():
        if appends:
            # Both calls are checked before the first of them writes.
            prepare_cached_attention(check, q, k_cache, v_cache, lengths, cu_seqlens_q=None, **options)
            arrays = prepare_append(check, k_cache, v_cache, k, v, lengths, table, None)
            if rotates:
                _check_rotary(check, rotary_cos, rotary_sin, q.shape[-1], capacity)
                angles: tuple[Any, Any, Tensor] = (rotary_cos, rotary_sin, lengths)
                q = _rotate(q, *angles, causal or options["window"] is not None, rotary_interleaved)
                arrays["k"] = _rotate(arrays["k"], *angles, True, rotary_interleaved)
            call(check, append_to_cache, **arrays)
            lengths = lengths + arrays["k"].shape[1]
        result = call(
            check, attention_with_cache, q, k_cache, v_cache, lengths, return_lse=return_lse, **options
        )
    out = without_gradient(check, result[0] if return_lse else result, *inputs, k_cache, v_cache)
    return (out, heads_first(result[1])) if return_lse else out
