"""Packs a padded batch by its mask, and pads it again."""

import torch
from torch import Tensor

from twinattn._ops.checks import INTEGERS
from twinattn.torch._checks import TorchChecker

__all__ = ["pad_input", "unpad_input"]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of (B, S, ...) that either (B, S) mask marks. Waits for the device.

    Returns them, their indices in the flattened batch, the sequences' boundaries, the greatest length, and
    each sequence's count of tokens in `attention_mask`.
    """
    check = TorchChecker("unpad_input")
    if check.array("hidden_states", hidden_states).ndim < 2:
        check.wrong_value(f"hidden_states must be (B, S, ...), got shape {tuple(hidden_states.shape)}")

    def flags(name: str, mask: Tensor) -> Tensor:
        return check.shape(name, check.array(name, mask), hidden_states.shape[:2], "(B, S)").bool()

    used = flags("attention_mask", attention_mask)
    kept = used if unused_mask is None else used | flags("unused_mask", unused_mask)
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    tokens = hidden_states.flatten(0, 1).index_select(0, indices)
    return (
        tokens,
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Puts packed tokens back at `unpad_input`'s indices in a (batch, seqlen, ...) tensor of zeros."""
    check = TorchChecker("pad_input")
    if check.array("hidden_states", hidden_states).ndim < 1:
        check.wrong_value("hidden_states must be (T, ...), got shape ()")
    check.shape("indices", check.array("indices", indices, INTEGERS), hidden_states.shape[:1], "(T,)")
    batch, seqlen = check.integer("batch", batch, 0), check.integer("seqlen", seqlen, 0)
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))
