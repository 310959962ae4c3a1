"""Pretrained models give eager attention's logits, greedy text and fine-tuning step."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.compat.models import check_generation, check_training_step  # noqa: E402
from tests.support.downloads import require_model  # noqa: E402
from twinattn.compat.transformers import register  # noqa: E402

pytestmark = pytest.mark.slow

TEXTS = ["translate English to German: The house is small and old.", "The capital of France is"]


def load(kind, name, side, optional=False):
    register()
    require_model(name, optional)
    model = kind.from_pretrained(name, attn_implementation="twinattn", dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    assert not inputs["attention_mask"].all()
    return model, inputs


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_decoders(name):
    model, inputs = load(transformers.AutoModelForCausalLM, name, "left", optional="SmolLM2" in name)
    check_training_step(model, inputs, inputs["attention_mask"].bool())
    for cache in ("dynamic", "static"):
        check_generation(model, inputs, cache_implementation=cache)


def test_bert():
    model, inputs = load(transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased", "right")
    check_training_step(model, inputs, inputs["attention_mask"].bool())


def test_t5():
    model, inputs = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", "right")
    answers = inputs["input_ids"][:, :5]
    gradients = check_training_step(model, inputs | {"decoder_input_ids": answers}, answers >= 0)
    assert sum("relative_attention_bias" in name for name in gradients) == 2
    for cache in ("dynamic", "static"):
        check_generation(model, inputs, cache_implementation=cache)
