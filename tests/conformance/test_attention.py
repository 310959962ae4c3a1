"""`attention` against the reference: the output, the LSE and every gradient."""

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import BUCKETS, EVERYTHING, FEATURES
from tests.support.dtypes import FLOAT32
from tests.support.reference import rules_of
from tests.support.targets import (
    BRIEF,
    CPU_AND_16_BIT,
    EVERY,
    JAX_SAMPLE,
    TORCH,
    TORCH_KERNELS,
    expect,
    gpu_only,
    on,
    served_by,
)

full_and_causal = pytest.mark.parametrize("features", ["plain", "causal"])
every_bucket = pytest.mark.parametrize(("head_size", "value_size"), BUCKETS)

MIXES = [
    "causal+window_left+sinks",
    "causal+wide_softcap+q_lengths+kv_lengths",
    "causal+dropout+deterministic",
    "offsets+alibi_per_sequence+mask_of_keys+scale",
    "segments+bias_per_sequence+window+deterministic",
    "mask_of_blocks+bias+softcap+dropout",
]


@on(EVERY)
@pytest.mark.parametrize("features", ["plain", "causal", EVERYTHING], ids=["plain", "causal", "everything"])
def test_every_target(target, features):
    target.check(target.case(features))


@on(TORCH)
@every_bucket
@full_and_causal
def test_head_size_buckets(target, head_size, value_size, features):
    target.check(target.case(features, batch=1, head_size=head_size, value_size=value_size))


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [(1, 1), (8, 8), (40, 40), (59, 59), (80, 80), (160, 160), (255, 129), (16, 256), (136, 3), (128, 64)],
)
def test_odd_head_sizes(target, head_size, value_size):
    target.check(
        target.case("causal", queries=150, keys=203, heads=2, head_size=head_size, value_size=value_size)
    )


@on(TORCH_KERNELS)
@full_and_causal
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 1),
        (1, 385),
        (385, 1),
        (63, 65),
        (64, 64),
        (81, 79),
        (127, 129),
        (128, 256),
        (177, 175),
        (193, 191),
    ],
)
def test_lengths_around_tile_sizes(target, queries, keys, features):
    for head_size in (64, 128, 256) if target.on_gpu else (16,):
        case = target.case(features, queries=queries, keys=keys, heads=1, kv_heads=1, head_size=head_size)
        target.check(case, context=f"head size {head_size}")


@on(TORCH_KERNELS)
@pytest.mark.parametrize("features", ["plain", "causal", "window+deterministic", "mask_of_blocks+segments"])
def test_many_tiles_on_each_axis(target, features):
    queries, keys, head_size = (1100, 1300, 128) if target.on_gpu else (530, 700, 16)
    sizes = {"queries": queries, "keys": keys, "head_size": head_size}
    target.check(target.case(features, batch=1, heads=1, kv_heads=1, **sizes))


@on(gpu_only(CPU_AND_16_BIT))
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(
    "features", ["plain", "causal+deterministic", "offsets+kv_lengths+q_lengths+softcap"]
)
def test_more_work_items_than_multiprocessors(target, head_size, features):
    # Three sequences, repeated in a random order, keep the reference cheap.
    case = target.case(features, batch=3, heads=2, kv_heads=1, head_size=head_size)
    order = np.random.default_rng(0).integers(0, 3, 120)
    index = target.frontend.array(order)
    arrays = {name: target.frontend.array(x)[index] for name, x in case.items() if isinstance(x, np.ndarray)}
    results = target.run(case | arrays)
    expected = expect(case)
    for name, got in results.items():
        copies = [got[order == source].astype(FLOAT32) for source in range(3)]
        for extreme in (np.min, np.max):
            envelope = np.stack([extreme(of_one, axis=0) for of_one in copies]).astype(got.dtype)
            assert_accurate({name: envelope}, expected)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (7, 1), (6, 2), (32, 1)])
def test_grouped_heads(target, heads, kv_heads):
    target.check(target.case("causal+sinks", batch=1, queries=131, keys=150, heads=heads, kv_heads=kv_heads))


@on(TORCH_KERNELS)
@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("plain", "causal")])
def test_each_feature_alone(target, feature):
    target.check(target.case(feature))


@on(BRIEF)
@pytest.mark.parametrize("features", MIXES)
def test_features_mixed(target, features):
    target.check(target.case(features, head_size=128 if target.on_gpu else 24))


@on([target for target in JAX_SAMPLE if target[1] == "cpu"])
@pytest.mark.parametrize(
    "features", ["mask_rank2+bias_rank2", "scattered_segments+top_left", "bias_of_queries"]
)
def test_argument_forms(target, features):
    target.check(target.case(features))


@on(gpu_only(TORCH))
@every_bucket
def test_every_feature_in_every_bucket(target, head_size, value_size):
    target.check(target.case(EVERYTHING, heads=2, kv_heads=1, head_size=head_size, value_size=value_size))


@on(BRIEF)
def test_one_array_of_segment_ids_serves_both_sides(target):
    case = target.case("causal+segments", keys=target.shape().queries)
    target.check(case | {"segment_ids": case["segment_ids"][0]})


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("features", ["causal", "window+offsets+kv_lengths", "mask_of_blocks+segments"])
def test_rows_count_exactly_the_visible_keys(target, features):
    # One key in hundreds hides inside a 16-bit tolerance. With equal scores the LSE counts them.
    case = cases.without(target.case(features), "dout", "dlse")
    lse = target.run(case | {"q": np.zeros_like(case["q"])})["lse"]
    visible = rules_of(**cases.without(case, "v")).visible
    counts = np.broadcast_to(visible, target.shape().pairs).sum(-1).swapaxes(1, 2).astype(FLOAT32)
    assert_identical({"keys seen": np.exp(lse).round()}, {"keys seen": counts})


@on(BRIEF)
@pytest.mark.parametrize("layout", ["sbhd", "bhsd"])
def test_layouts(target, layout):
    def arrange(x):
        return x.swapaxes(0, 1) if layout == "sbhd" else x.swapaxes(1, 2)

    case = target.case("causal+q_lengths+bias_float32+dropout")
    arranged = {name: arrange(case[name]) for name in ("q", "k", "v", "dout", "dlse")}
    results = target.run(case | arranged | {"layout": layout})
    assert_accurate({name: x if name == "dbias" else arrange(x) for name, x in results.items()}, expect(case))


@on(BRIEF)
def test_without_the_lse(target):
    case = cases.without(target.case("causal"), "dlse")
    assert target.check(case, return_lse=False).keys() == {"out", "dq", "dk", "dv"}
    assert target.check(cases.without(case, "dout"), return_lse=False).keys() == {"out"}


@on([t for t in EVERY if t[2].itemsize == 2 and t[1] != "portable"])
def test_the_default_backend_is_the_fastest(target):
    case = cases.without(target.case(EVERYTHING, queries=9, keys=11), "dout", "dlse")
    with served_by(target.backend):
        target.frontend.call("attention", **case)


@on([t for t in gpu_only(EVERY) if t[2] == FLOAT32])
def test_float32_defaults_to_the_portable_backend(target):
    target.check(target.case(queries=9, keys=11), backend=None)
