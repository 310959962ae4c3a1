"""`attention_qkvpacked` against the reference."""

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate
from tests.support.targets import BRIEF, expect, on


@on(BRIEF)
@pytest.mark.parametrize(
    ("axis", "layout", "features"),
    [(-3, "bshd", "causal"), (0, "bhsd", "q_lengths+kv_lengths+bias_float32+sinks"), (-2, "sbhd", "dropout")],
)
def test_stacked_inputs(target, axis, layout, features):
    def arrange(x):
        return x.swapaxes(*{"bshd": (0, 0), "sbhd": (0, 1), "bhsd": (1, 2)}[layout])

    case = target.case(features, queries=150, keys=150, heads=2, kv_heads=2)
    packed = cases.without(case, "q", "k", "v") | {name: arrange(case[name]) for name in ("dout", "dlse")}
    packed |= {"qkv": np.stack([arrange(case[name]) for name in "qkv"], axis), "axis": axis, "layout": layout}
    results = target.run(packed, "attention_qkvpacked", [n for n in ("qkv", "bias", "sinks") if n in packed])
    results |= zip(("dq", "dk", "dv"), np.moveaxis(results.pop("dqkv"), axis, 0), strict=True)
    assert_accurate(
        {n: x if n in ("dbias", "dsinks") else arrange(x) for n, x in results.items()}, expect(case)
    )
