"""The mask function: it describes which keys a query sees, instead of listing the pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from twinattn._ops.attention_checks import Window

# Up to here a step is decoding (or checking a draft), which the cache kernel splits along the keys.
MOST_DECODED_TOKENS = 16

_NOT_A_TENSOR = (
    "twinattn: this model computes with the attention mask itself instead of passing it to Transformers' "
    'attention interface, so it cannot use attn_implementation="twinattn"'
)


@dataclass(eq=False)
class Visibility:
    """What a model hands to its layers in place of a mask. The fields mean what `attention`'s keywords do."""

    shape: tuple[int, int, int, int] | None = None  # of the mask that this stands for
    causal: bool = False
    window: Window | None = None
    q_offset: int | Tensor | None = None
    kv_lengths: Tensor | None = None
    segment_ids: Tensor | None = None
    mask: Tensor | None = None
    # If `attention_with_cache` can say the same: its `kv_lengths` and `kv_starts`, or None for no bound.
    cache_range: tuple[Tensor | None, Tensor | None] | None = None

    ndim = 4  # tells a model that the mask is already prepared

    def hides_nothing(self) -> bool:
        return not self.causal and self.window is self.kv_lengths is self.segment_ids is self.mask is None

    def contiguous(self) -> "Visibility":
        return self

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    __add__ = __radd__ = __getitem__ = __invert__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)


def _any_pattern(call: dict[str, Any]) -> Visibility:
    pairs: Any = masking_utils.sdpa_mask(
        **{**call, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    )
    return Visibility(tuple(pairs.shape), mask=pairs)


def _packed_segments(
    keeps: Callable[..., Tensor], batch: int, length: int, device: Any
) -> tuple[Tensor, Tensor]:
    """Reads packed sequences off a mask's two inner diagonals. Also says whether any token sees the next."""
    rows, later = torch.arange(batch, device=device)[:, None], torch.arange(1, length, device=device)[None]
    head = rows.new_zeros((1, 1))
    starts_anew = ~keeps(rows, head, later, later - 1).expand(batch, -1)
    segments = torch.nn.functional.pad(starts_anew.cumsum(1, dtype=torch.int32), (1, 0))
    return segments, keeps(rows, head, later - 1, later).any()


def _add_padding(seen: Visibility, padding: Tensor, ends: Tensor | None) -> None:
    """Prefers lengths to a row of flags, where the flags can be read. `ends` is past the last query's key."""
    if is_tracing(padding):
        seen.mask, seen.cache_range = padding[:, None, None], None
        return
    # Causality hides the slots from `ends` on, whatever their flags say.
    filled = (
        padding if ends is None else padding | (torch.arange(padding.shape[1], device=padding.device) >= ends)
    )
    tests = [filled, filled[:, 1:] >= filled[:, :-1], padding[:, 1:] <= padding[:, :-1]]
    unpadded, on_left, on_right = torch.stack([test.all() for test in tests]).tolist()
    if unpadded:
        return
    if on_right:
        seen.kv_lengths = padding.sum(1)
    else:
        seen.mask = padding[:, None, None]
    if seen.cache_range is None:
        return
    if on_left:
        seen.cache_range = (seen.cache_range[0], (~filled).sum(1))
    else:
        seen.cache_range = (seen.kv_lengths, None) if on_right and not seen.causal else None


def _place_queries(seen: Visibility, offset: int | Tensor, device: Any) -> Tensor | None:
    """Returns the position after the last query, if a causal mask has unused cache slots from there on."""
    assert seen.shape
    batch, _, queries, keys = seen.shape
    fits, ends = isinstance(offset, Tensor) or 0 <= offset <= keys - queries, None
    if (seen.causal or seen.window) and (isinstance(offset, Tensor) or offset != keys - queries):
        # A tensor, so that a compiled step is not specialized on it.
        seen.q_offset = offset if isinstance(offset, Tensor) else torch.full((), offset, device=device)
        ends = seen.q_offset + queries if seen.causal else None
    if (
        queries <= MOST_DECODED_TOKENS
        and seen.segment_ids is None
        and (fits if seen.causal else not seen.window)
    ):
        seen.cache_range = (None if ends is None else ends.repeat(batch), None)
    return ends


def describe_mask(**call: Any) -> Visibility | Tensor:
    """Has the keywords of Transformers' mask functions, and tells the pattern from how they are called."""
    padding, keeps = call.get("attention_mask"), call.get("mask_function", masking_utils.causal_mask_function)
    if isinstance(padding, Visibility):  # `generate` made it ahead of the model
        return padding
    batch, queries, keys = call["batch_size"], call["q_length"], call["kv_length"]
    device, width, first_key = call.get("device", "cpu"), call.get("local_size"), call.get("kv_offset", 0)
    # Subtracting also copies a static cache's counter, which the first layer advances in place.
    offset = call.get("q_offset", 0) - first_key
    # Withheld for packed batches, for a static cache's steps, and by a model that will edit the mask.
    skippable = call.get("allow_is_causal_skip", True) or call.get("allow_is_bidirectional_skip", False)

    seen = Visibility((batch, 1, queries, keys), causal=keeps is masking_utils.causal_mask_function)
    if not seen.causal and keeps is not masking_utils.bidirectional_mask_function:
        chunked = width is not None and width == getattr(call.get("config"), "attention_chunk_size", None)
        if call.get("use_vmap", True) or chunked or keeps.__name__ != "and_mask":
            return _any_pattern(call)
        # What is left is a window, packing, or both.
        seen.causal = "allow_is_bidirectional_skip" not in call
        if width is not None:
            seen.window = (width - 1, 0) if seen.causal else (width, width)
        if not skippable and padding is None and not isinstance(offset, Tensor) and queries == keys:
            seen.segment_ids, looks_ahead = _packed_segments(keeps, batch, queries, device)
            if seen.causal and is_tracing(looks_ahead):
                torch._assert_async(
                    ~looks_ahead,
                    "twinattn: a compiled model with bidirectional blocks needs an attention_mask",
                )
            elif seen.causal and looks_ahead:
                return _any_pattern(call)
        elif width is None:
            return _any_pattern(call)

    static_step = queries == 1 and (isinstance(offset, Tensor) or width is not None)
    if not (skippable or static_step or seen.segment_ids is not None):
        return masking_utils.eager_mask(**call)
    ends = _place_queries(seen, offset, device)
    if padding is not None:
        flags: Any = masking_utils.prepare_padding_mask(padding, keys, first_key)
        _add_padding(seen, flags[:, first_key : first_key + keys].bool().expand(batch, -1), ends)
    return seen
