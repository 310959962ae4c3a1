"""A 16-bit bias whose rows are whole 16-byte vectors, which the Hopper kernels load and store in tiles."""

import numpy as np
import pytest

from tests.support.accuracy import assert_accurate
from tests.support.cases import replaced, within
from tests.support.targets import CPU_AND_16_BIT, TORCH_KERNELS, expect, on


def aligned_case(target, features, **sizes):
    return target.case(features, keys=target.shape().keys // 8 * 8 + 8, **sizes)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("features", ["bias", "bias+causal+deterministic"])
def test_each_head_size(target, features, head_size):
    target.check(aligned_case(target, features, head_size=head_size, heads=2, kv_heads=1))


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize(
    "features",
    [
        "bias_rank2",
        "bias_rank2+offsets+window_left",
        "bias_per_sequence+mask_of_blocks",
        "bias_per_sequence+segments+softcap+alibi+dropout",
    ],
)
def test_a_broadcast_bias_among_other_features(target, features):
    target.check(aligned_case(target, features, head_size=128))


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("features", ["plain", "deterministic"])
def test_padding_may_hold_nan(target, features):
    case = aligned_case(target, f"bias+q_lengths+kv_lengths+{features}")
    queries, keys = case["bias"].shape[2:]
    real = (
        within(case["q_lengths"], queries)[:, None, :, None] & within(case["kv_lengths"], keys)[:, None, None]
    )
    poisoned = replaced(case["bias"], ~np.broadcast_to(real, case["bias"].shape), np.nan)
    assert_accurate(target.run(case | {"bias": poisoned}), expect(case))


@on(CPU_AND_16_BIT)
def test_minus_infinity_hides_keys_and_whole_rows(target):
    case = aligned_case(target, "bias")
    hidden = np.random.default_rng(0).random(case["bias"].shape) < 0.5
    hidden[:, :, ::7] = True
    target.check(case | {"bias": replaced(case["bias"], hidden, -np.inf)})
