"""The dropout pattern of kernels/attention/dropout.h, restated."""

import numpy as np


def _mix64(x):
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _mix32(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def kept(seed, rate, shape):
    """Which weights of a (B, H, Sq, Sk) call survive."""
    b, h, i, j = np.indices(shape, np.uint64, sparse=True)
    stream = _mix64(np.array([(int(seed) + 0x9E3779B97F4A7C15) % 2**64], np.uint64))
    key = _mix64(stream ^ (b << 32 | h))
    low, high = key.astype(np.uint32), (key >> 32).astype(np.uint32)

    def factor(counter):
        return _mix32(_mix32(counter.astype(np.uint32) + low) ^ high) | 1

    return factor(2 * i) * factor(2 * j + 1) >= min(round(rate * 2**32), 2**32 - 1)


def observed_weights(target, shape, **options):
    """The (B, H, Sq, Sk) weights that a target applies to equal scores, read through an identity V."""
    batch, heads, queries, keys = shape
    q, k = (
        np.zeros((batch, tokens, count, 8), target.dtype) for tokens, count in ((queries, heads), (keys, 1))
    )
    v = np.tile(np.eye(keys, dtype=target.dtype)[:, None], (batch, 1, 1, 1))
    return target.run({"q": q, "k": k, "v": v} | options)["out"].swapaxes(1, 2)
