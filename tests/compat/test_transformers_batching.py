"""Continuous batching writes what eager attention writes for each prompt alone."""

import copy
import dataclasses
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.generation.continuous_batching import model_runner  # noqa: E402

from tests.compat.models import tiny  # noqa: E402
from tests.support.targets import fastest_backend, served_by  # noqa: E402
from twinattn.compat.transformers import _batching  # noqa: E402

NEW_TOKENS = 7


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_generate_batch(name, device, monkeypatch):
    # GPT-OSS's eager experts read their routing on the host, which no CUDA graph can hold.
    check_batch(name, device, monkeypatch, **{"use_cuda_graph": False} if name == "gpt_oss" else {})


@pytest.mark.skipif(_batching._HAS_PAGED_NAMES, reason="older versions cache what the layer has rearranged")
@pytest.mark.parametrize("name", ["diffllama", "jetmoe", "doge"])
def test_layers_that_compute_with_what_is_cached(name, monkeypatch):
    check_batch(name, "cpu", monkeypatch)


@pytest.mark.skipif(not _batching._HAS_PAGED_NAMES, reason="later versions serve it")
def test_older_versions_refuse_diffllama(monkeypatch):
    with pytest.raises(ValueError, match="DiffLlama needs a later Transformers"):
        check_batch("diffllama", "cpu", monkeypatch)


def test_generate_batch_in_bfloat16(device, monkeypatch):
    check_batch("llama", device, monkeypatch, torch.bfloat16)


@pytest.mark.parametrize(("name", "waits"), [("twinattn", True), ("sdpa", False)])
def test_a_gpus_buffers_are_reset_before_the_first_batch(name, waits, monkeypatch):
    tiny("llama", "cpu")
    events, gpu = [], torch.device("cuda", 1)
    buffers = mock.Mock(device=gpu, compute_stream=None, config=mock.Mock(_attn_implementation=name))
    buffers._reset_static_tensors.side_effect = lambda **_: events.append("reset")
    monkeypatch.setattr(torch.cuda, "synchronize", events.append)
    _batching.input_outputs.ContinuousBatchingIOs.reset(buffers)
    assert events == ["reset", *[gpu] * waits]


@pytest.mark.gpu
@pytest.mark.parametrize("warmup", [True, False])
def test_a_late_reset_does_not_erase_the_first_batch(warmup, monkeypatch):
    """Buffers are reset when they are made, and again after a warm-up."""
    buffers, runner = _batching.input_outputs.ContinuousBatchingIOs, model_runner.ModelRunner
    reset, compute = buffers._reset_static_tensors, runner.compute_batch

    def reset_late(self, full_reset=False):
        if full_reset and self.device.type == "cuda":
            torch.cuda._sleep(400_000_000)
        reset(self, full_reset)

    def compute_after_it(*arguments, **keywords):
        torch.cuda.synchronize()  # so a reset that nothing awaited lands between the copy and the step
        compute(*arguments, **keywords)

    monkeypatch.setattr(buffers, "_reset_static_tensors", reset_late)
    monkeypatch.setattr(runner, "compute_batch", compute_after_it)
    check_batch("llama", "cuda", monkeypatch, warmup=warmup, use_async_batching=True)


@pytest.mark.gpu
def test_a_synchronous_step_waits_for_its_inputs(monkeypatch):
    buffers = _batching.input_outputs.ContinuousBatchingIOs
    prepare = buffers.prepare_batch_tensors

    def prepare_late(self, *arguments, **keywords):
        prepare(self, *arguments, **keywords)
        tokens = self.input_ids.clone()
        self.input_ids.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(30_000_000)
        self.input_ids.copy_(tokens)

    monkeypatch.setattr(buffers, "prepare_batch_tensors", prepare_late)
    check_batch("llama", "cuda", monkeypatch, use_async_batching=False)


@pytest.mark.slow
def test_a_compiled_batch_is_padded_to_fixed_sizes(monkeypatch):
    """With the same empty sequences and unused tokens as under CUDA graphs."""
    config = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    torch.compiler.reset()
    check_batch("llama", "cpu", monkeypatch, varlen_compile_config=config, decode_compile_config=config)


def check_batch(name, device, monkeypatch, dtype=torch.float32, warmup=True, **options):
    """More requests than fit at once, a prompt in chunks and a shared prefix. A GPU replays CUDA graphs."""
    model, generator = tiny(name, device).to(dtype), torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 50, (length,), generator=generator).tolist() for length in (5, 40, 1, 17)]
    prompts.append([*prompts[1][:33], 4])
    paged, original = [], _batching.attention_with_cache
    monkeypatch.setattr(
        _batching, "attention_with_cache", lambda *a, **k: paged.append(k["page_table"]) or original(*a, **k)
    )

    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in fields else "block_size": 16, "num_blocks": 64}
    batching = transformers.ContinuousBatchingConfig(
        **sizes, **options, max_batch_tokens=32, max_requests_per_batch=3
    )
    settings = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    appends = "cpu" if device == "cpu" else "portable"
    with served_by(appends, appends if dtype == torch.float32 else fastest_backend(device)):
        results = model.generate_batch(
            prompts, settings, continuous_batching_config=batching, progress_bar=False, warmup=warmup
        )
    assert model.config._attn_implementation == "twinattn"
    # Transformers keeps a window's keys in a ring, for which it makes no block table.
    assert bool(paged) == (name == "llama")

    model.set_attn_implementation("eager")
    in_float32 = copy.deepcopy(model).float()
    assert len(results) == len(prompts)
    for result in results.values():
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        assert len(result.generated_tokens) == NEW_TOKENS
        plain, exact = (each(ids).logits[0, -NEW_TOKENS - 1 : -1] for each in (model, in_float32))
        # Two logits that each err twice as much as eager attention's can swap. In float32 that is none.
        chosen = exact.gather(1, ids[0, -NEW_TOKENS:, None])[:, 0]
        assert (exact.amax(1) - chosen).max() <= 4 * (plain - exact).abs().max()
