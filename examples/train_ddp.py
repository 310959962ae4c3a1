"""Trains a GPT with a packed QKV projection under DDP and torch.compile.

    torchrun --nproc-per-node 2 examples/train_ddp.py
    torchrun --nproc-per-node 8 examples/train_ddp.py --model gpt3-6.7b --attention twinattn sdpa

It uses NCCL and bfloat16 on GPUs, and gloo and float32 on the CPU. The text is synthetic: each sequence
repeats a random phrase, which only attention can predict.
"""

import argparse
import gc
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from twinattn.torch import attention_qkvpacked


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    length: int
    vocabulary: int
    batch: int  # on each rank
    learning_rate: float


MODELS = {
    "tiny": Config(layers=2, width=128, heads=4, length=64, vocabulary=256, batch=8, learning_rate=3e-3),
    "gpt3-6.7b": Config(
        layers=32, width=4096, heads=32, length=2048, vocabulary=50304, batch=1, learning_rate=1.2e-4
    ),
}
WARMUP_STEPS = 10

# From (B, S, 3, H, D) to (B, S, H, D).
Attention = Callable[[Tensor], Tensor]


def with_twinattn(qkv: Tensor) -> Tensor:
    return attention_qkvpacked(qkv, causal=True)


def with_sdpa(qkv: Tensor) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


ATTENTIONS = {"twinattn": with_twinattn, "sdpa": with_sdpa}


class Block(nn.Module):
    def __init__(self, config: Config, attention: Attention, dtype: torch.dtype) -> None:
        super().__init__()
        width = config.width
        self.heads, self.attention = config.heads, attention
        self.attention_norm = nn.LayerNorm(width, dtype=dtype)
        self.qkv = nn.Linear(width, 3 * width, dtype=dtype)
        self.mix = nn.Linear(width, width, dtype=dtype)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, dtype=dtype),
            nn.Linear(width, 4 * width, dtype=dtype),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * width, width, dtype=dtype),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.mix(self.attention(qkv).flatten(-2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: Config, attention: Attention, dtype: torch.dtype) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocabulary, config.width, dtype=dtype)
        self.positions = nn.Parameter(torch.randn(config.length, config.width, dtype=dtype))
        self.blocks = nn.Sequential(*(Block(config, attention, dtype) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width, dtype=dtype)
        self.logits = nn.Linear(config.width, config.vocabulary, bias=False, dtype=dtype)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each next token of (B, S + 1)."""
        logits = self.logits(self.norm(self.blocks(self.tokens(text[:, :-1]) + self.positions)))
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def new_model(config: Config, attention: Attention, device: torch.device) -> GPT:
    torch.manual_seed(0)
    with device:
        return GPT(config, attention, torch.float32 if device.type == "cpu" else torch.bfloat16)


def draw_text(config: Config, generator: torch.Generator) -> Tensor:
    phrase_length, alphabet = 16, 64
    phrases = torch.randint(alphabet, (config.batch, phrase_length), generator=generator)
    return phrases[:, torch.arange(config.length + 1) % phrase_length]


def train(config: Config, name: str, steps: int, compiled: str, device: torch.device) -> None:
    gpt = new_model(config, ATTENTIONS[name], device)
    # DDP splits a compiled graph so that all-reduces overlap it. Compiled blocks are such pieces already.
    torch._dynamo.config.optimize_ddp = compiled == "model"
    if compiled == "blocks":
        # The blocks are alike, so one compilation serves them all.
        for block in gpt.blocks:
            block.compile()
    model = DistributedDataParallel(gpt, gradient_as_bucket_view=True)
    if compiled == "model":
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1))
    generator = torch.Generator().manual_seed(dist.get_rank())

    seconds = []
    for step in range(1, steps + 1):
        text = draw_text(config, generator).to(device)
        start = time.perf_counter()
        loss = model(text)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        value = loss.item()  # waits for the whole step
        seconds.append(time.perf_counter() - start)
        if dist.get_rank() == 0 and (step in (1, steps) or step % 5 == 0):
            print(f"{name:8}  step {step:4}  loss {value:7.4f}  {seconds[-1] * 1e3:8.1f} ms", flush=True)
    if dist.get_rank() == 0 and steps > 2:
        # The first steps compile, and let DDP arrange its buckets.
        print(f"{name:8}  median step {statistics.median(seconds[2:]) * 1e3:.1f} ms", flush=True)
    if dist.get_rank() == 0 and device.type == "cuda":
        print(f"{name:8}  peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB", flush=True)
        torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="tiny")
    parser.add_argument("--layers", type=int, help="fewer layers, if the model does not fit")
    parser.add_argument("--attention", choices=ATTENTIONS, nargs="+", default=["twinattn"])
    parser.add_argument("--compile", choices=["blocks", "model", "none"], default="blocks")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    config = MODELS[arguments.model]
    config = replace(config, layers=arguments.layers or config.layers)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    try:
        for name in arguments.attention:
            train(config, name, arguments.steps, arguments.compile, device)
            torch.compiler.reset()
            # The next model needs this one's memory, unfragmented.
            gc.collect()
            torch.cuda.empty_cache()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
