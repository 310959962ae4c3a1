"""`attention_varlen` against the reference."""

import numpy as np
import pytest

from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import BUCKETS, integers, replaced
from tests.support.packed import varlen_case
from tests.support.targets import BRIEF, CPU_AND_16_BIT, TORCH_KERNELS, USUAL, gpu_only, on


def uneven(target, features, spare=5, **sizes):
    """Sequences with no queries, no keys, one token, and more queries than keys."""
    q_lengths, k_lengths = [200, 0, 37, 1, 129, 9], [260, 11, 0, 140, 65, 9]
    if not target.on_gpu:
        q_lengths[0], k_lengths[0] = 70, 75
    shape = target.shape(heads=2, kv_heads=1, **sizes)
    return varlen_case(shape, target.dtype, q_lengths, k_lengths, features, spare)


def check(target, case, expected):
    __tracebackhide__ = True
    assert_accurate(target.run(case, "attention_varlen"), expected)


@on(USUAL)
@pytest.mark.parametrize(
    "features", ["causal", "offsets+window_left+alibi_per_sequence+softcap+sinks+dropout"]
)
def test_uneven_sequences(target, features):
    check(target, *uneven(target, features))


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    "features",
    ["plain", "top_left", "window+scale", "alibi", "causal+sinks", "dropout", "causal+deterministic"],
)
def test_each_feature(target, features):
    check(target, *uneven(target, features, spare=0))


@on(gpu_only(CPU_AND_16_BIT))
@pytest.mark.parametrize("features", ["causal", "causal+dropout"])
def test_long_sequences_with_a_large_group(target, features):
    # Hopper splits such a group into parts, and adds their gradients over the padding too.
    shape = target.shape(heads=10, kv_heads=2, head_size=16)
    check(target, *varlen_case(shape, target.dtype, [600, 0, 400], [500, 40, 450], features, spare=600))


@on(gpu_only(CPU_AND_16_BIT))
@pytest.mark.parametrize(("head_size", "value_size"), [*BUCKETS[1:], (59, 33)])
def test_head_sizes(target, head_size, value_size):
    check(target, *uneven(target, "causal", head_size=head_size, value_size=value_size))


@on(TORCH_KERNELS)
@pytest.mark.parametrize("features", ["causal", "deterministic"])
def test_many_short_sequences(target, features):
    q_lengths, k_lengths = np.random.default_rng(0).integers(0, 12, (2, 1100 if target.on_gpu else 150))
    shape = target.shape(heads=2, kv_heads=1, head_size=16)
    check(target, *varlen_case(shape, target.dtype, q_lengths, k_lengths, features, spare=300))


@on(BRIEF)
def test_every_sequence_is_empty(target):
    check(target, *varlen_case(target.shape(), target.dtype, [0, 0], [0, 0], "sinks", spare=4))


@on(CPU_AND_16_BIT)
def test_no_sequences(target):
    case, expected = varlen_case(target.shape(), target.dtype, [0], [0], spare=4)
    check(target, case | {"cu_seqlens_q": integers([0]), "cu_seqlens_k": integers([0])}, expected)


@on(CPU_AND_16_BIT)
def test_hints_and_the_index_type_change_nothing(target):
    case, _ = uneven(target, "causal+deterministic")
    plain = target.run(case, "attention_varlen")
    changes = [{"max_seqlen_q": hint, "max_seqlen_k": hint} for hint in (1, 64, 10**6)]
    changes.append({name: case[name].astype(np.int64) for name in ("cu_seqlens_q", "cu_seqlens_k")})
    for change in changes:
        assert_identical(target.run(case | change, "attention_varlen"), plain)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(("features", "poison"), [("plain", np.nan), ("causal+softcap", np.inf)])
def test_a_poisoned_sequence_leaves_its_neighbours_alone(target, features, poison):
    lengths = [70, 20, 133]
    case, expected = varlen_case(target.shape(heads=2), target.dtype, lengths, lengths, features)
    middle = slice(70, 90)
    case |= {name: replaced(case[name], middle, poison) for name in ("q", "k", "v", "dout", "dlse")}
    results = target.run(case, "attention_varlen")
    assert_accurate({n: replaced(x, middle, expected[n].exact[middle]) for n, x in results.items()}, expected)
