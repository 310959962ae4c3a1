"""Runs one Transformers model with eager attention and with ours."""

import torch
from torch.testing import assert_close

from tests.support.targets import served_by
from twinattn.compat.transformers import register


def both(model, run):
    """`run`'s result with eager attention, then with ours. Float32 on a GPU is the portable backend's."""
    register()
    results = []
    for name in ("eager", "twinattn"):
        # T5's stacks hold copies of the configuration, which the model's own switch does not reach.
        for module in model.modules():
            if hasattr(module, "set_attn_implementation"):
                module.set_attn_implementation(name)
        model.zero_grad()
        if name == "eager":
            results.append(run())
            continue
        with served_by("cpu" if model.device.type == "cpu" else "portable"):
            results.append(run())
    return results


def assert_near(got, want, name=""):
    """Float32 rounding, through a few layers, relative to the largest element."""
    assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item(), msg=lambda text: f"{name}: {text}")


def check_training_step(model, inputs, real):
    """Compares the logits of the `real` tokens, and the gradient of a loss on them."""

    def step():
        logits = model(**inputs).logits[real]
        targets = torch.arange(len(logits), device=logits.device) % logits.shape[-1]
        torch.nn.functional.cross_entropy(logits, targets).backward()
        return logits.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    (want, wanted_gradients), (got, gradients) = both(model, step)
    assert_near(got, want, "logits")
    assert gradients.keys() == wanted_gradients.keys()
    for name, wanted in wanted_gradients.items():
        if not name.endswith(
            ("key.bias", "k_proj.bias")
        ):  # softmax ignores these, so theirs is rounding alone
            assert_near(gradients[name], wanted, name)
    return gradients


def check_generation(model, inputs, tokens=6, **options):
    def generate():
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(**inputs, **settings, **lengths, **{"disable_compile": True, **options})

    want, got = both(model, generate)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_near(torch.stack(got.logits), torch.stack(want.logits), "logits")
