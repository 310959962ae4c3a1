"""Offsets past 2^31 elements, and memory that grows linearly. The reference checks the far end only."""

import fcntl

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate
from tests.support.cases import integers
from tests.support.dtypes import BFLOAT16
from tests.support.targets import CPU_AND_16_BIT, expect, gpu_only, on, select, served_by

IN_16_BITS = select("torch", dtypes=[BFLOAT16])


@pytest.fixture
def alone(target, tmp_path_factory):
    """Lets one test process at a time take tens of gigabytes of the GPU."""
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if target.on_gpu:
            target.frontend.xp.cuda.empty_cache()


def uninitialised(target, *shape):
    """On the CPU this is address space only, until it is written."""
    torch = target.frontend.xp
    return torch.empty(shape, dtype=torch.bfloat16, device=target.frontend.device)


@on(gpu_only(IN_16_BITS))
@pytest.mark.parametrize("long_side", ["queries", "keys"])
def test_more_than_2_31_elements(target, alone, long_side):
    frontend, torch = target.frontend, target.frontend.xp
    case = target.case(
        **{"queries": 24, "keys": 24, long_side: 2048}, batch=1, heads=1, kv_heads=1, head_size=128
    )
    case = cases.without(case, "dlse")
    tensors = {name: frontend.array(x).repeat(129, 1, 64, 1) for name, x in case.items()}
    assert max(x.numel() for x in tensors.values()) > 2**31
    # Only the far corner holds the case, so an offset that wraps reads or writes somewhere else.
    for tensor in tensors.values():
        tensor[:-1].zero_()
    inputs = [tensors[name].requires_grad_() for name in "qkv"]
    with served_by(target.backend):
        out = frontend.api.attention(*inputs, backend=target.backend)
        results = (out, *torch.autograd.grad(out, inputs, tensors["dout"]))
    corners = {
        n: frontend.numpy(x[-1:, :, -1:]) for n, x in zip(("out", "dq", "dk", "dv"), results, strict=True)
    }
    assert_accurate(corners, expect(case))
    assert not any(x[0].any() for x in results)


@on(IN_16_BITS)
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
def test_huge_strides(target, alone, axis):
    case = target.case("causal", queries=70, keys=70, heads=2, kv_heads=2, head_size=64)
    names, shape = ("q", "k", "v", "dout"), case["q"].shape
    size, strides = case["q"].size, [70 * 2 * 64, 2 * 64, 64, 1]
    strides[axis] = (2**31 // (shape[axis] - 1) // 64 + 1) * 64
    memory = uninitialised(target, strides[axis] * (shape[axis] - 1) + len(names) * size)
    spread = {
        name: memory.as_strided(shape, strides, number * size).copy_(target.frontend.array(case[name]))
        for number, name in enumerate(names)
    }
    target.check(case, **spread)


@on(IN_16_BITS)
@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_a_cache_of_more_than_2_31_elements(target, alone, paged):
    frontend, tokens = target.frontend, 2**24 + 512
    case = target.case("causal", batch=1, queries=1, keys=320, heads=4, kv_heads=1, head_size=128)
    case = cases.without(case, "dout", "dlse")
    shape = (tokens // 16, 16, 1, 128) if paged else (1, tokens, 1, 128)
    caches = {name: uninitialised(target, *shape) for name in ("k_cache", "v_cache")}
    table = {"page_table": integers([tokens // 16 - 1 - np.arange(20)])} if paged else {}
    start = integers([0 if paged else tokens - 320])
    new = {
        name: frontend.array(x)
        for name, x in ({"k": case["k"], "v": case["v"], "starts": start} | table).items()
    }
    frontend.api.append_to_cache(**caches, **new)
    assert_accurate(
        target.run_cached({"q": case["q"], "kv_lengths": start + 320, "kv_starts": start} | caches | table),
        expect(case),
    )
    last_key = caches["k_cache"].view(tokens, 128)[-1]
    np.testing.assert_array_equal(frontend.numpy(last_key), case["k"][0, 15 if paged else -1, 0])


@on(gpu_only(CPU_AND_16_BIT))
@pytest.mark.parametrize("features", ["causal", "deterministic", "bias_of_keys+dropout+segments"])
def test_peak_memory_is_linear_in_the_length(target, features):
    cuda = target.frontend.xp.cuda

    def peak(tokens):
        case = target.case(features, batch=1, queries=tokens, keys=tokens, heads=1, kv_heads=1)
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        target.run(case)
        return cuda.max_memory_allocated() - before

    short, long = peak(4096), peak(32768)
    # One byte for each pair would be 1 GB, and 64 times the short run's.
    assert long <= 9 * short and long < 32768**2 / 8, f"{short} bytes at 4k and {long} at 32k"
