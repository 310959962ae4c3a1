"""The ways to run a dense Workload in JAX, on the tensors that the PyTorch contenders get."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import timing
from benchmarks.case import Probe, Settings
from benchmarks.workload import Inputs


def _attention(name: str, causal: bool) -> Callable[..., Any]:
    import jax

    if name == "twinattn":
        import twinattn.jax

        return partial(twinattn.jax.attention, causal=causal)
    implementation: Any = name
    return partial(jax.nn.dot_product_attention, is_causal=causal, implementation=implementation)


def contend(name: str, x: Inputs, settings: Settings) -> dict[str, Probe]:
    """`name` is "twinattn", or an implementation of `jax.nn.dot_product_attention`."""
    import jax

    timing.synchronize(settings.device)
    q, k, v, dout = (jax.dlpack.from_dlpack(t.detach()) for t in (x.q, x.k, x.v, x.dout))
    attend = _attention(name, x.workload.causal)

    def both(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[jax.Array]:
        out, pullback = jax.vjp(attend, q, k, v)
        return [out, *pullback(dout)]

    def sampler(call: timing.Call) -> Probe:
        if settings.device == "cpu":
            return timing.isolated(lambda: jax.block_until_ready(call()), settings)
        return timing.back_to_back(call, settings, jax.block_until_ready)

    calls: dict[str, Callable[[], Any]] = {
        "forward": partial(jax.jit(attend), q, k, v),
        "forward+backward": partial(jax.jit(both), q, k, v, dout),
    }
    x.check([torch.from_dlpack(result) for result in jax.block_until_ready(calls["forward+backward"]())])
    x.check([torch.from_dlpack(calls["forward"]().block_until_ready())])
    if settings.device == "cpu":
        _, pullback = jax.vjp(jax.jit(attend), q, k, v)
        calls["backward"] = partial(jax.jit(lambda pullback, dout: pullback(dout)), pullback, dout)
    return {name: sampler(call) for name, call in calls.items()}
