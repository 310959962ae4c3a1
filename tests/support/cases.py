"""Seeded inputs for `attention`: shapes, and each feature as a function that draws its arguments."""

from typing import NamedTuple

import numpy as np

from tests.support.dtypes import FLOAT32, accumulator_of, normal


class Shape(NamedTuple):
    batch: int = 2
    queries: int = 77
    keys: int = 141
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 24
    value_size: int | None = None

    def __str__(self):
        sizes = f"d{self.head_size}" + (f"v{self.value_size}" if self.value_size else "")
        return f"b{self.batch}-q{self.queries}-k{self.keys}-h{self.heads}of{self.kv_heads}-{sizes}"

    @property
    def pairs(self):
        return self.batch, self.heads, self.queries, self.keys


def integers(values):
    return np.asarray(values, np.int32)


def boundaries(lengths):
    return integers([0, *np.cumsum(lengths)])


def _lengths(rng, shape, limit):
    return integers(rng.integers(limit // 4, limit + 1, shape.batch))


def _segments(rng, shape, tokens):
    return integers(np.sort(rng.integers(0, 3, (shape.batch, tokens)), axis=1))


def _block_mask(rng, shape):
    """Blocks that are wholly hidden, wholly visible and mixed, each larger than a tile can be."""
    i, j = np.indices((shape.queries, shape.keys), sparse=True)
    block = max(shape.queries, shape.keys, 2) // 2
    kind = (i // block + j // block + np.arange(shape.batch).reshape(-1, 1, 1, 1)) % 3
    return (kind == 1) | ((kind == 2) & (rng.random(kind.shape) < 0.5))


def _bias(axes, dtype=None):
    """A bias that has the named axes of "bhqk" and is broadcast along the others."""

    def draw(rng, shape, input_type):
        sizes = [size if axis in axes else 1 for axis, size in zip("bhqk", shape.pairs, strict=True)]
        return {"bias": normal(rng, sizes, dtype or input_type)}

    return draw


def _slopes(rng, shape, *leading):
    return (rng.uniform(1, 8, (*leading, shape.heads)) / max(shape.keys, 8)).astype(FLOAT32)


# Each takes a generator, a Shape and the input type.
FEATURES = {
    "plain": lambda rng, s, t: {},
    "causal": lambda rng, s, t: {"causal": True},
    "scale": lambda rng, s, t: {"scale": 1.7 * s.head_size**-0.5},
    "window": lambda rng, s, t: {"window": (s.keys // 3, s.keys // 7)},
    "window_left": lambda rng, s, t: {"window": (s.keys // 5, None)},
    "window_right": lambda rng, s, t: {"window": (None, 3)},
    "window_of_one": lambda rng, s, t: {"window": (0, 0)},
    "top_left": lambda rng, s, t: {"causal": True, "q_offset": 0},
    "negative_offset": lambda rng, s, t: {"causal": True, "q_offset": -(s.queries // 2)},
    "offsets": lambda rng, s, t: {
        "causal": True,
        "q_offset": integers(rng.integers(-(s.queries // 2), s.keys + 1, s.batch)),
    },
    "q_lengths": lambda rng, s, t: {"q_lengths": _lengths(rng, s, s.queries)},
    "kv_lengths": lambda rng, s, t: {"kv_lengths": _lengths(rng, s, s.keys).astype(np.int64)},
    "segments": lambda rng, s, t: {"segment_ids": (_segments(rng, s, s.queries), _segments(rng, s, s.keys))},
    "scattered_segments": lambda rng, s, t: {
        "segment_ids": tuple(rng.integers(-2, 2, (s.batch, tokens)) for tokens in (s.queries, s.keys))
    },
    "mask": lambda rng, s, t: {"mask": rng.random(s.pairs) < 0.7},
    "mask_rank2": lambda rng, s, t: {"mask": rng.random(s.pairs[2:]) < 0.5},
    "mask_of_keys": lambda rng, s, t: {"mask": rng.random((s.batch, 1, 1, s.keys)) < 0.7},
    "mask_of_queries": lambda rng, s, t: {"mask": rng.random((1, s.heads, s.queries, 1)) < 0.7},
    "mask_of_blocks": lambda rng, s, t: {"mask": _block_mask(rng, s)},
    "bias": _bias("bhqk"),
    "bias_float32": _bias("hqk", FLOAT32),
    "bias_per_sequence": _bias("bqk"),
    "bias_of_keys": _bias("bk", FLOAT32),
    "bias_of_queries": _bias("hq"),
    "bias_rank2": lambda rng, s, t: {"bias": normal(rng, s.pairs[2:], t)},
    "alibi": lambda rng, s, t: {"alibi_slopes": _slopes(rng, s)},
    "alibi_per_sequence": lambda rng, s, t: {"alibi_slopes": _slopes(rng, s, s.batch)},
    "softcap": lambda rng, s, t: {"softcap": 2.0},
    "wide_softcap": lambda rng, s, t: {"softcap": 50.0},
    "sinks": lambda rng, s, t: {"sinks": 3 + 2 * normal(rng, s.heads, accumulator_of(t))},
    "dropout": lambda rng, s, t: {"dropout": 0.25, "seed": int(rng.integers(2**31))},
    "deterministic": lambda rng, s, t: {"deterministic": True},
}

EVERYTHING = "offsets+window_left+q_lengths+kv_lengths+segments+mask+bias_float32+alibi+softcap+sinks+dropout"


# One (D, Dv) for each size of GPU kernel.
BUCKETS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]


def draw_features(rng, shape, dtype, features):
    """`features` joins names from FEATURES with "+"."""
    options = {}
    for name in features.split("+"):
        options |= FEATURES[name](rng, shape, dtype)
    return options


def make(shape, dtype, features="plain", seed=0):
    """A case: `attention`'s arguments as NumPy arrays, with the cotangents "dout" and "dlse"."""
    rng = np.random.default_rng(seed)
    rows, keys = (shape.batch, shape.queries, shape.heads), (shape.batch, shape.keys, shape.kv_heads)
    value_size = shape.value_size or shape.head_size
    return {
        "q": normal(rng, (*rows, shape.head_size), dtype),
        "k": normal(rng, (*keys, shape.head_size), dtype),
        "v": normal(rng, (*keys, value_size), dtype),
        "dout": normal(rng, (*rows, value_size), dtype),
        "dlse": normal(rng, rows, accumulator_of(dtype)),
    } | draw_features(rng, shape, dtype, features)


def without(case, *names):
    return {name: value for name, value in case.items() if name not in names}


def replaced(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


def within(lengths, tokens):
    """The (B, tokens) mask of the positions before each length."""
    return np.arange(tokens) < np.asarray(lengths).reshape(-1, 1)
