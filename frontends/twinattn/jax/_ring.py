"""The ring over a named axis, with its own backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from twinattn._ops.attention import BACKWARD, FORWARD
from twinattn._ops.op import Arrays, Numbers
from twinattn._ops.ring import Block, Ring, State, lse_of
from twinattn.jax._merge import merge_attention
from twinattn.jax._operator import Operator


@dataclass
class JaxRing(Ring):
    xp: ClassVar[Any] = jnp
    group: Any

    def send(self, block: Block) -> Callable[[], Block]:
        # The step's kernels do not depend on this, so XLA is free to run them meanwhile.
        arrived = lax.ppermute(
            block, self.group, [(rank, (rank + 1) % self.size) for rank in range(self.size)]
        )
        return lambda: arrived

    def loop(self, start: int, stop: int, body: Callable[[Any, State], State], state: State) -> State:
        # Unrolled, XLA could make all the transfers first, and hold the whole sequence.
        return lax.fori_loop(start, stop, body, state) if start < stop else state

    def either(self, condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
        return lax.cond(condition, if_true, if_false)

    def attend(self, arrays: Arrays, numbers: Numbers) -> Block:
        return tuple(Operator(FORWARD)(arrays, numbers, ("out", "stats")).values())

    def differentiate(self, arrays: Arrays, numbers: Numbers) -> Block:
        return tuple(Operator(BACKWARD)(arrays, numbers, ("dq", "dk", "dv")).values())

    def merge(self, outs: list[Array], lses: list[Array]) -> Block:
        return merge_attention([out.astype(outs[0].dtype) for out in outs], lses)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype)

    def put(self, total: Array, tokens: slice, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(total, part, tokens.start or 0, 1)

    def add(self, total: Array, tokens: slice, part: Array) -> Array:
        return self.put(total, tokens, total[:, tokens] + part.astype(total.dtype))

    def pad(self, part: Array, length: int) -> Array:
        return jnp.pad(part, [(0, 0), (0, length - part.shape[1]), (0, 0), (0, 0)])


class Settings(NamedTuple):
    group: Any
    zigzag: bool
    numbers: tuple[tuple[str, Any], ...]

    def ring(self) -> JaxRing:
        rank, size = lax.axis_index(self.group), lax.axis_size(self.group)
        return JaxRing(rank, size, self.zigzag, dict(self.numbers), self.group)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def ring_attention(settings: Settings, q: Array, k: Array, v: Array) -> Block:
    out, stats = settings.ring().forward(q, k, v)
    return out, lse_of(stats)


def _forward(settings: Settings, q: Array, k: Array, v: Array) -> tuple[Block, Block]:
    out, stats = settings.ring().forward(q, k, v)
    # The names that `attention` gives, so that one remat policy serves both.
    out, stats = checkpoint_name(out, "twinattn_out"), checkpoint_name(stats, "twinattn_stats")
    return (out, lse_of(stats)), (q, k, v, out, stats)


def _backward(settings: Settings, saved: Block, cotangents: Block) -> Block:
    return settings.ring().backward(*saved, *cotangents)


ring_attention.defvjp(_forward, _backward)
