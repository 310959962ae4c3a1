"""The reference for `twinattn.compat.transformer_engine`'s modules and their `forward`."""

from twinattn._reference.entry import WRONG_INPUT, Entry

_FUSED, _UNFUSED = "transformer_engine.DotProductAttention", "transformer_engine.UnfusedDotProductAttention"
_MODULE = "A `torch.nn.Module`. Its `forward` describes a call."
_OUTPUT = (
    "The output in the queries' layout, with the heads merged into the last axis. It is a `Float8Output` "
    "with `fp8_output`, and comes with each head's largest logit if the module has `return_max_logit`."
)
_IGNORED = "changes nothing"
_DEFAULT = "`None` means the constructor's"

_SETTINGS = {
    "num_attention_heads": "the number of query heads, over all ranks",
    "kv_channels": "the head size, or a pair of the keys' and the values'",
    "num_gqa_groups": "the number of KV heads, over all ranks. The default is `num_attention_heads`",
    "attention_dropout": "the dropout rate in training mode",
    "qkv_format": 'the order of the axes: `"sbhd"`, `"bshd"`, or `"thd"` for packed sequences',
    "attn_mask_type": '`"no_mask"`, `"padding"`, `"arbitrary"`, `"causal"` or `"causal_bottom_right"`. '
    'The last two may start with `"padding_"`. `"causal"` aligns top-left',
    "window_size": "a sliding window `(left, right)`. -1 leaves a side unbounded, and (-1, 0) is no window",
    "sequence_parallel": "do not use `get_rng_state_tracker`",
    "tp_size": "the number of ranks that share the heads",
    "get_rng_state_tracker": "returns an object under whose `fork()` dropout's seed is drawn",
    "tp_group": "a process group, whose size replaces `tp_size`",
    "layer_number": "the layer's number in `inference_params`. The default is 1",
    "attention_type": '`"self"`, or `"cross"`, under which a single padding mask covers only the keys',
    "cp_group": "the process group over which each sequence is split, in zigzag order",
    "cp_global_ranks": _IGNORED,
    "cp_stream": _IGNORED,
    "cp_comm_type": '`"p2p"` for a ring, or `"a2a"` for an all-to-all',
    "softmax_scale": "the scores' factor. The default is 1 / sqrt(D)",
    "softmax_type": '`"vanilla"`, or one attention sink for each head: 0 with `"off-by-one"`, and '
    '`softmax_offset` with `"learnable"`',
    "return_max_logit": "also return each head's largest logit",
    "bottom_right_diagonal": "False anchors a window and ALiBi top-left, if the mask type is not causal",
    "softcap": "a positive number that bounds the scores, or 0 for none",
    "name": _IGNORED,
    "fp8_recipe": "a `Float8CurrentScaling` or a `DelayedScaling`, which turns FP8 on",
}

_CALL = {
    "query_layer": "the queries: (S, B, H, D), (B, S, H, D) or (T, H, D), with any strides",
    "key_layer": "the keys, likewise",
    "value_layer": "the values, likewise",
    "attention_mask": "True hides. For padding it is (B, 1, 1, S), or a pair for queries and keys. For "
    '`"arbitrary"` it is broadcastable to (B, H, Sq, Sk)',
    "cu_seqlens_q": "(B + 1,) integers: the running sum of the queries' lengths, from 0",
    "cu_seqlens_kv": "likewise for the keys",
    "cu_seqlens_q_padded": "the same with the gaps between packed sequences counted",
    "cu_seqlens_kv_padded": "likewise for the keys",
    "max_seqlen_q": "the length to which packed queries are padded where a call needs that. The default is T",
    "max_seqlen_kv": "likewise for the keys",
    "checkpoint_core_attention": _IGNORED,
    "core_attention_bias_type": '`"no_bias"`, `"pre_scale_bias"`, `"post_scale_bias"` or `"alibi"`',
    "core_attention_bias": "broadcastable to (B, H, Sq, Sk)",
    "alibi_slopes": '(H,) or (B, H), for `"alibi"`. The default is the standard slopes',
    "fast_zero_fill": _IGNORED,
    "inference_params": "a KV cache that is not paged, with the `step` method of Transformer Engine's",
    "pad_between_seqs": "False says that packed sequences have no gaps, which saves a copy",
    "fp8_output": "return a `Float8Output`. It needs emulated FP8",
    "num_splits": _IGNORED,
    "qkv_layout": 'a layout of Transformer Engine\'s that is not paged, such as `"bs3hd"`. It replaces '
    "`qkv_format`",
}
_OVERRIDES = ("qkv_format", "attn_mask_type", "window_size", "bottom_right_diagonal", "softcap")

ENTRIES = {
    _FUSED: Entry(
        "Attention on the fused kernels. Emulated FP8 and `return_max_logit` run unfused.",
        _SETTINGS,
        _MODULE,
        WRONG_INPUT,
    ),
    f"{_FUSED}.forward": Entry(
        "Attends from the queries to the keys and values.",
        _CALL | {name: f"{_SETTINGS[name]}. {_DEFAULT}" for name in _OVERRIDES},
        _OUTPUT,
        WRONG_INPUT,
    ),
    _UNFUSED: Entry(
        "Attention as a matmul, a softmax and a matmul. With `fp8_recipe` it emulates FP8.",
        {
            "softmax_scale": "the scores' factor",
            "attention_dropout_ctx": "returns the context in which dropout's seed is drawn",
            "layer_number": _IGNORED,
        },
        _MODULE,
        WRONG_INPUT,
        like=_FUSED,
    ),
    f"{_UNFUSED}.forward": Entry(
        "Attends from the queries to the keys and values, holding all the scores.",
        {name: _SETTINGS[name] for name in _OVERRIDES if name != "qkv_format"}
        | {
            "_alibi_cache": "changes nothing, and may be left out",
            "qkv_layout": 'a layout of Transformer Engine\'s that is not paged, such as `"bs3hd"`',
            "inference_params": "the cache that gave the keys, which must not be paged",
            "softmax_offset": 'the sinks\' logits, one for each head. `"learnable"` needs them',
            "fp8": "emulate FP8, by current scaling if there is no recipe. The default is to do so with one",
            "fp8_meta": "must be `None` with FP8",
            "quantizers": "likewise",
        },
        _OUTPUT,
        WRONG_INPUT,
        like=f"{_FUSED}.forward",
    ),
}
