"""`attention_with_cache` against the reference. Every unused slot and page holds NaN."""

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import BUCKETS, integers, replaced
from tests.support.packed import NO_PAGE, cache_case, shuffled_page_table
from tests.support.strides import KINDS, restrided
from tests.support.targets import BRIEF, CPU_AND_16_BIT, TORCH_KERNELS, USUAL, expect, on

LENGTHS = [300, 1, 0, 129, 64]
contiguous_and_paged = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])


def make(
    target, features="plain", lengths=LENGTHS, *, page_size=None, q_lengths=None, kv_starts=None, **sizes
):
    shape = target.shape(**({"queries": 1} | sizes))
    options = {"page_size": page_size, "q_lengths": q_lengths, "kv_starts": kv_starts}
    return cache_case(shape, target.dtype, lengths, features, **options)


def check(target, *arguments, **options):
    __tracebackhide__ = True
    case, expected = make(target, *arguments, **options)
    assert_accurate(target.run_cached(case), expected)


@on(USUAL)
@contiguous_and_paged
def test_one_new_token(target, page_size):
    check(target, page_size=page_size)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("page_size", [1, 3, 64, 100, 256])
@pytest.mark.parametrize("queries", [1, 70])
def test_page_sizes(target, page_size, queries):
    check(target, page_size=page_size, queries=queries)


@on(TORCH_KERNELS)
@contiguous_and_paged
@pytest.mark.parametrize("queries", [2, 5, 200])
def test_several_new_tokens(target, page_size, queries):
    check(target, page_size=page_size, queries=queries, heads=2, kv_heads=1)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(3, 3), (14, 2), (9, 1), (16, 1), (17, 1), (32, 1), (128, 1)]
)
@pytest.mark.parametrize("queries", [1, 3])
def test_group_sizes(target, heads, kv_heads, queries):
    check(target, "alibi+sinks", heads=heads, kv_heads=kv_heads, queries=queries, page_size=16)


@on(TORCH_KERNELS)
@contiguous_and_paged
@pytest.mark.parametrize(("head_size", "value_size"), [*BUCKETS[1:], (1, 1), (59, 33), (80, 80)])
def test_head_sizes(target, page_size, head_size, value_size):
    check(target, page_size=page_size, head_size=head_size, value_size=value_size)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(("queries", "page_size"), [(1, None), (4, 16)])
@pytest.mark.parametrize(
    "feature", ["scale", "window_left", "window_of_one", "softcap", "alibi_per_sequence", "sinks"]
)
def test_each_feature(target, feature, queries, page_size):
    check(target, feature, queries=queries, page_size=page_size)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("options", [{}, {"window": (9, 2)}, {"scale": 0.0}, {"scale": -0.2}], ids=str)
def test_without_causality(target, options):
    case = cases.without(target.case(queries=6), "dout", "dlse") | {"causal": False} | options
    case["kv_lengths"] = integers([target.shape().keys, 40])
    cached = cases.without(case, "k", "v") | {"k_cache": case["k"], "v_cache": case["v"]}
    assert_accurate(target.run_cached(cached), expect(case | {"q_offset": case["kv_lengths"] - 6}))


@on(TORCH_KERNELS)
@contiguous_and_paged
@pytest.mark.parametrize("queries", [1, 80])
def test_left_padding(target, page_size, queries):
    check(target, "alibi", page_size=page_size, queries=queries, kv_starts=[201, 0, 0, 129, 3])


@on(BRIEF)
@contiguous_and_paged
@pytest.mark.parametrize("features", ["plain", "window_left+softcap+alibi+sinks"])
def test_prefill_and_decode_in_one_call(target, page_size, features):
    check(target, features, page_size=page_size, q_lengths=[150, 1, 0, 1, 64], heads=2, kv_heads=1)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    ("features", "options"),
    [
        ("plain", {}),
        ("sinks", {"page_size": 16, "queries": 3}),
        ("window_left+softcap", {"page_size": 256, "kv_starts": [0, 0, 2000, 0]}),
        ("alibi", {"page_size": 16, "q_lengths": [1, 5, 2, 0]}),
    ],
    ids=["contiguous", "paged", "windowed", "packed"],
)
def test_long_uneven_caches(target, features, options):
    lengths = [9001, 17, 2500, 0] if target.on_gpu else [4100, 17, 2500, 0]
    case, expected = make(target, features, lengths, kv_heads=1, **options)
    results = target.run_cached(case)
    assert_accurate(results, expected)
    assert_identical(target.run_cached(case), results)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (5, 1), (16, 1), (67, 1), (16, 8)])
def test_caches_in_few_and_many_splits(target, heads, kv_heads):
    lengths = [65, 129, 193, 257, 321, 1100, 2200]
    check(target, "sinks", lengths, heads=heads, kv_heads=kv_heads, head_size=24, value_size=136)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("q_lengths", [[1, 1, 0, 1, 0], [3, 0, 0, 0, 0]], ids=str)
def test_packed_decoding(target, q_lengths):
    check(target, "alibi", page_size=16, q_lengths=q_lengths, heads=14, kv_heads=2)


@on(TORCH_KERNELS)
@pytest.mark.parametrize("sign", [1, -1], ids=["positive", "negative"])
def test_huge_equal_logits_weigh_equally(target, sign):
    case = cases.without(target.case(queries=1, keys=700), "dout", "dlse")
    q, k = np.zeros_like(case["q"]), np.zeros_like(case["k"])
    options = {"kv_lengths": integers([700, 23]), "scale": 1.0}
    huge = {"q": replaced(q, (..., 0), 30720), "k_cache": replaced(k, (..., 0), 28672 * sign)}
    results = target.run_cached(options | huge | {"v_cache": case["v"]})
    assert_accurate({"out": results["out"]}, expect(options | {"q": q, "k": k, "v": case["v"]}))


@on(TORCH_KERNELS)
def test_a_split_window_counts_each_key_once(target):
    # Later tiles of query rows start their window off the grid on which the keys are split.
    case = cases.make(target.shape(batch=1, queries=40, keys=1500, heads=4, kv_heads=1), target.dtype)
    q, k, v = np.abs(case["q"]), -np.abs(case["k"]), case["v"]
    options = {"q": q, "window": (700, 0), "kv_lengths": integers([1500])}
    results = target.run_cached(options | {"k_cache": k, "v_cache": v})
    assert_accurate(results, expect(options | {"k": k, "v": v}))


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("features", ["plain", "softcap"])
def test_a_prefill_that_fills_the_gpu(target, features):
    starts = [0, 0, 0, 70] if features == "plain" else None
    check(target, features, [300, 0, 130, 250], queries=130, heads=16, kv_starts=starts)


@on(TORCH_KERNELS)
def test_one_long_cache(target):
    check(target, lengths=[20_000], kv_heads=1, head_size=128 if target.on_gpu else 16)


@on(TORCH_KERNELS)
@contiguous_and_paged
def test_many_sequences(target, page_size):
    lengths = np.random.default_rng(0).integers(0, 150, 400 if target.on_gpu else 40)
    check(target, lengths=lengths, page_size=page_size, head_size=16)


@on(CPU_AND_16_BIT)
def test_more_than_65535_sequences(target):
    check(target, lengths=np.arange(66_000) % 3, heads=1, kv_heads=1, head_size=8)


@on(TORCH_KERNELS)
@contiguous_and_paged
def test_every_slot_is_idle(target, page_size):
    check(target, lengths=[0, 0], page_size=page_size)


@on(TORCH_KERNELS)
def test_sequences_share_pages(target):
    case = cases.without(target.case(batch=3, queries=2, keys=160), "dout", "dlse")
    table = integers([range(10), [0, 1, 2, *range(13, 20)], [0, 1, 2, 3, 4, 4, 4, 13, 28, 29]])
    pools = {f"{name}_cache": case[name].reshape(30, 16, *case[name].shape[2:]) for name in "kv"}
    case |= {name: pools[f"{name}_cache"][table].reshape(case[name].shape) for name in "kv"}
    case |= {"kv_lengths": integers([160, 77, 150]), "causal": True}
    results = target.run_cached(
        cases.without(case, "k", "v") | pools | {"page_table": table.astype(np.int64)}
    )
    assert_accurate(results, expect(case | {"q_offset": case["kv_lengths"] - 2}))


@on(TORCH_KERNELS)
def test_pages_behind_a_window_may_be_freed(target):
    case, expected = make(target, "window_left", page_size=16)
    oldest = case["kv_lengths"] - 1 - case["window"][0]
    freed = cases.within(oldest // 16, case["page_table"].shape[1])
    assert freed.any()
    for name in ("k_cache", "v_cache"):
        case[name][case["page_table"][freed]] = np.nan
    case["page_table"][freed] = NO_PAGE
    assert_accurate(target.run_cached(case), expected)


@on(TORCH_KERNELS)
@contiguous_and_paged
@pytest.mark.parametrize("kind", KINDS[1:])
def test_strided_caches(target, page_size, kind):
    case, expected = make(target, page_size=page_size, queries=2)
    names = ["q", "k_cache", "v_cache"] + ["page_table"] * bool(page_size)
    assert_accurate(
        target.run_cached(case | restrided(target.frontend, case, **dict.fromkeys(names, kind))), expected
    )


@on(BRIEF)
@pytest.mark.parametrize("page_size", [None, 3], ids=["contiguous", "paged"])
def test_generation_equals_one_causal_pass(target, page_size):
    api, tokens, prompt = target.frontend.api, 13, 9
    case = cases.without(target.case("causal+sinks", queries=tokens, keys=tokens), "dout", "dlse")
    table, pages = shuffled_page_table(np.random.default_rng(0), [tokens] * 2, page_size or 1)
    cache = np.full(
        ((pages, page_size) if page_size else (2, tokens)) + case["k"].shape[2:], np.nan, target.dtype
    )

    def generate(q, k, v, k_cache, v_cache, lengths, page_table, **options):
        steps = []
        for new in [slice(0, prompt), *(slice(t, t + 1) for t in range(prompt, tokens))]:
            k_cache, v_cache = api.append_to_cache(
                k_cache, v_cache, k[:, new], v[:, new], lengths, page_table=page_table
            )
            lengths = lengths + (new.stop - new.start)
            steps.append(
                api.attention_with_cache(
                    q[:, new], k_cache, v_cache, lengths, page_table=page_table, **options
                )
            )
        return [target.frontend.xp.concatenate(results, axis=1) for results in zip(*steps, strict=True)]

    state = {"k_cache": cache, "v_cache": cache, "lengths": integers([0, 0]), "backend": target.backend}
    state |= {"page_table": table if page_size else None, "return_lse": True}
    out, lse = target.frontend.call(generate, **case, **state)
    assert_accurate({"out": out, "lse": lse}, expect(case))
