"""`merge_attention`: parts over disjoint keys give what one call over all of them gives."""

import itertools

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.dtypes import FLOAT32, normal
from tests.support.targets import USUAL, device_of, expect, merging_backend, on


@on(USUAL)
@pytest.mark.parametrize("features", ["plain", "negative_offset+sinks"])
def test_merged_parts_equal_the_whole(target, features):
    api, case = target.frontend.api, target.case(features, queries=90, keys=100, heads=2)

    def in_parts(q, k, v, sinks=None, q_offset=0, **options):
        parts = [
            api.attention(
                q, k[:, a:b], v[:, a:b], q_offset=q_offset - a, sinks=None if a else sinks, **options
            )
            for a, b in itertools.pairwise((0, 17, 70, 100))
        ]
        return api.merge_attention([out for out, _ in parts], [lse for _, lse in parts])

    merged_by = merging_backend(device_of(target.backend))
    assert_accurate(target.run(case, in_parts, also_served_by=[merged_by]), expect(case))


def merge(frontend, outs, lses):
    def of_two(out0, out1, lse0, lse1):
        return frontend.api.merge_attention([out0, out1], [lse0, lse1])

    arguments = dict(zip(("out0", "out1", "lse0", "lse1"), (*outs, *lses), strict=True))
    return frontend.vjp(of_two, arguments, (np.ones_like(outs[0]), np.ones_like(lses[0])), list(arguments))


def test_empty_parts_give_no_nan(frontend, device):
    rng = np.random.default_rng(0)
    out, lse = normal(rng, (1, 2, 3, 8), FLOAT32), normal(rng, (1, 2, 3), FLOAT32)
    # Row 1 is empty in both parts.
    out, lse = cases.replaced(out, (0, 1), 0), cases.replaced(lse, (0, 1), -np.inf)
    merged, gradients = merge(frontend, (np.zeros_like(out), out), (np.full_like(lse, -np.inf), lse))
    assert_identical({"out": merged[0], "lse": merged[1]}, {"out": out, "lse": lse})
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    assert not gradients["out0"].any() and not gradients["lse0"].any()


@pytest.mark.parametrize("level", [1e5, -1e9])
def test_equal_parts_average_at_any_level(frontend, device, level):
    outs = [np.full((1, 1, 1, 8), value, FLOAT32) for value in (1, 3)]
    (out, lse), _ = merge(frontend, outs, [np.full((1, 1, 1), level, FLOAT32)] * 2)
    np.testing.assert_allclose(out, 2, rtol=1e-6)
    np.testing.assert_allclose(lse, level + np.log(2), rtol=2e-7)
