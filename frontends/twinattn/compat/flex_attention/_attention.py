"""`flex_attention` itself."""

from collections.abc import Callable
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from twinattn.compat.flex_attention._block_mask import mask_mod_of
from twinattn.compat.flex_attention._program import function_of
from twinattn.compat.flex_attention._recording import record
from twinattn.torch import custom_attention

_record_unseen = torch.compiler.disable(record)


def _recorded(score_mod: Any, mask_mod: Any, query: Tensor) -> Any:
    found = None
    # After a graph break in a loop Dynamo leaves the whole frame to Python, which then skips the loop.
    for _ in range(torch.compiler.is_dynamo_compiling()):
        found = record(score_mod, mask_mod, query)
    return _record_unseen(score_mod, mask_mod, query) if found is None else found


def _check_inputs(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.is_nested:
            raise TypeError(f"flex_attention: {name} must be a dense tensor, got {type(x).__name__}")
        if x.ndim != 4:
            raise ValueError(f"flex_attention: {name} must have shape (B, H, S, D), got {tuple(x.shape)}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"flex_attention: key must have query's {query.shape[1]} heads unless enable_gqa is True, "
            f"got {key.shape[1]}"
        )


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[False] = False,
    kernel_options: Any = None,
    *,
    return_aux: None = None,
) -> Tensor: ...


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[False] = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest,
) -> tuple[Tensor, AuxOutput]: ...


@overload
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: Literal[True] = ...,
    kernel_options: Any = None,
    *,
    return_aux: None = None,
) -> tuple[Tensor, Tensor]: ...


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Computes PyTorch's `flex_attention` in fused kernels, with or without `torch.compile`.

    Args:
        query: (B, Hq, Sq, D).
        key: (B or 1, Hkv, Sk, D).
        value: (B or 1, Hkv, Sk, Dv).
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns the new score. It may use PyTorch's
            elementwise functions and index the tensors that it captures, which get their gradients.
        block_mask: From `create_block_mask`, this module's or PyTorch's, or from `BlockMask.from_kv_blocks`.
        scale: The factor of q.k. The default is 1 / sqrt(D).
        enable_gqa: Allow fewer KV heads than query heads.
        return_lse: Also return each row's logsumexp, (B, Hq, Sq).
        kernel_options: Ignored. They tune PyTorch's own kernels.
        return_aux: An `AuxRequest`, which may ask for the logsumexp but not for `max_scores`.

    Returns:
        The output, (B, Hq, Sq, Dv). With `return_lse` or `return_aux`, a pair of it and the logsumexp or an
        `AuxOutput`.

    Raises:
        TypeError: An argument has the wrong type, or a function does something that cannot be traced.
        ValueError: A shape or a value is wrong.
    """
    _check_inputs(query, key, value, enable_gqa)
    if return_aux is not None and return_lse:
        raise ValueError("flex_attention: give return_lse or return_aux, got both")
    if return_aux is not None and return_aux.max_scores:
        raise ValueError("flex_attention: return_aux can ask for lse only, got max_scores=True")
    if key.shape[0] == 1 and value.shape[0] == 1:
        key, value = key.expand(query.shape[0], -1, -1, -1), value.expand(query.shape[0], -1, -1, -1)
    mask_mod = None if block_mask is None else mask_mod_of(block_mask, (*query.shape[:3], key.shape[2]))
    score, mask, arrays = _recorded(score_mod, mask_mod, query)

    wants_lse = bool(return_lse if return_aux is None else return_aux.lse)
    options = {"score_fn": function_of(score), "mask_fn": function_of(mask), "arrays": arrays, "scale": scale}
    try:
        results: Any = custom_attention(query, key, value, layout="bhsd", return_lse=wants_lse, **options)
    except (ValueError, TypeError) as error:
        raise type(error)(str(error).replace("custom_attention", "flex_attention", 1)) from None
    if return_aux is None:
        return results
    return (results[0], AuxOutput(lse=results[1])) if wants_lse else (results, AuxOutput())
