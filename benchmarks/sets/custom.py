"""The set that times `custom_attention`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

import twinattn.torch as twinattn
from benchmarks import timing
from benchmarks.case import SUBJECT, Case, Contender, Settings
from benchmarks.sets.attention import FEATURES
from benchmarks.torch_contenders import Implementation, contend, flex
from benchmarks.workload import Inputs, Workload
from examples import variants

WORKLOADS = {
    "causal": Workload(4, 4096, 16, 128, causal=True),
    **{name: FEATURES[name][0] for name in ("window", "softcap", "packed")},
}


def written_as_functions(x: Inputs) -> Implementation:
    w = x.workload
    options: dict[str, Any] = {"mask_fn": variants.causal}
    if w.window:
        options["mask_fn"] = lambda b, h, i, j: (j <= i) & (i - j < w.window)
    if w.softcap:
        options["score_fn"] = variants.softcap(w.softcap)
    if w.lengths:
        options |= {"mask_fn": variants.documents, "arrays": (x.segments[None],)}
    return Implementation(lambda: twinattn.custom_attention(x.q, x.k, x.v, **options))


def _flex(x: Inputs) -> Implementation:
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    w = x.workload
    if not w.lengths:
        return flex(x)
    torch._functorch.config.donated_buffer = False
    attend: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    # As a persistent reduction, the sort of the blocks takes many minutes to compile.
    find_blocks = torch.compile(
        create_block_mask, dynamic=False, options={"triton.persistent_reductions": False}
    )
    q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return x.visible(i, j)

    def forward() -> Tensor:
        blocks = find_blocks(visible, None, None, w.tokens, w.tokens, x.q.device)
        return attend(q, k, v, None, blocks, enable_gqa=True).transpose(1, 2)

    return Implementation(forward)


def custom(settings: Settings) -> Iterator[Case]:
    """Variants written as functions. Flex's forward time includes its block mask where that reads an array"""
    field: dict[str, Callable[[Inputs], Implementation]] = {SUBJECT: written_as_functions, "flex": _flex}
    sampler = partial(timing.isolated, settings=settings)

    def contenders(workload: Workload) -> dict[str, Contender]:
        x = Inputs(workload, settings.device)
        return {name: partial(contend, implement, x, sampler) for name, implement in field.items()}

    for name, whole in WORKLOADS.items():
        workload = whole.shrunk(settings)
        yield Case(
            name, workload.passes(settings.device, "forward", "backward"), partial(contenders, workload)
        )
