"""Causal attention through the native module alone, for processes that hold no framework."""

import numpy as np

from twinattn import _native


def _describe(a):
    return (
        a.ctypes.data,
        _native.DTYPES.index(a.dtype.name),
        -1,
        a.shape,
        tuple(s // a.itemsize for s in a.strides),
    )


def _run(op, arrays, threads):
    views, kept = {name: _describe(array) for name, array in arrays.items()}, []

    def empty(shape, strides, dtype):
        kept.append(np.empty(shape, dtype))
        return _describe(kept[-1])

    # A `Host` of twinattn/torch/_launch.py, with no GPU.
    host = (empty, None, None, None, None, lambda: threads, None, np.uint8)
    _native.run(op, views, {}, {"causal": 1}, host)


def out_and_gradients(threads, tokens=500):
    """One head of one sequence, so that its blocks must take turns at dk and dv."""
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, 1, tokens, 1, 32), np.float32)
    results = np.full((4, *q.shape), np.nan, np.float32)
    saved = {"q": q, "k": k, "v": v, "out": results[0], "stats": np.empty((1, 1, tokens, 2), np.float32)}
    _run("attention_forward", saved, threads)
    _run(
        "attention_backward",
        saved | {"dout": dout, "dq": results[1], "dk": results[2], "dv": results[3]},
        threads,
    )
    assert np.isfinite(results).all()
    return results
