"""Caches whose values are the first features of their keys. Every unused slot holds NaN."""

import numpy as np
import pytest

from tests.conformance.test_cache import contiguous_and_paged
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import replaced
from tests.support.packed import NO_PAGE, cache_case
from tests.support.refusals import check_refusal
from tests.support.replay import check_replays
from tests.support.served import serving
from tests.support.strides import restrided
from tests.support.targets import BRIEF, CPU_AND_16_BIT, TORCH_KERNELS, USUAL, gpu_only, on

LENGTHS = [200, 1, 0, 65]


def latent(targets, head_size=576):
    return serving(targets, head_size=head_size)


def make(target, features="plain", lengths=LENGTHS, *, page_size=64, options=None, **sizes):
    shape = target.shape(queries=1, heads=16, kv_heads=1, head_size=576, value_size=512)._replace(**sizes)
    return cache_case(
        shape, target.dtype, lengths, features, page_size=page_size, latent=True, **(options or {})
    )


def check(target, *arguments, **options):
    __tracebackhide__ = True
    case, expected = make(target, *arguments, **options)
    assert_accurate(target.run_cached(case), expected)


@on(latent(USUAL))
@pytest.mark.parametrize("page_size", [None, 64], ids=["contiguous", "paged"])
def test_one_new_token(target, page_size):
    check(target, page_size=page_size)


@on(latent(TORCH_KERNELS))
@pytest.mark.parametrize(("heads", "queries"), [(128, 1), (64, 2), (16, 5), (20, 1), (2, 70)])
def test_heads_and_new_tokens(target, heads, queries):
    check(target, lengths=[131, 3], heads=heads, queries=queries)


@on(latent(TORCH_KERNELS))
@pytest.mark.parametrize("page_size", [1, 16, 100, 256])
def test_page_sizes(target, page_size):
    check(target, lengths=[270, 17], page_size=page_size, queries=2)


@on(latent(TORCH_KERNELS, 192))
@contiguous_and_paged
@pytest.mark.parametrize(("head_size", "value_size"), [(64, None), (192, 128), (59, 33), (40, 1)])
def test_narrow_heads(target, page_size, head_size, value_size):
    sizes = {"head_size": head_size, "value_size": value_size, "heads": 4, "kv_heads": 2}
    check(target, page_size=page_size, queries=3 if page_size else 70, **sizes)


@on(latent(TORCH_KERNELS))
@pytest.mark.parametrize(("head_size", "value_size"), [(512, None), (320, 256), (576, None), (555, 523)])
def test_other_wide_heads(target, head_size, value_size):
    check(target, head_size=head_size, value_size=value_size)


@on(latent(TORCH_KERNELS, 1024))
def test_the_largest_head(target):
    check(target, head_size=1024, value_size=1000, heads=4)


@on(latent(TORCH_KERNELS))
@pytest.mark.parametrize("features", ["scale+sinks", "window_left+softcap", "alibi"])
def test_keywords(target, features):
    check(target, features, queries=2, options={"kv_starts": [70, 0, 0, 3]})


@on(latent(BRIEF))
def test_prefill_and_decode_in_one_call(target):
    check(target, heads=4, options={"q_lengths": [37, 1, 0, 2]})


@on(latent(TORCH_KERNELS))
def test_a_long_cache_beside_a_short_one(target):
    case, expected = make(target, "sinks", [2100, 9])
    results = target.run_cached(case)
    assert_accurate(results, expected)
    assert_identical(target.run_cached(case), results)


@on(latent(gpu_only(TORCH_KERNELS)))
@pytest.mark.parametrize(("batch", "length"), [(1, 4100), (8, 1100)])
def test_equal_lengths_in_many_splits(target, batch, length):
    check(target, "sinks", [length] * batch, heads=5)


@on(latent(gpu_only(TORCH_KERNELS)))
@pytest.mark.parametrize(
    "lengths", [[0] + [70, 64, 65] * 86, [330] + [9, 70] * 70], ids=["whole_sequences", "equal_shares"]
)
def test_more_sequences_than_blocks(target, lengths):
    check(target, lengths=lengths, heads=2)


@on(latent(gpu_only(TORCH_KERNELS)))
@pytest.mark.parametrize(("heads", "queries"), [(128, 2), (64, 3)])
def test_several_tiles_of_rows_in_a_window(target, heads, queries):
    check(target, "window_left", [400, 390], heads=heads, queries=queries)


@on(latent(gpu_only(CPU_AND_16_BIT)))
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_splits_keep_the_range_of_bfloat16(target, factor):
    case, expected = make(target, lengths=[700, 9])
    q, cache = (case[name].astype(np.float32) for name in ("q", "k_cache"))
    scaled = {"q": (q / factor).astype(target.dtype), "k_cache": (cache * factor).astype(target.dtype)}
    out = target.run_cached(case | scaled)["out"].astype(np.float32) / factor
    assert_accurate({"out": out.astype(target.dtype)}, {"out": expected["out"]})


@on(latent(TORCH_KERNELS))
@pytest.mark.parametrize("kind", ["sliced", "odd_offset"])
def test_strides(target, kind):
    case, expected = make(target)
    assert_accurate(
        target.run_cached(case | restrided(target.frontend, case, q=kind, k_cache=kind)), expected
    )


@on(latent(TORCH_KERNELS))
def test_nan_in_the_last_features_reaches_only_the_rows_that_see_it(target):
    case, expected = make(target, page_size=None)
    results = target.run_cached(case | {"k_cache": replaced(case["k_cache"], (0, 77, 0, 575), np.nan)})
    assert np.isnan(results["out"][0].astype(np.float32)).all()
    assert_accurate({"out": results["out"][1:]}, {"out": expected["out"].map(lambda x: x[1:])})


@on(latent(CPU_AND_16_BIT))
@pytest.mark.parametrize(
    ("argument", "index", "value"),
    [("page_table", (0, 2), NO_PAGE), ("kv_lengths", 0, -1)],
    ids=["page", "length"],
)
def test_an_invalid_index(target, argument, index, value):
    case, expected = make(target)
    bad = case | {argument: replaced(case[argument], index, value)}
    check_refusal(target, "attention_with_cache", bad, expected, argument, spoiled=0, sound=slice(1, None))


@on(latent(gpu_only(CPU_AND_16_BIT)))
def test_graph_replay(target):
    steps = [make(target, lengths=np.roll(LENGTHS, step), options={"seed": step}) for step in range(3)]
    check_replays(target, "attention_with_cache", steps)


@pytest.mark.parametrize("value_size", [0, 25])
def test_a_value_size_outside_the_keys_is_refused(frontend, value_size):
    q, cache = np.ones((1, 1, 2, 24), np.float32), np.ones((1, 4, 1, 24), np.float32)
    case = {"q": q, "k_cache": cache, "v_cache": None, "kv_lengths": np.int32([4])}
    with pytest.raises(ValueError, match=f"attention_with_cache.*value_size.*{value_size}"):
        frontend.call("attention_with_cache", **case, value_size=value_size)
