"""`append_to_cache` writes the new tokens' slots and no other."""

import numpy as np
import pytest

from tests.support.accuracy import assert_identical
from tests.support.cases import boundaries, integers, replaced
from tests.support.dtypes import FLOAT32, normal
from tests.support.packed import shuffled_page_table
from tests.support.strides import KINDS, restrided
from tests.support.targets import JAX_SAMPLE, TORCH, on, served_by

CAPACITY = 48
# The append has one GPU kernel, which is the portable backend's.
IN_TORCH, IN_JAX = ([t for t in targets if t[1] != "hopper"] for targets in (TORCH, JAX_SAMPLE))
BRIEF = [t for t in IN_TORCH if t[2] == FLOAT32] + IN_JAX


def make(dtype, starts, counts, page_size=None, head_size=24, value_size=16):
    """`counts` is the number of new tokens, or a list of them for a packed call."""
    rng = np.random.default_rng(0)
    case, slots = {"starts": integers(starts)}, (len(starts), CAPACITY)
    if page_size:
        table, pages = shuffled_page_table(rng, [CAPACITY] * len(starts), page_size)
        case["page_table"], slots = table[:, :-1], (pages, page_size)
    tokens = (len(starts), counts)
    if isinstance(counts, list):
        case["cu_seqlens"], tokens = boundaries(counts), (sum(counts) + 2,)
    for name, size in (("k", head_size), ("v", value_size)):
        case[name] = normal(rng, (*tokens, 3, size), dtype)
        case[f"{name}_cache"] = normal(rng, (*slots, 3, size), dtype)
    return case


def appended(case, skipped=()):
    caches = {name: case[f"{name}_cache"].copy() for name in "kv"}
    for name, cache in caches.items():
        sequences = np.split(case[name], case["cu_seqlens"][1:])[:-1] if "cu_seqlens" in case else case[name]
        for b, (start, new) in enumerate(zip(case["starts"], sequences, strict=True)):
            if start >= 0 and b not in skipped:
                entry, slot = np.divmod(start + np.arange(len(new)), cache.shape[1])
                cache[case["page_table"][b, entry] if "page_table" in case else b, slot] = new
    return caches


def run(target, case):
    with served_by(target.backend):
        return dict(zip("kv", target.frontend.call("append_to_cache", **case), strict=True))


@on(IN_TORCH + IN_JAX)
@pytest.mark.parametrize("page_size", [None, 1, 3, 16])
@pytest.mark.parametrize("counts", [1, 20, [7, 3, 0, 20]], ids=["one", "several", "packed"])
def test_new_tokens_land_in_their_slots(target, page_size, counts):
    case = make(target.dtype, [0, -1, 15, CAPACITY - 20], counts, page_size)
    assert_identical(run(target, case), appended(case))


@on(IN_TORCH)
@pytest.mark.parametrize(("head_size", "value_size"), [(1, 1), (59, 256)])
def test_head_sizes(target, head_size, value_size):
    case = make(target.dtype, [3, 0], 5, 16, head_size, value_size)
    assert_identical(run(target, case), appended(case))


@on(BRIEF[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_any_strides_are_written_in_place(target, kind):
    case = make(target.dtype, [3, 0], 5, 16)
    tensors = restrided(target.frontend, case, **dict.fromkeys(("k_cache", "v_cache", "v"), kind))
    run(target, case | tensors)
    assert_identical({name: target.frontend.numpy(tensors[f"{name}_cache"]) for name in "kv"}, appended(case))


@on(BRIEF)
@pytest.mark.parametrize(
    ("page_size", "argument", "index", "value"),
    [
        (None, "starts", 1, CAPACITY - 4),
        (16, "starts", 1, 2**31 - 1),
        (16, "page_table", (1, 1), -1),
        (16, "page_table", (1, 0), 10**6),
    ],
    ids=["full_cache", "huge_start", "negative_page", "page_past_the_pool"],
)
def test_a_sequence_that_does_not_fit(target, monkeypatch, page_size, argument, index, value):
    case = make(target.dtype, [0, 14, 30], 5, page_size)
    bad = case | {argument: replaced(case[argument], index, value)}
    if target.on_gpu:
        monkeypatch.delenv("TWINATTN_CHECK", raising=False)
        assert_identical(run(target, bad), appended(case, skipped=[1]))
        monkeypatch.setenv("TWINATTN_CHECK", "1")
    caches = {name: target.frontend.array(case[name]) for name in ("k_cache", "v_cache")}
    with pytest.raises(target.frontend.invalid_index_error, match=argument):
        run(target, bad | caches)
    after = {name: target.frontend.numpy(cache) for name, cache in caches.items()}
    assert_identical(after, {name: case[name] for name in caches})
