"""The ring over a process group, as two ops that the compiler does not look into."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from twinattn._ops.attention import BACKWARD
from twinattn._ops.checks import FLOATS, dtype_of
from twinattn._ops.context_parallel import check_lengths
from twinattn._ops.op import Arrays, Numbers
from twinattn._ops.ring import Block, Ring, State, lse_of
from twinattn.torch._attention import _FORWARD
from twinattn.torch._checks import TorchChecker
from twinattn.torch._launch import DTYPES
from twinattn.torch._merge import _MERGE


@dataclass
class TorchRing(Ring):
    xp: ClassVar[Any] = torch
    group: Any

    def _carrier(self, device: torch.device) -> torch.device:
        """Gloo sends host memory only."""
        return torch.device("cpu") if dist.get_backend(self.group) == "gloo" else device

    def send(self, block: Block) -> Callable[[], Block]:
        device = block[0].device
        outgoing = [tensor.to(self._carrier(device)).contiguous() for tensor in block]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        transfers = [
            dist.P2POp(transfer, tensor, group=self.group, group_peer=(self.rank + hop) % self.size)
            for transfer, tensors, hop in ((dist.isend, outgoing, 1), (dist.irecv, incoming, -1))
            for tensor in tensors
        ]
        with torch.cuda.device(outgoing[0].get_device()):  # NCCL can hang unless it is the current one
            requests = dist.batch_isend_irecv(transfers)

        def arrival() -> Block:
            while requests:
                requests.pop().wait()
            transfers.clear()  # they kept the outgoing tensors alive
            return tuple(tensor.to(device) for tensor in incoming)

        return arrival

    def check_agreement(self, k: Tensor, v: Tensor) -> None:
        """A transfer between buffers of different sizes would hang, abort or leave garbage."""
        carrier = self._carrier(k.device)
        if carrier.type != "cpu" and (
            os.environ.get("TWINATTN_CHECK") != "1" or torch.cuda.is_current_stream_capturing()
        ):
            return  # reading the answer would wait for the GPU
        facts = [*k.shape, v.shape[-1], FLOATS.index(dtype_of(k)), "causal" in self.numbers, self.zigzag]
        own = torch.tensor(facts, device=carrier)
        everyone = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(everyone, own, self.group)
        calls = [
            f"k {tuple(shape)}, Dv {dv}, {FLOATS[dtype]}, causal={bool(causal)}, zigzag={bool(zigzag)}"
            for *shape, dv, dtype, causal, zigzag in torch.stack(everyone).tolist()
        ]
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise ValueError(
                    "context_parallel_attention: all ranks must pass the same shapes, type, causal and "
                    f"order, got {calls[0]} on rank 0 and {call} on rank {rank}"
                )

    def loop(self, start: int, stop: int, body: Callable[[Any, State], State], state: State) -> State:
        for step in range(start, stop):
            state = body(step, state)
        return state

    def either(self, condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
        return if_true() if condition else if_false()

    def attend(self, arrays: Arrays, numbers: Numbers) -> Block:
        return tuple(_FORWARD(arrays, numbers, ("out", "stats")).values())

    def differentiate(self, arrays: Arrays, numbers: Numbers) -> Block:
        assert _FORWARD.backward
        return tuple(_FORWARD.backward(arrays, numbers, ("dq", "dk", "dv")).values())

    def merge(self, outs: list[Tensor], lses: list[Tensor]) -> Block:
        # Stacking widens as it copies, which saves the pass that the public function's one type would cost.
        return tuple(_MERGE({"outs": torch.stack(outs), "lses": torch.stack(lses).contiguous()}, {}).values())

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(DTYPES[dtype])

    def put(self, total: Tensor, tokens: slice, part: Tensor) -> Tensor:
        total[:, tokens] = part
        return total

    def add(self, total: Tensor, tokens: slice, part: Tensor) -> Tensor:
        total[:, tokens][:, : part.shape[1]].add_(part)
        return total

    def pad(self, part: Tensor, length: int) -> Tensor:
        return part  # `add` takes a short part as it is


def _ring(group: str, zigzag: bool, causal: bool, scale: float | None, deterministic: bool) -> TorchRing:
    members = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    numbers: Numbers = {} if scale is None else {"scale": scale}
    numbers |= {name: True for name, on in (("causal", causal), ("deterministic", deterministic)) if on}
    return TorchRing(members.rank(), members.size(), zigzag, numbers, members)


_SETTINGS = "str group, bool zigzag, bool causal, float? scale, bool deterministic"


@torch.library.custom_op(
    "twinattn::context_parallel_forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def _forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Block:
    ring = _ring(*settings)
    ring.check_agreement(k, v)
    # Again, because symbolic lengths pass the public function's check.
    check_lengths(TorchChecker("context_parallel_attention"), q, k, ring.zigzag, ring.numbers)
    out, stats = ring.forward(q, k, v)
    return out, lse_of(stats).contiguous(), stats.contiguous()


@_forward.register_fake
def _forward_results(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Block:
    return tuple(_FORWARD.allocate({"q": q, "k": k, "v": v}, {}, ("out", "lse", "stats")).values())


@torch.library.custom_op(
    "twinattn::context_parallel_backward",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor stats, Tensor dout, Tensor dlse, "
    f"{_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
def _backward(*arguments: Any) -> Block:
    return _ring(*arguments[7:]).backward(*arguments[:7])


@_backward.register_fake
def _backward_results(*arguments: Any) -> Block:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[:3])


class _RingGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        q: Tensor, k: Tensor, v: Tensor, out: Tensor, stats: Tensor, dout: Tensor, dlse: Tensor, settings: Any
    ) -> Block:
        return _backward(q, k, v, out, stats, dout, dlse, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Block) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise RuntimeError(BACKWARD.no_derivative())


class RingAttention(torch.autograd.Function):
    """Unlike `register_autograd`, this refuses forward mode instead of giving zeros."""

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...]) -> Block:
        return _forward(q, k, v, *settings)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Block) -> None:
        out, _, stats = output
        ctx.save_for_backward(*inputs[:3], out, stats)
        ctx.mark_non_differentiable(stats)
        ctx.settings = inputs[3]

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *_RingGradients.apply(*ctx.saved_tensors, dout, dlse, ctx.settings), None
