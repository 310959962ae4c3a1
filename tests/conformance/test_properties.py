"""Drawn shapes, strides and feature mixes. A failure's message names the draw."""

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate
from tests.support.cases import FEATURES, Shape
from tests.support.packed import cache_case, varlen_case
from tests.support.strides import KINDS, restrided
from tests.support.targets import TORCH, on

DRAWS = 6
CACHE_FEATURES = ["scale", "window_left", "alibi_per_sequence", "softcap", "sinks"]
PACKED_FEATURES = [*CACHE_FEATURES, "causal", "window", "offsets", "top_left", "dropout", "deterministic"]


class Draw:
    def __init__(self, target, *seed):
        self.target = target
        self.rng = np.random.default_rng([*seed, *target.backend.encode(), *target.dtype.name.encode()])

    def size(self, largest):
        """Half are small or next to a multiple of 16, where the edges are."""
        size = int(self.rng.integers(1, largest + 1))
        edge = int(np.clip(size // 16 * 16 + self.rng.integers(-1, 2), 1, largest))
        return int(self.rng.choice([size, size, edge, 1 + size % 4]))

    def lengths(self, count):
        return [self.size(330 if self.target.on_gpu else 150) for _ in range(count)]

    def shape(self):
        batch, kv_heads, group = (int(n) for n in self.rng.integers(1, (4, 3, 4)))
        head_size = self.size(256)
        value_size = head_size if self.rng.random() < 0.6 else self.size(256)
        return Shape(batch, *self.lengths(2), kv_heads * group, kv_heads, head_size, value_size)

    def features(self, names):
        return "+".join(["plain", *self.rng.choice(names, self.rng.integers(0, 5), replace=False)])

    def strides(self, *names):
        return {name: str(self.rng.choice(KINDS)) for name in names if self.rng.random() < 0.4}


def check(target, function, case, expected, strides, *described):
    __tracebackhide__ = True
    results = target.run(case | restrided(target.frontend, case, **strides), function)
    assert_accurate(results, expected, " ".join(map(str, (*described, strides))))


@on(TORCH)
@pytest.mark.parametrize("seed", range(4))
def test_attention(target, seed):
    for number in range(DRAWS):
        draw = Draw(target, seed, number)
        shape, features = draw.shape(), draw.features(list(FEATURES))
        case, strides = cases.make(shape, target.dtype, features, number), draw.strides("q", "k", "v", "dout")
        target.check(
            case, context=f"{shape} {features} {strides}", **restrided(target.frontend, case, **strides)
        )


@on(TORCH)
def test_attention_varlen(target):
    for number in range(DRAWS):
        draw = Draw(target, number)
        shape, features = draw.shape(), draw.features(PACKED_FEATURES)
        lengths = draw.lengths(shape.batch + 1), draw.lengths(shape.batch + 1)
        case, expected = varlen_case(shape, target.dtype, *lengths, features, spare=number % 3, seed=number)
        check(
            target,
            "attention_varlen",
            case,
            expected,
            draw.strides("q", "k", "v", "dout"),
            shape,
            features,
            lengths,
        )


@on(TORCH)
def test_attention_with_cache(target):
    for number in range(2 * DRAWS):
        draw = Draw(target, number)
        shape, features = draw.shape()._replace(queries=draw.size(20)), draw.features(CACHE_FEATURES)
        lengths = [3 * length for length in draw.lengths(shape.batch)]
        options = {
            "page_size": draw.size(130) if number % 2 else None,
            "q_lengths": [draw.size(40) for _ in lengths] if number % 3 == 0 else None,
            "kv_starts": [draw.size(n + 4) % n for n in lengths] if number % 5 == 0 else None,
        }
        case, expected = cache_case(shape, target.dtype, lengths, features, seed=number, **options)
        strides = draw.strides("q", "k_cache", "v_cache")
        check(target, "attention_with_cache", case, expected, strides, shape, features, lengths, options)
