"""Attention over a sequence that is split across the ranks of a process group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from twinattn._ops.context_parallel import join, prepare_ring, split
from twinattn.torch._checks import TorchChecker, autocast, autocasting
from twinattn.torch._ring import RingAttention


def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any,
    order: str,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Returns this rank's slice of `attention` over the whole sequence, given its slices of q, k and v.

    Every rank of the process `group` must make the call, and the backward pass, with the same shapes.
    `order` says which tokens each holds, as in `split_sequence`; "zigzag" balances causal work.
    """
    if autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
    check = TorchChecker("context_parallel_attention")
    arrays, numbers, zigzag = prepare_ring(
        check, q, k, v, order, causal=causal, scale=scale, deterministic=deterministic
    )
    return_lse = check.flag("return_lse", return_lse)
    for name, tensor in arrays.items():
        if hasattr(tensor, "placements"):
            check.wrong_type(f"{name} must be this rank's slice, got a DTensor; pass {name}.to_local()")
    if not isinstance(group, dist.ProcessGroup):
        check.wrong_type(
            "group must be a process group that holds this rank, such as torch.distributed.group.WORLD, "
            f"got {check.kind_of(group)}"
        )
    settings = (
        group.group_name,
        zigzag,
        "causal" in numbers,
        numbers.get("scale"),
        "deterministic" in numbers,
    )
    out, lse, _ = RingAttention.apply(q, k, v, settings)
    return (out, lse) if return_lse else out


def split_sequence(x: Tensor, parts: int, *, order: str, axis: int = 1) -> list[Tensor]:
    """Each device's slice of `x`. In "zigzag" order device r of N holds chunks r and 2N - 1 - r of 2N."""
    return split(TorchChecker("split_sequence"), torch.cat, x, parts, order, axis)


def join_sequence(slices: Sequence[Tensor], *, order: str, axis: int = 1) -> Tensor:
    """Undoes `split_sequence`."""
    return join(TorchChecker("join_sequence"), torch.cat, slices, order, axis)
