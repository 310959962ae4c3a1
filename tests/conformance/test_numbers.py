"""Values on which attention kernels tend to break."""

import numpy as np
import pytest

from tests.support import cases, dropout
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import integers, replaced, within
from tests.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, finfo
from tests.support.schedules import scheduled
from tests.support.targets import BRIEF, TORCH, TORCH_KERNELS, USUAL, expect, on

IN_FLOAT16 = [target for target in TORCH if target[2] == FLOAT16]
SCALED_DOWN = ("q", "k", "v", "dout")


def small_case(target, features="plain", **sizes):
    return target.case(features, **({"heads": 2, "kv_heads": 1} | sizes))


def unsplit_case(target, features, **sizes):
    """Enough sequences to fill a GPU, real or emulated, so that no row's keys are split."""
    return small_case(target, features, batch=4 if target.frontend.device == "cpu" else 132, **sizes)


def forward_only(case):
    return cases.without(case, "dout", "dlse")


@on(TORCH_KERNELS)
@pytest.mark.parametrize("sinks", ["plain", "sinks"])
@pytest.mark.parametrize("cause", ["kv_lengths", "causal", "window", "bias", "mask", "segments"])
def test_rows_that_see_no_key(target, cause, sinks):
    queries, keys = target.shape().keys, target.shape().queries // 2
    case = small_case(target, sinks, queries=queries, keys=keys)
    empty = (np.arange(queries) < queries - keys)[:, None]
    hiding = {
        "kv_lengths": {"kv_lengths": integers([0, keys])},
        "causal": {"causal": True},
        "window": {"window": (2, 2), "q_offset": keys + 2 - queries // 2},
        "bias": {"bias": np.where(empty, -np.inf, np.zeros(keys)).astype(FLOAT32)},
        "mask": {"mask": ~empty},
        "segments": {"segment_ids": (np.tile(integers(empty.T), (2, 1)), np.zeros((2, keys), np.int32))},
    }
    results = target.check(case | hiding[cause])
    assert (results["out"] == 0).all(-1).mean() > 0.4


@on(TORCH_KERNELS)
@pytest.mark.parametrize("way", ["mask", "bias", "window"])
def test_only_the_last_keys_are_visible(target, way):
    case = small_case(target, queries=70, keys=600)
    visible = np.arange(600)[None] >= 590
    hiding = {
        "mask": {"mask": visible},
        "bias": {"bias": np.where(visible, 0, -np.inf).astype(target.dtype)},
        "window": {"window": (5, None)},
    }
    target.check(case | hiding[way])


@on(TORCH)
@pytest.mark.parametrize("fill", ["minus_1e9", "float32_min", "own_min"])
def test_an_additive_mask_across_whole_rows(target, fill):
    bias_type = target.dtype if fill == "own_min" else FLOAT32
    shape = target.shape()
    i, j = np.indices((shape.queries, shape.keys))
    masked = (i % 5 == 0) | (j < shape.keys // 2) & (i % 5 == 1) | (j > i) & (i % 5 == 2)
    bias = np.where(masked, -1e9 if fill == "minus_1e9" else float(finfo(bias_type).min), 0).astype(bias_type)
    target.check(small_case(target) | {"bias": bias})


@on(TORCH)
@pytest.mark.parametrize("features", ["causal", "mask"])
@pytest.mark.parametrize("sign", [1, -1], ids=["near_1e5", "below_minus_5e4"])
def test_large_logits(target, sign, features):
    # Quarters keep every score exact in float32.
    case = small_case(target, features, head_size=16) | {"scale": 1.0}
    for name, first in (("q", 320), ("k", 320 * sign)):
        case[name] = replaced(np.round(case[name].astype(FLOAT32) * 2) / 4, (..., 0), first).astype(
            target.dtype
        )
    target.check(case, wide_scores=True)


@on(TORCH)
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
def test_huge_equal_logits_weigh_equally(target, sign):
    case = small_case(target, "causal") | {"scale": 1.0}
    zeros = {name: np.zeros_like(case[name]) for name in "qk"}
    huge = {"q": replaced(zeros["q"], (..., 0), 30720), "k": replaced(zeros["k"], (..., 0), 28672 * sign)}
    results = target.run(case | huge)
    assert_accurate({name: results[name] for name in ("out", "dv")}, expect(case | zeros))


@on(TORCH_KERNELS)
@pytest.mark.parametrize("slope", [0.02, 0.3, -0.3])
def test_a_row_maximum_that_keeps_moving(target, slope):
    case = small_case(target, batch=1, queries=70, keys=900, head_size=64)
    case["q"][..., 0] = 8
    case["k"][..., 0] = (slope * np.arange(900))[:, None]
    target.check(case, wide_scores=True)


@on(TORCH)
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("features", ["plain", "deterministic"])
def test_a_late_score_far_above_the_earlier_ones(target, features, head_size):
    # Against the old maximum, some rows' weight passes float16's range and others' float32's.
    case = unsplit_case(target, features, queries=70, keys=500, head_size=head_size) | {"scale": 1 / 8}
    case["q"][..., 0] = np.resize([0, 0, 5, 8, 16, 40, 120, -120, 0], 70).repeat(2).reshape(70, 2)
    case["q"][:, 32:48, :, 0], case["k"][..., 0], case["k"][:, 403, :, 0] = 6, 0, 8
    with scheduled(target, hopper="tiles -split_kv"):
        target.check(case, wide_scores=True)


@on(TORCH_KERNELS)
def test_a_large_row_that_meets_nan_leaves_its_neighbours_alone(target):
    case = forward_only(unsplit_case(target, "causal", heads=1, queries=256, keys=256, head_size=64))
    case["k"][..., 0], case["q"][..., 0], case["q"][:, 255, :, 0] = 8, 0, 512
    results = target.run(case | {"k": replaced(case["k"], np.s_[:, 248:], np.nan)})
    assert np.isnan(results["out"][:, 248:].astype(FLOAT32)).all()
    before = {name: case[name][:, :248] for name in "qkv"}
    assert_accurate({"out": results["out"][:, :248]}, expect(case | before))


@on(TORCH)
@pytest.mark.parametrize("features", ["plain", "dropout+bias_of_queries+sinks"])
def test_one_hot_rows(target, features):
    case = small_case(target, features)
    target.check(case | {"q": (case["q"] * 16).astype(target.dtype)}, wide_scores=True)


@on(IN_FLOAT16)
def test_weights_below_the_smallest_normal_number(target):
    # Each key but the first weighs about 2^-16, as in a row of 65,536 keys. Only they have values.
    case = small_case(target, batch=1, queries=20, keys=300, head_size=16)
    case["q"][..., 0], case["k"][..., 0], case["k"][:, 0], case["v"][:, 0] = 4, -11, 0, 0
    case["v"] *= FLOAT16.type(8)
    target.check(case)
    cached = {"q": case["q"], "k_cache": case["k"], "v_cache": case["v"], "kv_lengths": integers([300])}
    assert_accurate(target.run_cached(cached | {"causal": False}), expect(case))


@on(IN_FLOAT16)
@pytest.mark.parametrize("name", SCALED_DOWN)
def test_subnormal_inputs(target, name):
    case = cases.without(small_case(target, "bias", batch=1, queries=40, keys=70, head_size=16), "dlse")
    # The other operand of its product makes up for it.
    partner = {"q": "k", "k": "q", "v": "dout", "dout": "v"}[name]
    target.check(
        case | {name: case[name] * FLOAT16.type(2**-14), partner: case[partner] * FLOAT16.type(2**12)}
    )


@on(TORCH_KERNELS)
@pytest.mark.parametrize("scale", [0.0, -0.2])
@pytest.mark.parametrize("features", ["plain", "causal+kv_lengths", "mask+bias+softcap"])
def test_zero_and_negative_scales(target, scale, features):
    target.check(small_case(target, features) | {"scale": scale})


@on(TORCH_KERNELS)
def test_extreme_sinks(target):
    case = target.case("negative_offset+sinks")
    target.check(case | {"sinks": np.array([-np.inf, -1e4, 30, 200], case["sinks"].dtype)})


@on(BRIEF)
@pytest.mark.parametrize(
    ("features", "poison"), [("plain", np.nan), ("causal+sinks", np.inf), ("bias+softcap+dropout", np.nan)]
)
def test_nothing_past_a_length_matters(target, features, poison):
    shape = target.shape()
    case = small_case(target, features, batch=3)
    case |= {
        "q_lengths": np.clip(integers([shape.queries - 7, 3, 64]), 0, shape.queries),
        "kv_lengths": np.clip(integers([5, shape.keys - 9, 128]), 0, shape.keys),
    }
    rows, keys = within(case["q_lengths"], shape.queries), within(case["kv_lengths"], shape.keys)
    poisoned = {name: replaced(case[name], ~rows, poison) for name in ("q", "dout", "dlse")}
    poisoned |= {name: replaced(case[name], ~keys, poison) for name in "kv"}
    if "bias" in case:
        inside = rows[:, None, :, None] & keys[:, None, None, :]
        poisoned["bias"] = replaced(case["bias"], ~np.broadcast_to(inside, case["bias"].shape), poison)
    target.check(case, **poisoned)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("way", ["causal", "mask", "bias", "segments"])
def test_a_nan_key_reaches_exactly_the_rows_that_see_it(target, way):
    shape = target.shape()
    key = min(shape.queries, shape.keys) // 2
    sees = np.arange(shape.queries) >= key
    visible = sees[:, None] | (np.arange(shape.keys) != key)
    ids = np.tile(integers(sees), (2, 1)), np.tile(integers(np.arange(shape.keys) >= key), (2, 1))
    hiding = {
        "causal": {"causal": True, "q_offset": 0},
        "mask": {"mask": visible},
        "bias": {"bias": np.where(visible, 0, -np.inf).astype(FLOAT32)},
        "segments": {"segment_ids": ids},
    }
    case = forward_only(small_case(target, batch=2)) | hiding[way]
    results = target.run(case | {"k": replaced(case["k"], (1, key, 0, 3), np.nan)})
    assert_nan_only_at(results, expect(case), (1, sees))


@on(USUAL)
def test_a_nan_query_spoils_its_own_row(target):
    case = forward_only(small_case(target, "top_left+sinks", batch=2))
    row = 1, target.shape().queries // 2, 1
    results = target.run(case | {"q": replaced(case["q"], (*row, 3), np.nan)})
    assert_nan_only_at(results, expect(case), row)


@on(TORCH_KERNELS)
def test_a_nan_value_spoils_its_own_feature(target):
    case = forward_only(small_case(target, batch=2))
    results = target.run(case | {"v": replaced(case["v"], (1, target.shape().keys // 2, 0, 3), np.nan)})
    assert_nan_only_at({"out": results["out"]}, expect(case), (1, ..., 3))


def assert_nan_only_at(results, expected, index):
    for name, got in results.items():
        assert np.isnan(got[index].astype(FLOAT32)).all(), f"{name}: a visible NaN was lost"
        assert_accurate({name: replaced(got, index, expected[name].exact[index])}, expected)


@on([target for target in TORCH if target[2].itemsize == 2])
def test_results_round_to_nearest_even(target):
    # Sums of four numbers in [1, 2) are exact in float32, and fall on ties and on both sides of them.
    values = np.random.default_rng(0).uniform(1, 2, (4, 4, 2, 64)).astype(target.dtype)
    total = values.astype(FLOAT64).sum(1, keepdims=True)
    four, one = np.zeros_like(values), np.zeros_like(values[:, :1])
    out = target.run({"q": one, "k": four, "v": values})["out"]
    dv = target.run({"q": four, "k": one, "v": one, "dout": values})["dv"]
    assert_identical(
        {"out": out, "dv": dv}, {"out": (total / 4).astype(target.dtype), "dv": total.astype(target.dtype)}
    )


@on([target for target in TORCH_KERNELS if target[2] != BFLOAT16])
def test_a_small_dropout_rate_is_realised_without_bias(target):
    weights = dropout.observed_weights(target, (4, 4, 512, 128), dropout=0.001, seed=5).astype(FLOAT64)
    assert (weights == 0).mean() == pytest.approx(0.001, rel=0.12)
    assert weights.sum(-1).mean() == pytest.approx(1, abs=1.5e-4)
