"""What a call costs besides its kernels' time, and what the device can do at best."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import twinattn.torch as twinattn
from benchmarks import timing
from benchmarks.case import (
    MEBIBYTES,
    MICROSECONDS,
    SUBJECT,
    Case,
    Contender,
    Probe,
    Settings,
    bandwidth,
    check_close,
    flop_rate,
)
from benchmarks.torch_contenders import IMPLEMENTATIONS, contend
from benchmarks.workload import Inputs, Workload


def ceilings(settings: Settings) -> Iterator[Case]:
    """A bfloat16 matrix product and a copy, in PyTorch"""
    size, device = settings.length(8192), settings.device

    def timed(name: str, operation: Callable[[Tensor, Tensor], Tensor], rows: int) -> dict[str, Contender]:
        a, b = torch.randn(2, rows, size, device=device, dtype=torch.bfloat16)
        return {"torch": lambda: {name: timing.isolated(partial(operation, a, b), settings)}}

    yield Case(
        f"{size} cubed", {"matmul": flop_rate(2 * size**3, device)}, partial(timed, "matmul", F.linear, size)
    )
    moved = 2 * 8 * size * size * 2
    yield Case(
        "read and write", {"copy": bandwidth(moved, device)}, partial(timed, "copy", Tensor.copy_, 8 * size)
    )


def overhead(settings: Settings) -> Iterator[Case]:
    """The host's time in one eager call"""
    workload = Workload(1, 128, 4, 64)

    def contenders() -> dict[str, Contender]:
        x = Inputs(workload, settings.device)

        def probes(attend: Callable[..., Tensor], arrange: Callable[[Tensor], Tensor]) -> dict[str, Probe]:
            # Each function gets its own layout ready made, so that no transpose is timed.
            dout, *constants = (arrange(t.detach()) for t in (x.dout, x.q, x.k, x.v))
            variables = [t.detach().requires_grad_() for t in constants]
            x.check([arrange(attend(*constants))])
            calls: dict[str, timing.Call] = {
                "forward": partial(attend, *constants),
                "forward with gradients": partial(attend, *variables),
                "forward+backward": lambda: torch.autograd.grad(attend(*variables), variables, dout),
            }
            return {name: timing.host_time(call, settings) for name, call in calls.items()}

        return {
            SUBJECT: partial(probes, twinattn.attention, lambda t: t),
            "sdpa": partial(probes, F.scaled_dot_product_attention, lambda t: t.transpose(1, 2)),
        }

    passes = dict.fromkeys(("forward", "forward with gradients", "forward+backward"), MICROSECONDS)
    yield Case(str(workload), passes, contenders)


class _LastRowChecked(Inputs):
    """For lengths at which a whole head's reference would take seconds."""

    def check(self, results: list[Tensor]) -> None:
        q, k, v = (t.detach()[0, :, 0].float() for t in (self.q, self.k, self.v))
        check_close("out", results[0][0, -1, 0], (k @ q[-1] * len(q[-1]) ** -0.5).softmax(0) @ v, 2e-2)


def memory(settings: Settings) -> Iterator[Case]:
    """Peak memory beyond the inputs, results included"""

    def contenders(workload: Workload) -> dict[str, Contender]:
        x = _LastRowChecked(workload, settings.device)
        sampler = partial(timing.peak_memory, settings=settings)
        return {name: partial(contend, IMPLEMENTATIONS[name], x, sampler) for name in (SUBJECT, "cudnn")}

    for tokens in (16384, 163840):
        workload = Workload(1, tokens, 4, 128, causal=True).shrunk(settings)
        passes = dict.fromkeys(("forward", "forward+backward"), MEBIBYTES)
        yield Case(str(workload), passes, partial(contenders, workload))
