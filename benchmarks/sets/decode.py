"""One new token for each sequence, against caches that rotate so that none stays in L2."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import twinattn.torch as twinattn
from benchmarks import timing
from benchmarks.case import MICROSECONDS, SUBJECT, Case, Contender, Probe, Settings, bandwidth, check_close
from benchmarks.torch_contenders import sdpa_bshd, sdpa_mode

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
TOKEN_BYTES = 2 * KV_HEADS * HEAD_SIZE * 2

Attend = Callable[[Tensor, Tensor], Tensor]


class Step:
    """Pools of exactly `lengths` tokens, read as shuffled pages or, for equal lengths, as contiguous."""

    def __init__(
        self,
        lengths: list[int],
        settings: Settings,
        dtype: torch.dtype = torch.bfloat16,
        appends: bool = False,
    ) -> None:
        torch.manual_seed(0)
        self.appends = appends
        self.settings, self.counts, device = settings, lengths, settings.device
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        pages = [length // PAGE_SIZE for length in lengths]
        rows = torch.randperm(sum(pages), dtype=torch.int32).split(pages)
        self.table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(device)
        self.q = torch.randn(len(lengths), 1, HEADS, HEAD_SIZE, device=device, dtype=dtype)
        shape = (2, sum(pages), PAGE_SIZE, KV_HEADS, HEAD_SIZE)
        self.pools = [
            torch.randn(shape, device=device, dtype=dtype) for _ in range(2 if device == "cpu" else 8)
        ]

    def _check(self, out: Tensor, cache: Tensor, paged: bool) -> None:
        for b in (0, -1):
            tokens = (
                cache[:, self.table[b, : self.counts[b] // PAGE_SIZE]].flatten(1, 2) if paged else cache[:, b]
            )
            k, v = tokens.float().transpose(1, 2)
            scores = self.q[b].float().view(KV_HEADS, -1, HEAD_SIZE) @ k.mT * HEAD_SIZE**-0.5
            check_close("out", out[b], (scores.softmax(-1) @ v).view(out[b].shape), 2e-2)

    def _contend(self, attend: Attend, paged: bool = False) -> dict[str, Probe]:
        caches = [x if paged else x.view(2, len(self.counts), -1, KV_HEADS, HEAD_SIZE) for x in self.pools]
        new, last = self.q[:, :, :KV_HEADS].contiguous(), self.lengths - 1

        def step(k: Tensor, v: Tensor) -> Tensor:
            if self.appends:
                twinattn.append_to_cache(k, v, new, new, last, page_table=self.table if paged else None)
            return attend(k, v)

        self._check(step(*caches[0]), caches[0], paged)
        return {"step": timing.graph_replay([partial(step, *cache) for cache in caches], self.settings)}

    def ours(self, paged: bool = False) -> dict[str, Probe]:
        table = self.table if paged else None
        return self._contend(
            lambda k, v: twinattn.attention_with_cache(self.q, k, v, self.lengths, page_table=table), paged
        )

    def sdpa(self, name: str) -> dict[str, Probe]:
        with sdpa_mode(name):
            return self._contend(partial(sdpa_bshd, self.q))

    def fa3(self) -> dict[str, Probe]:
        from fa3_fwd_interface import flash_attn_with_kvcache

        return self._contend(lambda k, v: flash_attn_with_kvcache(self.q, k, v, cache_seqlens=self.lengths))

    def copy(self) -> dict[str, Probe]:
        """Copying the keys over the values moves as many bytes as reading both."""
        pools = [pool.clone() for pool in self.pools]
        return {"step": timing.graph_replay([partial(v.copy_, k) for k, v in pools], self.settings)}


def _whole_pages(tokens: int, settings: Settings) -> int:
    return max(settings.length(tokens) // PAGE_SIZE, 1) * PAGE_SIZE


def _even_cases(settings: Settings, appends: bool) -> Iterator[Case]:
    def contenders(lengths: list[int]) -> dict[str, Contender]:
        step = Step(lengths, settings, appends=appends)
        ours: dict[str, Contender] = {SUBJECT: step.ours, f"{SUBJECT}-paged": partial(step.ours, paged=True)}
        return ours | {name: partial(step.sdpa, name) for name in ("cudnn", "fa2")} | {"fa3": step.fa3}

    for batch, tokens in ((1, 4096), (1, 32768), (32, 4096), (128, 1024)):
        lengths = [_whole_pages(tokens, settings)] * batch
        yield Case(f"{batch} x {lengths[0]}", {"step": MICROSECONDS}, partial(contenders, lengths))


def decode(settings: Settings) -> Iterator[Case]:
    """Decoding with heads 32/8 and D128, from a contiguous cache and from pages of 16"""
    return _even_cases(settings, appends=False)


def after_append(settings: Settings) -> Iterator[Case]:
    """The decode set, with twinattn's append before every contender's call and included in its time"""
    return _even_cases(settings, appends=True)


def uneven(settings: Settings) -> Iterator[Case]:
    """Decoding one long sequence among short ones, from pages of 16"""
    lengths = [_whole_pages(tokens, settings) for tokens in [65536] + [512] * 63]

    def contenders() -> dict[str, Contender]:
        step = Step(lengths, settings)
        return {SUBJECT: partial(step.ours, paged=True), "copy": step.copy}

    unit = bandwidth(sum(lengths) * TOKEN_BYTES, settings.device)
    yield Case(f"1 x {lengths[0]} + 63 x {lengths[1]}", {"step": unit}, contenders)


def cpu(settings: Settings) -> Iterator[Case]:
    """Decoding on the CPU with heads 32/8 and D128"""

    def contenders(lengths: list[int], dtype: torch.dtype) -> dict[str, Contender]:
        step = Step(lengths, settings, dtype)
        return {SUBJECT: step.ours, "sdpa": partial(step.sdpa, "sdpa")}

    for type_name in ("float32", "bfloat16"):
        for batch, tokens in ((1, 4096), (8, 1024)):
            lengths = [_whole_pages(tokens, settings)] * batch
            entrants = partial(contenders, lengths, getattr(torch, type_name))
            yield Case(f"{batch} x {lengths[0]}", {"step": MICROSECONDS}, entrants, type_name)
