"""A tiny random model of any of Transformers' types, at its real head size, and inputs for it."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.compat.models import INDEXED

HEADS, TOKENS, WINDOW, VOCABULARY, MOST_PARAMETERS = 2, 16, 8, 96, 120_000_000

_DEPTH = r"(.*_)?(num_hidden_layers|num_layers|n_layers?|depth|(en|de)coder_layers)"
_HEADS = r"(.*_)?(attention_heads|num_heads|n_heads?)"
_KV_HEADS = r"(.*_)?(num_key_value_heads|num_kv_heads)"
_WIDTH = r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim)"
_INNER = r".*(intermediate_size|ffn_dim|d_ff|ffn_hidden_size|mlp_dim|intermediate_size_mlp|dim_feedforward)"
_EXPERTS = r"(moe_)?(num_local_experts|num_experts|n_routed_experts)"
_CHOSEN = r"(num_experts_per_tok|moe_topk|moe_k|top_k_experts)"

_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_QWEN4_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": WINDOW,
    "indexer_compress_ratio": 2,
}
_DETECTORS = ("d_fine", "deimv2", "pp_doclayout_v3", "pp_doclayout_v4", "rt_detr", "rt_detr_v2")
_RESNET = {"model_type": "resnet", "hidden_sizes": [16] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
# Where the default configuration has no attention in its first layers, or cannot run.
_SETTINGS = {
    **{name: {"num_queries": 8} for name in _DETECTORS},
    **{name: {"backbone_config": _RESNET} for name in ("conditional_detr", "deformable_detr", "detr")},
    "dbrx": {"d_model": 64, "n_heads": 2, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "glm4v_moe_text": {"rope_parameters": _MROPE["rope_parameters"], "head_dim": 128},
    "glm_image_text": _MROPE,
    "xmod": {"default_language": "en_XX"},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 40}},
    "esm": {"pad_token_id": 0, "mask_token_id": 1},
    "glm4v": {"text_config": _MROPE},
    "glm4v_text": _MROPE,
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", INDEXED],
        "index_num_heads": 1,
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2_moe": {"num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {"num_hidden_layers": 2, "layer_types": ["full_attention", INDEXED]},
    "qwen4_exp": {"text_config": _QWEN4_INDEXER},
    "qwen4_exp_text": _QWEN4_INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "sam2_hiera_det_model": {"image_size": [256, 256]},
    "sam2_vision_model": {
        "backbone_config": {"model_type": "sam2_hiera_det_model", "image_size": [256, 256]}
    },
}


def model_types():
    """Each type's base model, or its language model where it has one."""
    return dict(
        sorted(
            {**modeling_auto.MODEL_MAPPING_NAMES, **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}.items()
        )
    )


def model_class(name):
    class_name = model_types()[name]
    return getattr(transformers, class_name if isinstance(class_name, str) else class_name[0])


def _named(fields, pattern):
    return [name for name, value in fields.items() if type(value) is int and re.fullmatch(pattern, name)]


def _shrink_depth(config):
    """Keeps one layer of each kind."""
    fields = vars(config)
    for name in _named(fields, _DEPTH):
        depth = fields[name]
        lists = [key for key, x in fields.items() if isinstance(x, list) and len(x) == depth > 3]
        kinds = fields["layer_types"] if "layer_types" in lists else [0] * depth
        kept = sorted({kinds.index(kind) for kind in kinds} | set(range(min(depth, 2))) if depth else [])
        fields[name] = len(kept)
        for key in lists:
            fields[key] = [fields[key][layer] for layer in kept]
        if special := fields.get("_heterogeneity_spec"):  # layers with a head size of their own
            own = special.per_layer_overrides
            config.per_layer_config = {new: own[old] for new, old in enumerate(kept) if old in own}


def _first(fields, *names):
    return next((name for name in names if type(fields.get(name)) is int), None)


def _shrink_width(fields):
    """Drops heads, and narrows the model by as much, so that the head size stays."""
    counts = _named(fields, _HEADS)
    count = _first(fields, "num_attention_heads", "num_heads", *counts)
    width = _first(fields, "embed_dim", "hidden_size", "d_model", "n_embd", "dim")
    if count is None or width is None or fields[count] <= HEADS:
        return
    heads, main = fields[count], fields[width]
    for name in _named(fields, _WIDTH):
        fields[name] = main // heads * HEADS if fields[name] == main else fields[name]
    for name in _named(fields, _KV_HEADS):
        fields[name] = HEADS if fields[name] >= heads else 1
    for name in [*counts, *_named(fields, "mamba_d_ssm")]:
        own_width = fields.get(name.partition("_")[0] + "_hidden_size", fields[width])
        if own_width == fields[width]:  # or else these heads are in a part that was not narrowed
            fields[name] = max(fields[name] * HEADS // heads, 1)


def _complete(fields):
    """Some default configurations leave out what their own model needs."""
    if _first(fields, "num_attention_heads") and _first(fields, "hidden_size"):
        heads = fields["num_attention_heads"]
        usual = {"head_dim": fields["hidden_size"] // max(heads, 1), "num_key_value_heads": heads}
        usual |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
        for name, value in (usual | {"vocab_size": VOCABULARY}).items():
            if name in fields and fields[name] is None:
                fields[name] = value


def _shrink(config, narrow):
    fields = vars(config)
    for value in fields.values():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, narrow)
    _complete(fields)
    _shrink_depth(config)
    if narrow:
        _shrink_width(fields)
    for pattern, most in (
        (_INNER, 32),
        ("(q|kv|o)_lora_rank|out_hidden_size|projector_hidden_size|mamba_chunk_size", 32),
        (_EXPERTS, 4),
        (_CHOSEN, 2),
        ("n_group|topk_group", 1),
        ("sliding_window|attention_chunk_size|local_attention", WINDOW),
        ("index_topk|indexer_budget", WINDOW),
        ("index_kpool|index_block_size|index_topk_blocks", 2),
        ("(text_|encoder_hash_byte_group_)?vocab(_size)?(_per_layer_input)?", VOCABULARY),
    ):
        for name in _named(fields, pattern):
            fields[name] = min(fields[name], most)
    for name in _named(fields, "(pad|bos|eos|decoder_start)_token_id"):
        fields[name] = fields[name] if fields[name] < 3 else 0
    if fields.get("vocab_size_per_layer_input") and isinstance(fields.get("intermediate_size"), list):
        fields["intermediate_size"] = [32] * fields["num_hidden_layers"]
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0
    if (
        type(fields.get("image_size")) is type(fields.get("patch_size")) is int
        and "window_size" not in fields
    ):
        fields["image_size"] = min(fields["image_size"], 4 * fields["patch_size"])


def configurations(name):
    """The smallest first. Not every model can be narrowed by this file's rules."""
    for narrow in (True, False):
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(_SETTINGS.get(name, {})))
        if not isinstance(config, model_class(name).config_class):  # the language model of a larger one
            config = config.get_text_config()
        _shrink(config, narrow)
        yield config


def random_model(name, config, implementation, like=None):
    """Takes its weights from `like`, or else draws ones that are large enough for the scores to matter."""

    def build():
        return model_class(name)._from_config(copy.deepcopy(config), attn_implementation=implementation)

    if like is None:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in build().parameters())
        if count > MOST_PARAMETERS:
            raise MemoryError(f"{count} parameters")
    torch.manual_seed(0)
    model = build()
    if like is not None:
        model.load_state_dict(like.state_dict())
        return model.float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim >= 2 and parameter.is_floating_point():
                parameter.normal_(0, parameter[0].numel() ** -0.5 if parameter.ndim != 3 else 0.05)
    return model.float().eval()


def _find(config, *names):
    """The first of these fields, in the configuration or in one of its parts."""
    parts = [config, *(x for x in vars(config).values() if isinstance(x, transformers.PreTrainedConfig))]
    return next((vars(part)[name] for part in parts for name in names if vars(part).get(name)), None)


def pixels(config, *frames):
    size = _find(config, "image_size") or 64
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(2, *frames, _find(config, "num_channels") or 3, height, width)


def _tokens(*shape):
    return torch.randint(3, 30, shape)


def _padding(length):
    return (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()


def _patches():
    shapes = torch.tensor([[4, 4], [1, 13]])
    return {
        "pixel_values": torch.randn(2, 16, 768),
        "pixel_attention_mask": _padding(16),
        "spatial_shapes": shapes,
    }


def _spectrogram(bins):
    return lambda c: {"input_features": torch.randn(2, 40, bins), "attention_mask": _padding(40)}


def _series(config):
    return {"past_values": torch.randn(2, 128), "past_values_padding": torch.zeros(2, 128, dtype=torch.long)}


# Inputs that no rule below finds, as functions of the configuration.
_INPUTS = {
    "audio-spectrogram-transformer": lambda c: {"input_values": torch.randn(2, c.max_length, c.num_mel_bins)},
    "audioflamingo3_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 3000),
        "input_features_mask": _padding(3000),
    },
    "blip_2_qformer": lambda c: {
        "query_embeds": torch.randn(2, 8, c.hidden_size),
        "encoder_hidden_states": torch.randn(2, 20, c.encoder_hidden_size),
        "encoder_attention_mask": _padding(20),
    },
    "gemma4_vision": lambda c: {
        "pixel_values": torch.rand(2, 36, 768),
        "pixel_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1),
    },
    "granite_speech5_ctc": _spectrogram(320),
    "granite_speech5_encoder": _spectrogram(320),
    "idefics": lambda c: {
        "input_ids": _tokens(2, TOKENS),
        "attention_mask": _padding(TOKENS),
        "pixel_values": pixels(c, 1),
        "image_attention_mask": (torch.arange(TOKENS) > 3).expand(2, -1)[..., None].long(),
    },
    "patchtst": lambda c: {"past_values": torch.randn(2, c.context_length, c.num_input_channels)},
    "qwen3_asr_encoder": lambda c: {
        "input_features": torch.randn(2, c.num_mel_bins, 200),
        "input_features_mask": _padding(200),
    },
    "siglip2": lambda c: _patches() | {"input_ids": _tokens(2, TOKENS)},
    "siglip2_vision_model": lambda c: _patches(),
    "timesfm": lambda c: _series(c) | {"freq": torch.zeros(2, 1, dtype=torch.long)},
    "timesfm2_5": _series,
    "wav2vec2-bert": _spectrogram(160),
}


def inputs_for(model):
    """Candidates, the fullest first. The second sequence of text is padded on the right."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    if config.model_type in _INPUTS:
        yield _INPUTS[config.model_type](config)
    text, others = {}, {}
    if "input_ids" in takes:
        text["input_ids"] = torch.randint(3, min(_find(config, "vocab_size") or 30, 30), (2, TOKENS))
        text["attention_mask"] = _padding(TOKENS)
    if "decoder_input_ids" in takes:
        others["decoder_input_ids"] = _tokens(2, 5)
    bins, frames = _find(config, "num_mel_bins", "feature_size") or 80, _find(config, "num_frames") or 2
    media = {
        "pixel_values": lambda: [pixels(config), pixels(config, frames)],
        "pixel_values_videos": lambda: [pixels(config, frames)],
        "input_values": lambda: [torch.randn(2, 3840), torch.randn(2, 1, 3840)],
        "input_features": lambda: [
            torch.randn(2, bins, 2 * (_find(config, "max_source_positions") or 20)),
            torch.randn(2, 40, bins),
        ],
    }
    if "grid_thw" in takes:  # two images' patches, end to end
        patch = 3 * (_find(config, "temporal_patch_size") or 1) * _find(config, "patch_size") ** 2
        yield {next(iter(takes)): torch.randn(24, patch), "grid_thw": torch.tensor([[1, 4, 4], [1, 2, 4]])}
    for name, draw in media.items():
        for values in draw() if name in takes else ():
            yield text | others | {name: values}
    if text:
        yield text | others
