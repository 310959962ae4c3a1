"""The attention function that a model's layers call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from transformers.utils.output_capturing import _active_collector

from twinattn.compat.transformers._batching import attend_in_batch, needs_mask
from twinattn.compat.transformers._mask import is_decoding
from twinattn.compat.transformers._selection import sparse_indices, with_selection
from twinattn.compat.transformers._visibility import Visibility
from twinattn.torch import (
    attention,
    attention_varlen,
    attention_with_cache,
    scaled_dot_product_attention,
    sparse_attention,
    unfused_attention,
)
from twinattn.torch._checks import known

# These would change the result. Models also forward many keywords that are not meant for attention.
_UNSUPPORTED = ("head_mask", "indices", "block_indices", "sinks", "block_table")
_NOT_IN_A_SHORT_STEP = frozenset((*_UNSUPPORTED, "write_index"))
# These run over a frame's codebooks, and over patches of bytes.
_NOT_OVER_TOKENS = ("csm_depth_decoder_model", "blt_global_transformer")

Options = dict[str, Any]


def _records_weights(module: torch.nn.Module) -> bool:
    """Many models collect `output_attentions` with hooks, and do not pass the keyword to their layers."""
    if torch.compiler.is_compiling():
        return any("attentions" in name for name in _active_collector.global_var or ())
    collected = _active_collector.get()
    records = bool(collected) and any("attentions" in name for name in collected)
    if getattr(module, "training", False):
        # Checkpointing runs a layer again after the collector is gone, and needs the same route.
        if collected is None:
            return vars(module).get("_twinattn_records_weights", False)
        vars(module)["_twinattn_records_weights"] = records
    return records


def _attends_within_text(module: torch.nn.Module, causal: bool, square: bool) -> bool:
    """A model forwards the text's `cu_seq_lens` to its vision tower and its cross-attention too."""
    config = getattr(module, "config", None)
    if config is None:
        return True
    if getattr(config, "is_encoder_decoder", False) or getattr(module, "is_cross_attention", False):
        return False
    if getattr(config, "model_type", "") in _NOT_OVER_TOKENS:
        return False
    has_vocabulary = getattr(config, "vocab_size", None) is not None
    is_tower = getattr(config, "base_config_key", "") not in ("", "text_config")  # a Q-Former, for one
    if causal or getattr(module, "is_causal", False):
        return has_vocabulary or not is_tower
    if is_tower or not has_vocabulary:
        return False
    # Some audio encoders have a vocabulary, but none numbers its positions as a text encoder does.
    in_encoder = hasattr(config, "max_position_embeddings") and not getattr(config, "is_decoder", False)
    return in_encoder and square and hasattr(module, "is_causal")


def _without_mask(q: Tensor, k: Tensor, causal: bool, width: int | None) -> tuple[Options, Any]:
    """One query is the last token; more are the first, since they can only be a static cache's prefill."""
    queries, keys = q.shape[1], k.shape[1]
    hiding: Options = {"causal": causal, "window": None if width is None else (width - 1, width - 1)}
    if (causal or width is not None) and not known(queries == keys) and queries > 1:
        return {**hiding, "q_offset": 0}, None
    if not is_decoding(queries, keys):
        return hiding, None
    return hiding, (torch.full(k.shape[:1], keys, dtype=torch.int32, device=k.device), None)


def _described(seen: Visibility, device: torch.device) -> Options:
    """A model's layers may be spread over devices."""
    tensors = {name: getattr(seen, name) for name in ("q_offset", "kv_lengths", "segment_ids", "mask")}
    moved = {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
    return {"causal": seen.causal, "window": seen.window, **moved}


def _listed(mask: Any, bias: Tensor | None) -> tuple[Options, Tensor | None]:
    if not isinstance(mask, Tensor):
        raise TypeError(f"twinattn: attention_mask must be a tensor, got {type(mask).__name__}")
    if mask.ndim != 4:
        raise ValueError(
            f"twinattn: a layer's attention_mask must have rank 4, got shape {tuple(mask.shape)}"
        )
    if mask.is_floating_point():
        return {"causal": False, "window": None}, mask if bias is None else bias + mask
    return {"causal": False, "window": None, "mask": mask}, bias


def _segments(boundaries: Tensor, tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[0] * tokens.shape[1], device=tokens.device)
    return torch.searchsorted(boundaries.long(), positions, right=True).view(tokens.shape[:2])


def _may_decode(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    """The cache kernel has no derivative, and does not cast its cache."""
    recording = torch.is_grad_enabled()
    for x in (q, k, v, sinks):
        if x is not None and ((recording and x.requires_grad) or unpack_dual(x).tangent is not None):
            return False
    return q.dtype == k.dtype == v.dtype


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
    # A short step's time is all on the host, and this is the route with the least Python.
    if (
        isinstance(attention_mask, Visibility)
        and attention_mask.is_short_step
        and attention_mask.tensor is s_aux is position_bias is cu_seq_lens_q is cu_seq_lens_k is None
        and not (softcap or dropout or output_attentions or deterministic)
        and _NOT_IN_A_SHORT_STEP.isdisjoint(others)
        and query.shape[2] == 1
        and key.shape[2] == attention_mask.shape[3]
        and not _records_weights(module)
    ):
        out = scaled_dot_product_attention(query, key, value, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    batching = "write_index" in others
    attention_mask = with_selection(module, attention_mask, key, others)
    for name in others:
        if name in _UNSUPPORTED and others[name] is not None and not (batching and name == "block_table"):
            raise ValueError(f"twinattn: {name} is not supported, got {type(others[name]).__name__}")
    selects = isinstance(attention_mask, Visibility) and attention_mask.indices is not None
    scores: Options = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux}
    # The mask then keeps the requests apart. A layer that passes the cache on has not gathered its keys.
    if batching and needs_mask(module.config) and others.get("cache") is None:
        cu_seq_lens_q = cu_seq_lens_k = None
    elif batching:
        # A described mask was guessed from the positions, without the cache.
        if isinstance(attention_mask, Tensor) or selects or position_bias is not None:
            raise ValueError("twinattn: continuous batching takes no mask or position_bias, got one")
        others.update(cu_seq_lens_q=cu_seq_lens_q, cu_seq_lens_k=cu_seq_lens_k)
        return attend_in_batch(module, query, key, value, scores, others), None
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise ValueError("twinattn: cu_seq_lens_q and cu_seq_lens_k go together, got only one")

    q, k, v, device = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), query.device
    (q_batch, _, queries, _), (batch, _, keys, _) = query.shape, key.shape
    if q_batch != batch and 1 in (q_batch, batch):  # learned queries, or one image for many prompts
        batch = max(q_batch, batch)
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))

    seen, bias, hiding = attention_mask, position_bias, None
    weighs = output_attentions or _records_weights(module)
    if selects:  # the indexer has kept packed sequences apart
        cu_seq_lens_q = cu_seq_lens_k = None
        if not (weighs or dropout) and bias is None and (indices := sparse_indices(seen, key)) is not None:
            return sparse_attention(q, k, v, indices, deterministic=bool(deterministic), **scores), None
    if seen is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        hiding, cache_range = _without_mask(q, k, bool(causal), sliding_window)
    elif not isinstance(seen, Visibility):
        (hiding, bias), cache_range = _listed(seen, bias), None
    elif seen.tensor is None and not selects and seen.shape == (batch, 1, queries, keys):
        cache_range = seen.cache_range
    elif seen.hides_nothing():
        hiding, cache_range = _without_mask(q, k, False, None)
    else:
        # Some models crop a mask that is too wide, but only if it is a tensor.
        (hiding, bias), cache_range = _listed(seen.as_tensor()[..., :keys].to(device), bias), None
    simple = bias is None and not weighs
    scores["deterministic"] = bool(deterministic)

    # Any other decoding step comes this way in every layer, so it returns before anything else is prepared.
    if cache_range and simple and not dropout and cu_seq_lens_q is None and _may_decode(q, k, v, s_aux):
        lengths, starts = cache_range
        if lengths.device != device:
            lengths, starts = lengths.to(device), None if starts is None else starts.to(device)
        band: Options = hiding or {"causal": seen.causal, "window": seen.window}  # type: ignore[union-attr]
        return attention_with_cache(q, k, v, lengths, kv_starts=starts, **band, **scores), None

    hiding = hiding or _described(seen, device)  # type: ignore[arg-type]
    scores["dropout"] = dropout
    packed = cu_seq_lens_q is not None and cu_seq_lens_k is not None
    if packed and _attends_within_text(module, hiding["causal"], queries == keys):
        # These replace the sequences that Transformers guessed from the positions.
        cu_q, cu_k = cu_seq_lens_q.to(device), cu_seq_lens_k.to(device)  # type: ignore[union-attr]
        band = {"causal": hiding["causal"], "window": hiding["window"]}
        if simple and "mask" not in hiding and "kv_lengths" not in hiding:
            out = attention_varlen(
                q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, **band, **scores
            )
            return out.unflatten(0, q.shape[:2]), None
        if queries != keys and (band["causal"] or band["window"] or batch > 1):
            raise ValueError(
                "twinattn: cu_seq_lens_q with padding, a bias or output_attentions needs as many queries "
                f"as keys, got {queries} and {keys}"
            )
        hiding["segment_ids"] = (_segments(cu_q, q), _segments(cu_k, k))

    if bias is not None and bias.dtype != q.dtype:
        bias = bias.to(torch.promote_types(q.dtype, torch.float32))
    if weighs:
        return unfused_attention(q, k, v, bias=bias, return_weights=True, **hiding, **scores)
    return attention(q, k, v, bias=bias, **hiding, **scores), None
