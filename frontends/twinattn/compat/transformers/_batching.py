"""Continuous batching: `generate_batch` and its manager."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, __version__
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    initialization,
    input_outputs,
)

from twinattn.torch import append_to_cache, attention_varlen, attention_with_cache

# Up to 5.18, Transformers switches a model to a second name, under which it makes no masks.
_HAS_PAGED_NAMES = "paged|sdpa" in AttentionInterface()
PAGED_NAME = "paged|twinattn"
# Their layers rearrange what the cache returns, which with a block table is only the new token.
_NEED_GATHERED_KEYS = ("diffllama", "jetmoe", "doge")


def _is_ours(config: Any) -> bool:
    return config._attn_implementation in ("twinattn", PAGED_NAME)


def needs_mask(config: Any) -> bool:
    """Doge computes with its mask, and with the cached values, which older versions do not give a layer."""
    return config.model_type == "doge" and not _HAS_PAGED_NAMES


def _keep_ours(switch: Any, manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
    """The original refuses other names, or moves the model to flash-attn."""
    if not _is_ours(model.config):
        switch(manager, model, *arguments, **keywords)
    elif _HAS_PAGED_NAMES and model.config.model_type == "diffllama":
        # Its layers attend twice, and each call would write its own values into the same cache slots.
        raise ValueError(
            f"twinattn: continuous batching of DiffLlama needs a later Transformers, got {__version__}"
        )
    elif _HAS_PAGED_NAMES and model.config._attn_implementation != PAGED_NAME:
        model.set_attn_implementation(PAGED_NAME)
        manager._original_attn_impl = "twinattn"


def _needs_no_mask(is_flash: Any, config: Any, *arguments: Any, **keywords: Any) -> bool:
    """Turns CUDA graphs and asynchronous batching on by default."""
    return not needs_mask(config) if _is_ours(config) else is_flash(config, *arguments, **keywords)


def _build_masks(is_needed: Any, config: Any) -> bool:
    return needs_mask(config) if _is_ours(config) else is_needed(config)


def _keep_block_table(check: Any, config: Any, cb_config: Any, *arguments: Any, **keywords: Any) -> None:
    if not _is_ours(config):
        check(config, cb_config, *arguments, **keywords)
    elif config.model_type in _NEED_GATHERED_KEYS:
        cb_config.max_blocks_per_request = 0


def _finish_reset(reset: Any, buffers: Any, *arguments: Any, **keywords: Any) -> None:
    """In 5.17 no stream waits for it, so on a busy GPU it can erase the first batch's inputs."""
    reset(buffers, *arguments, **keywords)
    if _is_ours(buffers.config) and buffers.device.type == "cuda":
        torch.cuda.synchronize(buffers.device)


def _await_inputs(get_inputs: Any, buffers: Any, *arguments: Any, **keywords: Any) -> Any:
    """Synchronous batching writes a step's inputs on the current stream, and computes on another."""
    if _is_ours(buffers.config) and buffers.compute_stream is not None:
        buffers.compute_stream.wait_stream(torch.cuda.current_stream(buffers.device))
    return get_inputs(buffers, *arguments, **keywords)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The names differ between versions."""
    if original := getattr(owner, name, None):
        setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def admit_to_continuous_batching() -> None:
    """Transformers decides four things by an implementation's name, and has no registry for them."""
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_ours)
    _wrap(initialization, "is_flash_attention_requested", _needs_no_mask)
    _wrap(input_outputs, "attn_mask_is_needed", _build_masks)
    _wrap(initialization, "ensure_block_table_is_available", _keep_block_table)
    _wrap(initialization, "ensure_decode_fast_path_is_available", _keep_block_table)
    _wrap(input_outputs.ContinuousBatchingIOs, "__init__", _finish_reset)
    _wrap(input_outputs.ContinuousBatchingIOs, "reset", _finish_reset)
    _wrap(input_outputs.ContinuousBatchingIOs, "get_model_kwargs", _await_inputs)


def _window_width(module: Any) -> int | None:
    """As the cache sees it. Not every model passes `sliding_window` to its attention function."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _update_cache(layer: int, key: Tensor, value: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """What the layers of later versions do themselves: gather the keys, or put the pages into `batch`."""
    cache, tables = batch["cache"], batch.get("block_table")
    if not _HAS_PAGED_NAMES:
        return cache.update(key, value, layer, batch)
    if tables is None:
        key, value = cache.update(key, value, layer, batch["read_index"], batch["write_index"])
        return key.transpose(0, 1)[None], value.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):
        group, *pages = cache.get_cache_for_block_table(layer)
    else:  # 5.17
        group, place = cache.layer_index_to_group_indices[layer]
        pages = [
            rows[place].unflatten(0, (-1, cache.block_size)) for rows in (cache.key_cache, cache.value_cache)
        ]
    batch.update(block_table=tables[group], k_cache=pages[0], v_cache=pages[1])
    return key, value


@torch.compiler.disable  # the caches are overlapping views of one buffer, which a compiled graph would copy
def attend_in_batch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: dict[str, Any],
    batch: dict[str, Any],
) -> Tensor:
    """Takes (1, H, T, D). A step that only decodes has a block table; for any other the keys are gathered."""
    width = _window_width(module)
    options = {**scores, "causal": True, "window": None if width is None else (width - 1, 0)}
    if batch.get("cache") is not None:
        key, value = _update_cache(module.layer_idx, key, value, batch)
    cu_q, cu_k = batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]
    if isinstance(cu_k, dict):
        cu_k = cu_k["full_attention" if width is None else "sliding_attention"]
    table = batch.get("block_table")
    if table is None:
        q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
        return attention_varlen(q, k, v, cu_q, cu_k, **options)[None]

    # Each sequence has one token. One that pads the batch has length 0, so the append skips it.
    lengths, caches = cu_k.diff(), (batch["k_cache"], batch["v_cache"])
    q, k, v = (x.permute(2, 0, 1, 3)[: len(lengths)] for x in (query, key, value))
    append_to_cache(*caches, k, v, lengths - 1, page_table=table)
    out = attention_with_cache(q, *caches, lengths, page_table=table, **options).transpose(0, 1)
    padding = query.shape[2] - len(lengths)
    return torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padding)) if padding else out
