"""Tiny random models match eager attention, whatever the batch and the cache."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from transformers import masking_utils  # noqa: E402

from tests.compat.models import WINDOW, assert_near, both, check_generation, check_training_step, tiny  # noqa: E402
from tests.support.targets import fastest_backend, served_by  # noqa: E402
from twinattn.compat.transformers import register  # noqa: E402

TOKENS = 19
DECODERS = ["llama", "gemma2", "gpt_oss"]
HIDDEN = {"none": slice(0), "left": slice(7), "right": slice(12, None), "holes": slice(3, 9, 2)}


def padded(padding, device="cpu"):
    ids = torch.randint(3, 50, (2, TOKENS), generator=torch.Generator().manual_seed(1)).to(device)
    mask = torch.ones_like(ids)
    mask[1, HIDDEN[padding]] = 0
    return {"input_ids": ids, "attention_mask": mask}


def packed(with_boundaries, device="cpu"):
    positions = torch.cat([torch.arange(length) for length in (8, 1, 10)])[None].to(device)
    inputs = {
        "input_ids": padded("none", device)["input_ids"][:1],
        "position_ids": positions,
        "use_cache": False,
    }
    if with_boundaries:
        boundaries = torch.tensor([0, 8, 9, TOKENS], dtype=torch.int32, device=device)
        inputs |= {
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries,
            "max_length_q": 10,
            "max_length_k": 10,
        }
    return inputs


@pytest.mark.parametrize("padding", HIDDEN)
@pytest.mark.parametrize("name", [*DECODERS, "modernbert"])
def test_padded_batches_train(name, padding, device):
    inputs = padded(padding, device)
    gradients = check_training_step(tiny(name, device), inputs, inputs["attention_mask"].bool())
    assert any("sinks" in key for key in gradients) == (name == "gpt_oss")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation(name, padding, cache, device):
    check_generation(tiny(name, device), padded(padding, device), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_model_that_computes_with_its_mask_gets_a_real_one(cache):
    check_generation(tiny("doge"), padded("left"), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_window_that_fills_while_generating_and_a_prompt_in_chunks(cache):
    model = tiny("gemma2", sliding_window=TOKENS + 2)
    check_generation(model, padded("left"), cache_implementation=cache, prefill_chunk_size=8)


@pytest.mark.parametrize(
    "extra", [{}, {"attention_mask": torch.ones(1, TOKENS)}, {"output_attentions": True}], ids=list
)
@pytest.mark.parametrize("with_boundaries", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences_do_not_see_each_other(name, with_boundaries, extra):
    model, inputs = tiny(name), packed(with_boundaries)
    separate = [model(ids).logits for ids in inputs["input_ids"].split([8, 1, 10], 1)]
    if "attention_mask" in extra and not with_boundaries:  # Transformers then ignores the positions
        check_training_step(model, inputs | extra, inputs["input_ids"] > 0)
    else:
        assert_near(model(**inputs, **extra).logits, torch.cat(separate, 1))


@pytest.mark.parametrize("with_boundaries", [False, True])
def test_packed_batches_train(with_boundaries, device):
    inputs = packed(with_boundaries, device)
    check_training_step(tiny("gemma2", device), inputs, inputs["input_ids"] > 0)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.shapes = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op.name())
        self.shapes.update([tuple(result.shape)] if isinstance(result, torch.Tensor) else [])
        return result

    def squares(self):
        return [shape for shape in self.shapes if sum(size >= TOKENS - 1 for size in shape if size < 30) > 1]


@pytest.mark.parametrize(
    "inputs", [*map(padded, HIDDEN), packed(False), packed(True)], ids=[*HIDDEN, "positions", "boundaries"]
)
def test_no_mask_of_all_pairs_is_built(inputs):
    model = tiny("gemma2")

    def squares():
        with Watcher() as watcher:
            model(**inputs)
        return watcher.squares()

    eager, ours = both(model, squares)
    assert eager and not ours


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_uses_the_cache_kernel(cache):
    with Watcher() as watcher:
        tiny("gemma2").generate(
            **padded("left"), max_new_tokens=2, cache_implementation=cache, disable_compile=True
        )
    assert "twinattn::attention_with_cache" in watcher.ops
    assert not watcher.squares()


@pytest.mark.parametrize("keeps_old_keys", [False, True])
def test_a_step_that_sees_every_key_needs_no_lengths(keeps_old_keys, device):
    model, inputs = tiny("gemma2", device, attn_logit_softcapping=None), padded("none", device)

    def step():
        # Without the configuration, a cache keeps the keys that have left the window.
        cache = transformers.DynamicCache(config=None if keeps_old_keys else model.config)
        ids = inputs["input_ids"]
        model(ids[:, :-1], past_key_values=cache)
        with Watcher() as watcher:
            logits = model(ids[:, -1:], inputs["attention_mask"], past_key_values=cache).logits
        return logits, watcher.ops

    with torch.no_grad():
        (want, _), (got, ops) = both(model, step)
    assert_near(got, want)
    assert ("twinattn::attention_with_cache" in ops) == keeps_old_keys


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_users_own_mask(dtype):
    model, ids = tiny("llama"), padded("none")["input_ids"]
    keeps = (torch.rand(2, 1, TOKENS, TOKENS) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    additive = torch.where(keeps, 0, torch.finfo(torch.float32).min)
    got = model(ids, attention_mask=keeps if dtype == torch.bool else additive).logits
    assert_near(got, both(model, lambda: model(ids, attention_mask=additive).logits)[0])


BLOCKS = torch.tensor([[-1] * 3 + [0] * 4 + [-1] * 12])


@pytest.mark.parametrize(
    ("create", "overlay"),
    [
        ("create_causal_mask", {"or_mask_function": lambda b, h, i, j: j < 4}),
        ("create_causal_mask", {"and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0}),
        ("create_causal_mask", {"block_sequence_ids": BLOCKS}),
        ("create_causal_mask", {"block_sequence_ids": BLOCKS, "position_ids": packed(False)["position_ids"]}),
        ("create_causal_mask", {"allow_is_causal_skip": False}),
        ("create_sliding_window_causal_mask", {"block_sequence_ids": BLOCKS}),
        ("create_chunked_causal_mask", {}),
    ],
)
def test_unusual_patterns_are_honoured(create, overlay):
    register()
    q, k, v = torch.randn(3, 1, 2, TOKENS, 8, generator=torch.Generator().manual_seed(0))

    def mask(name):
        config = transformers.LlamaConfig(
            sliding_window=WINDOW, attention_chunk_size=6, attn_implementation=name
        )
        return getattr(masking_utils, create)(config, q[:, 0], None, None, **overlay)

    got, _ = transformers.AttentionInterface()["twinattn"](None, q, k, v, mask("twinattn"))
    assert_near(got.transpose(1, 2), (q @ k.mT * 8**-0.5 + mask("eager")).softmax(-1) @ v)


@pytest.mark.parametrize(("queries", "first"), [(1, 8), (4, 0), (9, 0)])
def test_without_a_mask_the_module_says_causal_and_a_prefill_is_top_left(queries, first):
    register()
    q, k, v = torch.randn(3, 1, 2, 9, 8, generator=torch.Generator().manual_seed(0))
    distance = torch.arange(queries)[:, None] + first - torch.arange(9)
    hidden = torch.where((distance >= 0) & (distance < 3), 0, -torch.inf)
    attend, q = transformers.AttentionInterface()["twinattn"], q[:, :, :queries]
    got, _ = attend(SimpleNamespace(is_causal=True), q, k, v, None, sliding_window=3)
    assert_near(got.transpose(1, 2), (q @ k.mT * 8**-0.5 + hidden).softmax(-1) @ v)


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_checkpointing_repeats_a_pass_that_returned_weights(name):
    model, inputs = tiny(name).train(), padded("none") | {"use_cache": False, "output_attentions": True}

    def gradient():
        torch.manual_seed(0)
        return torch.autograd.grad(
            model(**inputs).logits.square().sum(), model.get_input_embeddings().weight
        )[0]

    want = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_near(gradient(), want)


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2", "opt"])
def test_the_weights_are_returned_on_request(name):
    model, inputs = tiny(name), padded("right")
    want, got = both(model, lambda: torch.stack(model(**inputs, output_attentions=True).attentions))
    assert_near(got[..., :12, :], want[..., :12, :])


def test_padding_that_cannot_be_read_under_torch_func():
    model, inputs = tiny("llama"), padded("right")

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (), inputs).logits[:, :12].square().sum()

    want, got = both(model, lambda: torch.func.grad(loss)(dict(model.named_parameters())))
    assert_near(got["model.embed_tokens.weight"], want["model.embed_tokens.weight"])


def test_dropout_applies_in_training_only_and_checkpointing_repeats_it():
    model, inputs = tiny("llama", attention_dropout=0.5), padded("right") | {"use_cache": False}

    def gradient():
        torch.manual_seed(0)
        model.zero_grad()
        model(**inputs).logits.square().sum().backward()
        return model.get_input_embeddings().weight.grad

    without = gradient()
    model.train()
    dropped = gradient()
    model.gradient_checkpointing_enable()
    assert_near(gradient(), dropped)
    assert not torch.allclose(without, dropped, rtol=0.1)


def check_bfloat16(name, device, run):
    """`run(model)` gives a list of tensors. Eager attention in float32, on the same weights, is the truth."""
    model = tiny(name, device, initializer_range=0.1).bfloat16()
    with served_by(fastest_backend(device)):
        ours = run(model)
    model.set_attn_implementation("eager")
    eager, exact = run(model), run(model.float())
    for got, plain, want in zip(ours, eager, exact, strict=True):
        assert (got - want).norm() < 2 * (plain - want).norm()


@pytest.mark.parametrize(
    ("name", "batch"),
    [("llama", "right"), ("gemma2", "packed"), ("gpt_oss", "left"), ("modernbert", "right")],
)
def test_bfloat16_trains_as_accurately_as_eager(name, batch, device):
    inputs = packed(True, device) if batch == "packed" else padded(batch, device)
    real = inputs.get("attention_mask", inputs["input_ids"]) > 0

    def step(model):
        logits = model(**inputs).logits[real].float()
        gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), [*model.parameters()])
        return [logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])]

    check_bfloat16(name, device, step)


@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("gemma2", "dynamic")])
def test_bfloat16_decodes_as_accurately_as_eager(name, cache, device):
    ids, mask = padded("left", device).values()

    @torch.no_grad()
    def decode(model):
        kind = transformers.StaticCache if cache == "static" else transformers.DynamicCache
        past = kind(config=model.config, **{"max_cache_len": 32} if cache == "static" else {})
        steps = [
            model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=past).logits[:, -1]
            for start, end in pairwise([0, 12, *range(13, TOKENS + 1)])
        ]
        return [torch.stack(steps)]

    check_bfloat16(name, device, decode)


@pytest.mark.parametrize("option", ["head_mask", "indices", "block_indices", "sinks"])
def test_an_option_that_cannot_be_honoured_raises(option):
    with pytest.raises(ValueError, match=f"twinattn: {option} is not supported"):
        tiny("llama")(**padded("none"), **{option: torch.ones(4)})


def test_indices_raise_beside_a_mask_that_may_not_hold_them():
    ids, mask = torch.ones(1, 4, dtype=torch.long), torch.zeros(1, 1, 4, 4)
    with pytest.raises(ValueError, match="twinattn: indices is not supported"):
        tiny("llama")(ids, attention_mask=mask, indices=ids[..., None])


@pytest.mark.parametrize("name", ["bloom", "mpt", "gpt_neo"])
def test_a_model_with_its_own_attention_raises(name):
    with pytest.raises(TypeError, match='cannot use attn_implementation="twinattn"'):
        tiny(name)(**padded("none"))


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["padded", "packed"])
def test_training_compiles_whole_and_builds_no_mask_of_all_pairs(batch):
    model, shapes = tiny("gemma2"), Watcher()
    inputs = padded("left") | {"use_cache": False} if batch == "padded" else packed(False)

    def backend(graph, examples):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        shapes.shapes.update(tuple(value.shape) for value in values if isinstance(value, torch.Tensor))
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    whole, compiled = model.forward, torch.compile(model.forward, fullgraph=True, backend=backend)
    model.forward = lambda **given: (whole if model.config._attn_implementation == "eager" else compiled)(
        **given
    )
    check_training_step(model, inputs, inputs.get("attention_mask", inputs["input_ids"]) > 0)
    assert shapes.shapes and not shapes.squares()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_one_exported_program_serves_short_and_long_inputs(name):
    model, length = (
        tiny(name, num_hidden_layers=1, use_cache=False),
        torch.export.Dim("length", min=2, max=512),
    )
    inputs = padded("left")
    program = torch.export.export(
        model, (), inputs, dynamic_shapes={key: {1: length} for key in inputs}
    ).module()
    model.set_attn_implementation("eager")
    for tokens in (2, 16, 17):
        given = {key: value[:, -tokens:] for key, value in inputs.items()}
        real = given["attention_mask"].bool()
        with served_by("cpu"):
            assert_near(program(**given).logits[real], model(**given).logits[real])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "doge"])
def test_a_static_cache_decodes_with_one_compilation(name, device):
    """On a GPU this is Transformers' own default: Inductor and CUDA graphs."""
    model = tiny(name, device, num_hidden_layers=1)
    config = transformers.CompileConfig(
        fullgraph=True, **{"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    )
    config._compile_all_devices = True
    inputs, options = (
        padded("left", device),
        {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static"},
    )
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    before = counters["stats"]["unique_graphs"]
    got = model.generate(**inputs, **options, compile_config=config)
    assert counters["stats"]["unique_graphs"] == before + 1
    model.set_attn_implementation("eager")
    assert got.tolist() == model.generate(**inputs, **options, disable_compile=True).tolist()
