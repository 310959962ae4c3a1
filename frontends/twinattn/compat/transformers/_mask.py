"""The mask function: it describes which keys a query sees, instead of listing the pairs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from twinattn.compat.transformers._pattern import Pattern, read_pattern
from twinattn.compat.transformers._visibility import Visibility
from twinattn.torch._checks import known

# Up to here a step is decoding (or checking a draft), which the cache kernel splits along the keys.
_MOST_DECODED_TOKENS = 16
# A step that reads no more keys than this in all waits for the host, not for the kernel. On a GPU the
# drop-in splits the keys as the cache kernel does, so there every step counts as short.
_MOST_KEYS_IN_A_SHORT_STEP = 2048

_CAUSAL = Pattern(right=0)


def is_decoding(queries: int, keys: int) -> bool:
    """Sets no guard on a symbolic length, so that one exported program serves every length."""
    return known(queries <= _MOST_DECODED_TOKENS) and not known(queries == keys)


def _on_host(padding: Tensor) -> np.ndarray | None:
    """One copy, which launches no kernel. None where the flags have no values to read."""
    # `is_tracing` takes as long as the copy, so an ordinary tensor in an eager step goes without it.
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if traced or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return None
    if type(padding) is not Tensor and is_tracing(padding):
        return None
    try:
        return padding.numpy(force=True)
    except RuntimeError:  # on the meta device, or under torch.func
        return None


def _all(flags: np.ndarray) -> bool:
    """NumPy's reduction takes ten times as long, once a step has pushed it out of the processor's caches."""
    return 0 not in flags.tobytes()


def _add_padding(
    seen: Visibility, padding: Tensor, flags: np.ndarray | None, first_key: int, offset: int | Tensor
) -> None:
    """Prefers lengths to a row of flags: the cache kernel takes no flags, and the others skip by lengths."""
    batch, _, queries, keys = seen.shape
    on_left = on_right = False
    if flags is not None:
        # Causality hides the later slots of a static cache, whatever their flags say.
        end = max(0, min(keys, int(offset) + queries)) if seen.causal else keys
        flags = flags[:, first_key : first_key + end]
        complete = flags.shape[1] == end  # a missing flag hides its key
        if complete and _all(flags):
            return
        on_right = bool((flags[:, 1:] <= flags[:, :-1]).all())
        on_left = complete and bool((flags[:, 1:] >= flags[:, :-1]).all())
        kept = np.broadcast_to(flags.sum(1, dtype=np.int32), batch)

    if on_right:
        seen.kv_lengths = torch.tensor(kept, device=seen.device)
    else:
        padded: Any = masking_utils.prepare_padding_mask(padding, keys, first_key)
        seen.mask = padded[:, None, None, first_key : first_key + keys]
    if seen.cache_range is None:
        return
    if on_left:
        seen.cache_range = (seen.cache_range[0], torch.tensor(end - kept, device=seen.device))
    elif seen.kv_lengths is not None and not seen.causal:
        seen.cache_range = (seen.kv_lengths, None)
    else:
        seen.cache_range = None


def _place_queries(seen: Visibility, offset: int | Tensor) -> None:
    batch, _, queries, keys = seen.shape
    on_device = isinstance(offset, Tensor)
    if (seen.causal or seen.window) and (on_device or offset != keys - queries):
        # A tensor, so that a compiled step is not specialized on it.
        seen.q_offset = offset if isinstance(offset, Tensor) else torch.full((), offset, device=seen.device)
    if seen.segment_ids is not None or not is_decoding(queries, keys):
        return
    if seen.q_offset is None and (seen.causal or not seen.window):
        seen.cache_range = (torch.full((batch,), keys, dtype=torch.int32, device=seen.device), None)
    elif seen.q_offset is not None and seen.causal and (on_device or 0 <= offset <= keys - queries):
        seen.cache_range = (seen.q_offset.expand(batch) + queries, None)


def describe_mask(**call: Any) -> Visibility | Tensor:
    """Has the keywords of Transformers' mask functions."""
    padding, keeps = call.get("attention_mask"), call.get("mask_function", masking_utils.causal_mask_function)
    if isinstance(padding, Visibility):  # `generate` made it ahead of the model
        return padding
    batch, queries, keys = call["batch_size"], call["q_length"], call["kv_length"]
    first_key = call.get("kv_offset", 0)
    # Subtracting also copies a static cache's counter, which the first layer advances in place.
    offset = call.get("q_offset", 0) - first_key
    seen = Visibility(
        torch.Size((batch, 1, queries, keys)),
        call.get("dtype", torch.float32),
        torch.device(call.get("device", "cpu")),
        type(call.get("config")),
    )

    pattern: Pattern | None = _CAUSAL
    if keeps is not masking_utils.causal_mask_function:
        pattern = None if call.get("use_vmap") else read_pattern(keeps)
    if pattern is not None and pattern.segments is not None:
        whole = not isinstance(offset, Tensor) and offset == first_key == 0 and queries == keys
        pattern = pattern if whole and pattern.segments.shape == (batch, keys) else None
    if pattern is None or (padding is not None and padding.ndim != 2):
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen.mask = masking_utils.sdpa_mask(**{**call, **always})
        return seen

    # Leave to skip the mask is withheld for a packed batch, for a static cache's step, and by a model that
    # will edit the mask.
    skippable = call.get("allow_is_causal_skip", True) or call.get("allow_is_bidirectional_skip", False)
    static_step = known(queries == 1) and (isinstance(offset, Tensor) or pattern.left is not None)
    if not (skippable or static_step or pattern.segments is not None):
        return masking_utils.eager_mask(**call)

    seen.causal, seen.segment_ids = pattern.right == 0, pattern.segments
    if pattern.left is not None or pattern.right:
        seen.window = (pattern.left, pattern.right)
    padding = None if padding is None else padding.bool()
    flags = None if padding is None else _on_host(padding)
    growing = skippable and not isinstance(offset, Tensor) and not torch.compiler.is_compiling()
    if growing and queries == 1 and offset == keys - 1 and pattern.segments is None:
        in_window = pattern.left is None or pattern.left >= offset
        short = seen.device.type == "cuda" or batch * keys <= _MOST_KEYS_IN_A_SHORT_STEP
        covered = flags is not None and flags.shape[1] >= first_key + keys and _all(flags)
        if in_window and short and (padding is None or covered):
            seen.is_short_step = True
            return seen
    _place_queries(seen, offset)
    if padding is not None:
        _add_padding(seen, padding, flags, first_key, offset)
    return seen
