"""One rank of tests/context_parallel/test_torch_ring.py."""

import datetime
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.context_parallel.cases import CPU_CASES, EDGE_CASES, GPU_CASES
from tests.support import frontends
from tests.support.targets import fastest_backend, merging_backend, served_by
from twinattn.torch import context_parallel_attention, join_sequence, split_sequence
from twinattn.torch._ring import TorchRing


def run(case, group, device="cpu", attend=context_parallel_attention):
    """Returns the whole sequence's results."""
    frontend, rank, size = frontends.load("torch", device), group.rank(), group.size()
    q, k, v, *cotangents = (
        split_sequence(frontend.array(x), size, order=case.order)[rank] for x in case.arrays().values()
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    results = attend(*inputs, group=group, **case.options)
    everyone = [None] * size
    own = [x.detach().cpu() for x in (*results, *torch.autograd.grad(results, inputs, cotangents))]
    dist.all_gather_object(everyone, own, group)
    return [frontend.numpy(join_sequence(slices, order=case.order)) for slices in zip(*everyone, strict=True)]


def check_values(world):
    for case in CPU_CASES + EDGE_CASES:
        case.check(run(case, world))
    with served_by("cpu"):
        again = run(
            CPU_CASES[0],
            world,
            attend=lambda *qkv, **options: checkpoint(
                context_parallel_attention, *qkv, use_reentrant=False, **options
            ),
        )
    CPU_CASES[0].check(again)


def check_subgroups(world):
    """Their ranks differ from the world's, and of two ranks each is alone."""
    groups = [dist.new_group(list(range(first, world.size(), 2))) for first in (0, 1)]
    CPU_CASES[0].check(run(CPU_CASES[0], groups[world.rank() % 2]))


def check_disagreement(world):
    q = torch.zeros(1, 2 + 2 * world.rank(), 1, 8)
    with pytest.raises(ValueError, match=r"all ranks must pass the same.*\(1, 4, 1, 8\).* on rank 1"):
        context_parallel_attention(q, q, q, group=world, order="zigzag")
    q = torch.zeros(1, 2, 1, 8)
    with pytest.raises(ValueError, match="causal=True, zigzag=True on rank 1"):
        context_parallel_attention(q, q, q, group=world, order="zigzag", causal=world.rank() == 1)


def check_overlap_and_balance(world):
    events, pairs = [], []

    def send(ring, block, send=TorchRing.send):
        events.append("send")
        arrival = send(ring, block)
        return lambda: events.append("wait") or arrival()

    def counting(kernel):
        def count(ring, arrays, numbers):
            events.append("kernel")
            pairs.append(arrays["q"].shape[1] * arrays["k"].shape[1] / (2 if "causal" in numbers else 1))
            return kernel(ring, arrays, numbers)

        return count

    kernels = {name: counting(getattr(TorchRing, name)) for name in ("attend", "differentiate")}
    with mock.patch.multiple(TorchRing, send=send, **kernels):
        run(CPU_CASES[0], world)
    size, hidden = world.size(), ["send", "kernel", "wait"]
    assert events == [*hidden * (size - 1), "kernel", *hidden * size, "send", "wait"]
    assert pairs == [(CPU_CASES[0].shape.queries / size) ** 2 / 2] * 2 * size


def peak_slices(group):
    """The most that any rank holds in the two passes, in units of its slice of q."""
    q, k, v = (torch.randn(1, 128, 2, 64, requires_grad=True) for _ in range(3))
    with torch.profiler.profile(profile_memory=True) as profile:
        out = context_parallel_attention(q, k, v, group=group, order="zigzag", causal=True)
        assert sum(saved.nbytes for saved in out.grad_fn.saved_tensors) == 4 * q.nbytes + q.nbytes // 32
        out.backward(q)
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()
    dist.all_reduce(peak, dist.ReduceOp.MAX, group)
    return peak.item() / q.nbytes


def check_memory(world):
    """Three ranks are the fewest that have every kind of step. Keeping a fourth's k and v would add 2."""
    three, peak = dist.new_group([0, 1, 2]), peak_slices(world)
    if world.rank() < 3:
        assert 4 < peak < peak_slices(three) + 1


def check_transforms(world):
    q = torch.randn(1, 4, 1, 8, requires_grad=True)

    def loss(q):
        return context_parallel_attention(q, q, q, group=world, order="zigzag", causal=True).square().sum()

    (gradient,) = torch.autograd.grad(loss(q), q, create_graph=True)
    torch.testing.assert_close(torch.func.grad(loss)(q.detach()), gradient)
    with pytest.raises(RuntimeError, match="first derivatives"):
        gradient.sum().backward()
    with pytest.raises((RuntimeError, NotImplementedError), match="jvp"):
        torch.func.jvp(loss, (q.detach(),), (q.detach(),))


def check_compiled(world):
    compiled = torch.compile(context_parallel_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    CPU_CASES[0].check(run(CPU_CASES[0], world, attend=compiled))


def check_gpu(world):
    for case in GPU_CASES:
        # In contiguous order the first rank sees only its own keys, and has nothing to merge.
        merged_by = [merging_backend("cuda")] if case.order == "zigzag" or world.rank() else []
        with served_by(fastest_backend("cuda"), *merged_by):
            results = run(case, world, "cuda")
        case.check(results)


def main(store, rank, size, *checks):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=4)
    dist.init_process_group("gloo", f"file://{store}", timeout, rank=int(rank), world_size=int(size))
    for name in checks:
        globals()[f"check_{name}"](dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
