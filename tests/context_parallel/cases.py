"""The ring's cases, which both frameworks run."""

from typing import NamedTuple

import numpy as np

from tests.support import cases
from tests.support.accuracy import assert_accurate, expect_attention
from tests.support.dtypes import BFLOAT16, FLOAT32, FLOAT64

RESULTS = ("out", "lse", "dq", "dk", "dv")


class RingCase(NamedTuple):
    order: str
    causal: bool
    dtype: np.dtype = FLOAT32
    shape: cases.Shape = cases.Shape(2, 104, 104, 4, 2, 24, 16)
    scale: float | None = None

    def __str__(self):
        return f"{self.order}-{'causal' if self.causal else 'full'}-{self.dtype}-{self.shape}"

    @property
    def options(self):
        return {"order": self.order, "causal": self.causal, "scale": self.scale, "return_lse": True}

    def arrays(self):
        """q, k, v, dout and dlse of the whole sequence."""
        return cases.make(self.shape, self.dtype)

    def check(self, results):
        expected = expect_attention(**self.arrays(), causal=self.causal, scale=self.scale)
        assert_accurate(dict(zip(RESULTS, results, strict=True)), expected, str(self))


CPU_CASES = [
    RingCase("zigzag", True),
    RingCase("contiguous", True, scale=-0.3),
    RingCase("zigzag", False, shape=cases.Shape(1, 40, 88, 2, 1, 8)),
    RingCase("zigzag", True, BFLOAT16),
]
EDGE_CASES = [
    RingCase("contiguous", True, BFLOAT16),
    RingCase("contiguous", False, FLOAT64),
    RingCase("zigzag", True, shape=cases.Shape(1, 8, 8, 1, 1, 1)),
    RingCase("contiguous", False, shape=cases.Shape(1, 8, 0, 1, 1, 8)),
    RingCase("zigzag", True, shape=cases.Shape(0, 8, 8, 1, 1, 8)),
]
GPU_CASES = [
    RingCase(order, True, BFLOAT16, cases.Shape(1, 600, 600, 4, 2, 64)) for order in ("zigzag", "contiguous")
]
