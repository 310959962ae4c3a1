"""Loads distilgpt2's weights into a Flax model that attends with twinattn, and continues a prompt.

python -m examples.gpt2_in_flax "The capital of France" --compare
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from twinattn.compat.flax import attention_fn

MODEL = "distilbert/distilgpt2"


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, epsilon: float, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads, width, attention_fn=attention_fn, decode=True, rngs=rngs
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.ln_1(x))
        return x + self.c_proj(nnx.gelu(self.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """Takes one token at a time. Flax's attention module keeps the cache."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.positions, self.end_of_text = config["n_positions"], config["eos_token_id"]
        self.wte = nnx.Embed(config["vocab_size"], self.width, rngs=rngs)
        self.wpe = nnx.Embed(self.positions, self.width, rngs=rngs)
        self.h = nnx.List(
            [Block(self.width, config["n_head"], epsilon, rngs) for _ in range(config["n_layer"])]
        )
        self.ln_f = nnx.LayerNorm(self.width, epsilon=epsilon, rngs=rngs)

    def __call__(self, token: jax.Array, position: jax.Array) -> jax.Array:
        x = self.wte(token) + self.wpe(position)
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def load(name: str) -> GPT2:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    weights = {key.removeprefix("transformer."): value for key, value in stored.items()}
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))

    def assign(parameter: Any, value: np.ndarray) -> None:
        parameter.set_value(jnp.asarray(value.reshape(parameter.shape)))

    def assign_layer(layer: Any, key: str) -> None:
        assign(layer.scale if isinstance(layer, nnx.LayerNorm) else layer.kernel, weights[f"{key}.weight"])
        assign(layer.bias, weights[f"{key}.bias"])

    assign(model.wte.embedding, weights["wte.weight"])
    assign(model.wpe.embedding, weights["wpe.weight"])
    assign_layer(model.ln_f, "ln_f")
    for index, block in enumerate(model.h):
        for key in ("ln_1", "ln_2", "mlp.c_fc", "mlp.c_proj"):
            assign_layer(getattr(block, key.removeprefix("mlp.")), f"h.{index}.{key}")
        assign_layer(block.attention.out, f"h.{index}.attn.c_proj")
        # GPT-2 has one projection for q, k and v.
        kernels, biases = (
            np.split(weights[f"h.{index}.attn.c_attn.{kind}"], 3, -1) for kind in ("weight", "bias")
        )
        projections = (block.attention.query, block.attention.key, block.attention.value)
        for projection, kernel, bias in zip(projections, kernels, biases, strict=True):
            assign(projection.kernel, kernel)
            assign(projection.bias, bias)
    return model


@nnx.jit
def likeliest_after(model: GPT2, token: jax.Array, position: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):  # as PyTorch's float32 is
        return model(token[None, None], position[None, None]).argmax()


def continue_in_flax(prompt: list[int], count: int) -> list[int]:
    model, tokens = load(MODEL), list(prompt)
    total = len(prompt) + count
    if not prompt or count < 1 or total > model.positions:
        raise SystemExit(
            f"the prompt and --tokens must each have a token, and at most {model.positions} together, "
            f"got {len(prompt)} and {count}"
        )
    for block in model.h:
        block.attention.init_cache((1, total, model.width))
    for position in range(total - 1):
        following = likeliest_after(model, jnp.int32(tokens[position]), jnp.int32(position))
        if position + 1 == len(tokens):
            tokens.append(int(following))
            if tokens[-1] == model.end_of_text:
                break
    return tokens


def continue_in_pytorch(prompt: list[int], count: int) -> list[int]:
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[
        0
    ].tolist()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France")
    parser.add_argument("--tokens", type=int, default=16, help="how many to add")
    parser.add_argument(
        "--compare", action="store_true", help="fail unless PyTorch's model gives the same text"
    )
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids
    tokens = continue_in_flax(prompt, options.tokens)
    print(tokenizer.decode(tokens))
    if options.compare:
        if (expected := continue_in_pytorch(prompt, options.tokens)) != tokens:
            raise SystemExit(f"PyTorch wrote something else: {tokenizer.decode(expected)}")
        print("PyTorch wrote the same.")


if __name__ == "__main__":
    main()
