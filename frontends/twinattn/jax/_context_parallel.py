"""Attention over a sequence that is split along an axis of a `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from twinattn._ops.context_parallel import join, prepare_ring, split
from twinattn.jax._checks import JaxChecker
from twinattn.jax._ring import Settings, ring_attention
from twinattn.jax._sharding import vary_alike


def context_parallel_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    group: Any,
    order: str,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Returns this device's slice of `attention` over the whole sequence, given its slices of q, k and v.

    `group` names an axis of the enclosing `shard_map`. `order` says which tokens each device holds, as in
    `split_sequence`; "zigzag" balances causal work.
    """
    check = JaxChecker("context_parallel_attention")
    arrays, numbers, zigzag = prepare_ring(
        check, q, k, v, order, causal=causal, scale=scale, deterministic=deterministic
    )
    return_lse = check.flag("return_lse", return_lse)
    if not isinstance(group, str):
        check.wrong_type(f"group must be the name of an axis, got {check.kind_of(group)}")
    try:
        rank = lax.axis_index(group)
    except NameError:
        check.wrong_value(f"group must name an axis of the enclosing shard_map, got {group!r}")
    q, k, v, _ = vary_alike([*arrays.values(), rank])
    out, lse = ring_attention(Settings(group, zigzag, tuple(numbers.items())), q, k, v)
    return (out, lse) if return_lse else out


def split_sequence(x: Array, parts: int, *, order: str, axis: int = 1) -> list[Array]:
    """Each device's slice of `x`. In "zigzag" order device r of N holds chunks r and 2N - 1 - r of 2N."""
    return split(JaxChecker("split_sequence"), jnp.concatenate, x, parts, order, axis)


def join_sequence(slices: Sequence[Array], *, order: str, axis: int = 1) -> Array:
    """Undoes `split_sequence`."""
    return join(JaxChecker("join_sequence"), jnp.concatenate, slices, order, axis)
