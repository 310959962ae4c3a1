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
    logit: float = 0  # if given, of every pair

    def __str__(self):
        return f"{self.order}-{'causal' if self.causal else 'full'}-{self.dtype}-{self.shape}-{self.logit:g}"

    @property
    def options(self):
        return {"order": self.order, "causal": self.causal, "scale": self.scale, "return_lse": True}

    def arrays(self):
        """q, k, v, dout and dlse of the whole sequence."""
        arrays = cases.make(self.shape, self.dtype)
        if self.logit:
            for name, first in (("q", self.logit), ("k", 1)):
                arrays[name] = cases.replaced(np.zeros_like(arrays[name]), (..., 0), first)
        return arrays

    def check(self, results):
        arrays, found = self.arrays(), dict(zip(RESULTS, results, strict=True))
        if self.logit:
            # Equal logits weigh as zeros do, whose tolerance is not inflated by their size.
            arrays["q"] = np.zeros_like(arrays["q"])
            np.testing.assert_allclose(found.pop("lse"), self.logit * self.scale, rtol=1e-6)
            del found["dk"]
        assert_accurate(found, expect_attention(**arrays, causal=self.causal, scale=self.scale), str(self))


CPU_CASES = [
    RingCase("zigzag", True),
    RingCase("contiguous", True, scale=-0.3),
    RingCase("zigzag", False, shape=cases.Shape(1, 40, 88, 2, 1, 8)),
    RingCase("zigzag", True, BFLOAT16),
    RingCase("zigzag", True, scale=1.0, logit=2.0**30),
]
EDGE_CASES = [
    RingCase("contiguous", True, BFLOAT16),
    RingCase("contiguous", False, FLOAT64),
    RingCase("contiguous", True, scale=1.0, logit=-(2.0**30)),
    RingCase("zigzag", True, shape=cases.Shape(1, 8, 8, 1, 1, 1)),
    RingCase("contiguous", False, shape=cases.Shape(1, 8, 0, 1, 1, 8)),
    RingCase("zigzag", True, shape=cases.Shape(0, 8, 8, 1, 1, 8)),
]
GPU_CASES = [
    RingCase(order, True, BFLOAT16, cases.Shape(1, 600, 600, 4, 2, 64)) for order in ("zigzag", "contiguous")
]
GPU_CASES.append(GPU_CASES[0]._replace(scale=1.0, logit=2.0**30))
