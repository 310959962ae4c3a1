"""Each schedule of the GPU backends, on the shapes that call for it and on the values that break kernels.

The shapes lie far inside the plans' thresholds, for an emulated GPU of 4 multiprocessors as for a real one.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.conformance import test_numbers as numbers
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import EVERYTHING, Shape, boundaries, integers, replaced, without
from tests.support.dtypes import BFLOAT16, FLOAT16
from tests.support.packed import NO_PAGE, cache_case, varlen_case
from tests.support.schedules import scheduled
from tests.support.targets import CPU_AND_16_BIT, JAX_SAMPLE, TORCH_KERNELS, expect, gpu_only, on, select

ON_GPUS = gpu_only(CPU_AND_16_BIT)
ON_HOPPER = select("torch", ["hopper"], [BFLOAT16])
ON_HOPPER_IN_BOTH_TYPES = select("torch", ["hopper"], [BFLOAT16, FLOAT16])

# A shape of each kind, and the schedules that it must get.
KINDS = {
    "one_query": (Shape(2, 1, 2701, 4, 1, 64), {"hopper": "decode", "portable": "grouped_rows split_kv"}),
    "few_queries": (Shape(2, 9, 2701, 3, 1, 32), {"hopper": "decode", "portable": "grouped_rows split_kv"}),
    "split": (Shape(1, 70, 4101, 1, 1, 64), {"both": "tiles split_kv"}),
    "short": (Shape(5, 49, 49, 4, 2, 32), {"both": "-split_kv", "hopper": "short_keys"}),
    "few_keys": (Shape(2, 300, 13, 2, 1, 64), {"both": "-split_kv", "hopper": "short_keys"}),
    "small": (Shape(2, 57, 109, 2, 1, 64), {"hopper": "short_keys -many_passes"}),
}

FEATURES = [
    "plain",
    "causal+sinks",
    "kv_lengths+q_lengths",
    "window+scale",
    "offsets+alibi_per_sequence",
    "mask",
    "mask_of_keys+deterministic",
    "mask_of_blocks+segments",
    "mask_of_queries+softcap",
    "bias",
    "bias_of_keys",
    "bias_of_queries+sinks",
    "dropout",
    EVERYTHING,
]

PITFALLS = {
    "additive_mask": lambda t: numbers.test_an_additive_mask_across_whole_rows(t, "minus_1e9"),
    "lowest_bias": lambda t: numbers.test_an_additive_mask_across_whole_rows(t, "float32_min"),
    "large_logits": lambda t: numbers.test_large_logits(t, 1, "causal"),
    "low_logits": lambda t: numbers.test_large_logits(t, -1, "mask"),
    "huge_equal_logits": lambda t: numbers.test_huge_equal_logits_weigh_equally(t, -1),
    "one_hot": lambda t: numbers.test_one_hot_rows(t, "plain"),
    "zero_scale": lambda t: numbers.test_zero_and_negative_scales(t, 0.0, "causal+kv_lengths"),
    "negative_scale": lambda t: numbers.test_zero_and_negative_scales(t, -0.2, "causal+kv_lengths"),
    "nan_past_lengths": lambda t: numbers.test_nothing_past_a_length_matters(t, "plain", np.nan),
    "nan_in_padded_bias": lambda t: numbers.test_nothing_past_a_length_matters(t, "bias+dropout", np.nan),
    "nan_key_in_mask": lambda t: numbers.test_a_nan_key_reaches_exactly_the_rows_that_see_it(t, "mask"),
    "nan_key_in_bias": lambda t: numbers.test_a_nan_key_reaches_exactly_the_rows_that_see_it(t, "bias"),
    "nan_query": numbers.test_a_nan_query_spoils_its_own_row,
    "nan_value": numbers.test_a_nan_value_spoils_its_own_feature,
}

every_kind = pytest.mark.parametrize("kind", KINDS)
between_buckets = pytest.mark.parametrize("head_size", [16, 32, 72, 80, 96, 160, 192, 224])


def of_kind(target, kind):
    """The target with the kind's shape as its usual one, and the check of the schedule."""
    shape, schedules = KINDS[kind]
    if not target.on_gpu:
        shape = shape._replace(keys=min(shape.keys, 601), head_size=16)
    return replace(target, usual_shape=shape), scheduled(target, **schedules)


def many(target, count):
    """Fewer where the host's processor does the work, as a backend or as an emulator."""
    return count if target.frontend.device != "cpu" else count // 16


def assert_accurate_except(results, expected, spoiled):
    """The rows at `spoiled` must be NaN in the output, and may be anything in the other results."""
    __tracebackhide__ = True
    assert np.isnan(results["out"][spoiled].astype(np.float32)).all(), "a visible NaN was lost"
    others = {name: replaced(x, spoiled, expected[name].exact[spoiled]) for name, x in results.items()}
    assert_accurate(others, expected)


@on(CPU_AND_16_BIT)
@every_kind
@pytest.mark.parametrize("features", FEATURES, ids=[*FEATURES[:-1], "everything"])
def test_features(target, kind, features):
    target, schedule = of_kind(target, kind)
    # A narrow window leaves too few keys to split.
    with scheduled(target) if "window" in features else schedule:
        target.check(target.case(features))


@on([*gpu_only(TORCH_KERNELS), *JAX_SAMPLE])
@every_kind
def test_other_types_and_jax(target, kind):
    target, schedule = of_kind(target, kind)
    with schedule:
        target.check(target.case("causal+kv_lengths+bias_float32+sinks"))


@on(CPU_AND_16_BIT)
@every_kind
@pytest.mark.parametrize("pitfall", PITFALLS)
def test_pitfalls(target, kind, pitfall):
    PITFALLS[pitfall](of_kind(target, kind)[0])


@on(CPU_AND_16_BIT)
@every_kind
@pytest.mark.parametrize("sinks", ["plain", "sinks"])
@pytest.mark.parametrize("way", ["mask", "bias"])
def test_rows_that_see_no_key_or_only_the_last(target, kind, way, sinks):
    target, schedule = of_kind(target, kind)
    b, h, i, j = np.indices(target.shape().pairs, sparse=True)
    visible = (j >= j.max() - 2) & ((b + h + i) % 2 == 0)
    hiding = visible if way == "mask" else np.where(visible, 0, -np.inf).astype(target.dtype)
    with schedule:
        target.check(target.case(sinks) | {way: hiding})


@on(ON_GPUS)
@every_kind
def test_deterministic_results_repeat(target, kind):
    target, _ = of_kind(target, kind)
    case = target.case("bias_of_keys+sinks+deterministic")
    assert_identical(target.run(case), target.run(case))


@on(ON_GPUS)
@every_kind
def test_an_invalid_length_spoils_only_its_sequence(target, kind, monkeypatch):
    monkeypatch.delenv("TWINATTN_CHECK", raising=False)
    target, _ = of_kind(target, kind)
    case = target.case("kv_lengths", batch=2)
    results = target.run(case | {"kv_lengths": replaced(case["kv_lengths"], 0, 10**6)})
    assert_accurate_except(results, expect(case), 0)


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize(
    ("queries", "heads", "kv_heads"), [(20, 7, 1), (20, 26, 2), (136, 3, 1), (1, 130, 1)]
)
@pytest.mark.parametrize("features", ["plain", "causal+sinks+q_lengths", "mask+bias+alibi+dropout"])
def test_grouped_rows(target, queries, heads, kv_heads, features):
    case = target.case(features, queries=queries, keys=150, heads=heads, kv_heads=kv_heads, head_size=32)
    general = "mask" in features
    with scheduled(
        target,
        hopper="grouped_rows" if queries == 20 and not general else "",
        portable="grouped_rows" if queries < 64 else "",
    ):
        target.check(case)


@on(ON_GPUS)
@pytest.mark.parametrize("features", ["plain", "causal+mask_of_blocks+deterministic"])
def test_the_backward_pass_groups_rows_too(target, features):
    frontend, case = target.frontend, target.case(features, batch=1, queries=11, keys=200, heads=14)
    tensors = {name: frontend.array(x) for name, x in without(case, "dout", "dlse").items()}
    inputs = [tensors[name].requires_grad_() for name in "qkv"]
    results = frontend.api.attention(**tensors, return_lse=True, backend=target.backend)
    with scheduled(target, portable="grouped_rows"):
        gradients = frontend.xp.autograd.grad(results, inputs, frontend.array([case["dout"], case["dlse"]]))
    assert_accurate(dict(zip(("dq", "dk", "dv"), map(frontend.numpy, gradients), strict=True)), expect(case))


@on(ON_GPUS)
@pytest.mark.parametrize("features", ["plain", "causal+sinks+kv_lengths"])
@pytest.mark.parametrize("head_size", [64, 104])
def test_grouped_rows_with_split_keys(target, features, head_size):
    case = target.case(features, batch=1, queries=9, keys=5003, heads=7, kv_heads=1, head_size=head_size)
    with scheduled(target, "grouped_rows split_kv", hopper="tiles"):
        target.check(case)


@on(ON_HOPPER)
@pytest.mark.parametrize(
    ("queries", "group", "head_size", "features"),
    [
        (9, 13, 136, "plain"),
        (11, 11, 128, "causal+sinks+scale"),
        (9, 13, 256, "window_left+softcap"),
        (3, 37, 200, "causal+q_lengths+kv_lengths"),
        (5, 71, 160, "causal"),
    ],
)
def test_groups_that_fill_their_tiles_exactly(target, queries, group, head_size, features):
    sizes = {"queries": queries, "keys": 300, "heads": 2 * group, "kv_heads": 2, "head_size": head_size}
    case = target.case(features, batch=many(target, 66), **sizes)
    with scheduled(target, "exact_rows"):
        target.check(case)


@on(ON_HOPPER_IN_BOTH_TYPES)
@pytest.mark.parametrize(
    ("shape", "value_size", "features", "splits"),
    [
        (Shape(3, 1, 49, 14, 2, 8), 8, "plain", "-split_kv"),
        (Shape(1, 9, 1301, 3, 1, 24), 32, "causal+sinks", ""),
        (Shape(2, 3, 517, 10, 2, 56), 40, "window+softcap", ""),
        (Shape(1, 1, 4001, 1, 1, 104), 128, "sinks+scale", "split_kv"),
        (Shape(1, 16, 300, 1, 1, 72), 72, "negative_offset", ""),
        (Shape(9, 2, 83, 3, 3, 232), 16, "top_left", "-split_kv"),
        (Shape(1, 1, 2500, 12, 1, 32), 256, "causal", "split_kv"),
        (Shape(3, 1, 500, 8, 2, 128), 128, "mask_of_keys", ""),
        (Shape(2, 5, 1301, 3, 1, 24), 32, "mask_of_keys+causal+sinks", ""),
        (Shape(2, 3, 517, 10, 2, 56), 40, "mask_of_keys+window+softcap", ""),
        (Shape(2, 1, 2500, 4, 1, 200), 256, "mask_of_keys", "split_kv"),
    ],
)
def test_few_rows_whose_warps_read_their_own_keys(target, shape, value_size, features, splits):
    case = replace(target, usual_shape=shape).case(features, value_size=value_size)
    with scheduled(target, f"warp_decode {splits}"):
        target.check(case)


@on(ON_HOPPER_IN_BOTH_TYPES)
@pytest.mark.parametrize(
    ("shape", "value_size", "features"),
    [
        (Shape(1, 1, 520, 32, 8, 128), 128, "plain"),
        (Shape(1, 1, 777, 1, 1, 104), 8, "sinks+scale"),
        (Shape(2, 4, 1001, 4, 1, 56), 40, "causal+softcap+mask_of_keys"),
        (Shape(1, 9, 1999, 3, 1, 32), 24, "top_left"),
        (Shape(1, 13, 400, 2, 2, 256), 256, "causal+sinks"),
    ],
)
def test_splits_that_a_cluster_joins(target, shape, value_size, features):
    if target.frontend.device == "cpu":
        pytest.skip("the emulator has no clusters")
    case = replace(target, usual_shape=shape).case(features, value_size=value_size)
    with scheduled(target, "warp_decode joined_splits"):
        target.check(case)


@on(ON_HOPPER)
@pytest.mark.parametrize("keys", [300, 2100])
def test_a_step_whose_padding_fills_whole_tiles_and_sequences(target, keys):
    case = numbers.forward_only(replace(target, usual_shape=Shape(3, 1, keys, 4, 1, 64)).case())
    kept = np.arange(keys) >= np.array([[0], [keys - 3], [keys]])
    with scheduled(target, "warp_decode"):
        target.check(case | {"mask": kept[:, None, None]}, k=replaced(case["k"], ~kept, np.nan))


@on(ON_GPUS)
@pytest.mark.parametrize("queries", [9, 70])
def test_strides_do_not_change_the_bits(target, queries):
    torch = pytest.importorskip("torch")
    twinattn = pytest.importorskip("twinattn.torch")
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "device": target.frontend.device}
    q = torch.randn(1, queries, 1, 64, **options).expand(-1, -1, 8, -1)
    k, v = torch.randn(2, 1, 2100, 1, 72, **options)[..., :64]
    odd = torch.empty(q.numel() + 1, **options)[1:].view(q.shape).copy_(q)
    lengths = torch.tensor([2100], device=q.device)
    for attend, more in ((twinattn.attention, ()), (twinattn.attention_with_cache, (lengths,))):
        expected = attend(q.contiguous(), k.contiguous(), v.contiguous(), *more, backend=target.backend)
        for strided in (q, odd):
            assert torch.equal(attend(strided, k, v, *more, backend=target.backend), expected)


@on(ON_GPUS)
@pytest.mark.parametrize("queries", [1, 9])
def test_a_masks_strides_do_not_change_the_bits(target, queries):
    torch = pytest.importorskip("torch")
    twinattn = pytest.importorskip("twinattn.torch")
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "device": target.frontend.device, "requires_grad": True}
    q, k, v = (torch.randn(2, *sizes, 64, **options) for sizes in [(queries, 16), (2100, 1), (2100, 1)])
    mask = (torch.rand(2, 1, 1, 2100, device=q.device) < 0.7).expand(-1, 16, queries, -1)

    def results(mask):
        attend = partial(twinattn.attention, q, k, v, mask=mask, backend=target.backend)
        return attend(), *torch.autograd.grad(attend(deterministic=True), (q, k, v), q)

    assert all(map(torch.equal, results(mask), results(mask.contiguous())))


@on(ON_GPUS)
@pytest.mark.parametrize(("features", "head_size"), [("plain", 72), ("causal", 136), ("mask_of_keys", 64)])
def test_many_tiles_on_keys_that_stay_in_shared_memory(target, features, head_size):
    sizes = {"queries": 200, "keys": 200, "head_size": head_size}
    target.check(target.case(features, batch=max(many(target, 37), 3), heads=4, kv_heads=2, **sizes))


@on(ON_HOPPER)
@pytest.mark.parametrize(("features", "schedule"), [("causal", "one_pass"), ("mask_of_keys", "many_passes")])
def test_a_small_call_on_few_tiles_of_keys(target, features, schedule):
    with scheduled(target, schedule):
        target.check(target.case(features, queries=118, keys=149, head_size=80))


@on(ON_HOPPER)
def test_one_slab_of_wide_queries_to_each_block(target):
    sizes = {"queries": 11, "keys": 230, "heads": 8, "kv_heads": 2, "head_size": 184}
    with scheduled(target, "tiles"):
        target.check(target.case("causal", batch=many(target, 150), **sizes))


@on(ON_GPUS)
def test_packed_queries_on_few_keys_share_their_gradients_work(target):
    shape = target.shape(heads=1, kv_heads=1)
    case, expected = varlen_case(shape, target.dtype, [4100], [77], "plain", spare=5)
    with scheduled(target, hopper="gradient_parts"):
        assert_accurate(target.run(case, "attention_varlen"), expected)


@on(ON_GPUS)
@pytest.mark.parametrize("features", ["causal", "window_left+alibi+sinks+dropout"])
def test_few_packed_queries_on_many_keys(target, features):
    shape = target.shape(heads=3, kv_heads=1)
    case, expected = varlen_case(shape, target.dtype, [1, 0, 5], [3001, 40, 2200], features, spare=2)
    with scheduled(target, portable="grouped_rows split_kv"):
        assert_accurate(target.run(case, "attention_varlen"), expected)


@on(CPU_AND_16_BIT)
@between_buckets
@pytest.mark.parametrize(
    ("queries", "keys", "features"),
    [(200, 260, "plain"), (200, 260, "causal"), (140, 150, "bias"), (33, 33, "causal"), (2, 700, "plain")],
)
def test_head_sizes(target, head_size, queries, keys, features):
    sizes = {"queries": queries, "keys": keys, "head_size": head_size}
    target.check(target.case(features, batch=1, heads=2, kv_heads=1, **sizes))


@on(ON_GPUS)
@between_buckets
@pytest.mark.parametrize("queries", [1, 140])
def test_head_sizes_in_a_cache(target, head_size, queries):
    shape = target.shape(queries=queries, heads=2, kv_heads=1, head_size=head_size)
    case, expected = cache_case(shape, target.dtype, [333, 140], page_size=16)
    assert_accurate(target.run_cached(case), expected)


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize(("tokens", "features"), [(4, "plain"), (16, "causal"), (9, "q_lengths+kv_lengths")])
def test_thousands_of_short_sequences_with_one_of_nan(target, tokens, features):
    sizes = {"queries": tokens, "keys": tokens, "heads": 2, "kv_heads": 2, "head_size": 16}
    case = target.case(features, batch=many(target, 2003), **sizes)
    if "q_lengths" in case:
        case["q_lengths"][77] = tokens
    poisoned = {name: replaced(case[name], 77, np.nan) for name in ("q", "k", "v", "dout", "dlse")}
    with scheduled(target, hopper="short_keys"):
        assert_accurate_except(target.run(case | poisoned), expect(case), 77)


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("features", ["plain", "causal+alibi+dropout"])
def test_thousands_of_packed_short_sequences_with_one_of_nan(target, features):
    lengths = replaced(np.random.default_rng(0).integers(0, 13, many(target, 3001)), 77, 5)
    shape = target.shape(heads=2, kv_heads=1, head_size=16)
    case, expected = varlen_case(shape, target.dtype, lengths, lengths, features, spare=70)
    spoiled = slice(*boundaries(lengths)[77:79])
    case |= {name: replaced(case[name], spoiled, np.nan) for name in ("q", "k", "v", "dout", "dlse")}
    with scheduled(target, hopper="short_keys", portable="many_passes"):
        assert_accurate_except(target.run(case, "attention_varlen"), expected, spoiled)


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("features", ["causal", "deterministic", "window+softcap+sinks"])
@pytest.mark.parametrize("spare", [3, 2000])
def test_508_empty_sequences(target, features, spare):
    q_lengths, k_lengths = [200, 64, 65, 3, 130], [260, 65, 64, 140, 7]
    shape = target.shape(heads=2, kv_heads=1)
    case, expected = varlen_case(shape, target.dtype, q_lengths, k_lengths, features, spare)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        case[name] = np.repeat(case[name], [9, 1, 101, 1, 1, 401])
    with scheduled(target, "tiles", hopper="short_keys"):
        assert_accurate(target.run(case, "attention_varlen"), expected)


@on(ON_GPUS)
@pytest.mark.parametrize("features", ["plain", "deterministic"])
def test_a_step_on_sequences_of_4_tokens_takes_8_times_q_at_most(target, features):
    frontend, sequences = target.frontend, many(target, 4096)
    shape = Shape(1, 4, 4, 2, 2, 128) if frontend.device == "cpu" else Shape(1, 4, 4, 16, 16, 128)
    one, expected = varlen_case(shape, target.dtype, [4], [4], features)
    case = one | {name: np.concatenate([one[name]] * sequences) for name in ("q", "k", "v", "dout", "dlse")}
    case |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), boundaries([4] * sequences))
    before = frontend.allocated_bytes
    results = target.run(case, "attention_varlen")
    # The output and the three gradients are four of them.
    assert 4 <= (frontend.allocated_bytes - before) / case["q"].nbytes <= 8
    assert_accurate({name: x[-4:] for name, x in results.items()}, expected)


@on([*CPU_AND_16_BIT, *gpu_only(JAX_SAMPLE)])
@pytest.mark.parametrize(
    ("tokens", "features"),
    [
        (49, "bias_float32"),
        (16, "bias_rank2+causal+q_lengths+kv_lengths"),
        (72, "bias_rank2"),
        (67, "bias_float32+mask_of_keys+softcap+dropout"),
        (67, "bias_of_queries+sinks"),
    ],
)
def test_a_bias_shared_by_a_large_batch(target, tokens, features):
    sizes = {"queries": tokens, "keys": tokens, "heads": 2, "kv_heads": 2, "head_size": 16}
    case = target.case(features, batch=max(many(target, 203), 19), **sizes)
    with scheduled(target, "bias_parts"):
        first = target.check(case)
    assert_identical({"dbias": target.run(case)["dbias"]}, {"dbias": first["dbias"]})


@on(ON_GPUS)
@pytest.mark.parametrize("axes", ["", "h", "q", "k"], ids=lambda axes: axes or "none")
def test_a_small_bias_over_one_long_sequence(target, axes):
    case = target.case("causal+bias", batch=1, queries=300, keys=330, heads=3, kv_heads=1, head_size=16)
    kept = tuple(slice(None if axis in axes else 1) for axis in "bhqk")
    with scheduled(target, portable="bias_parts"):
        target.check(case | {"bias": case["bias"][kept]})


@on(ON_GPUS)
@pytest.mark.parametrize(
    ("features", "head_size"), [("plain", 64), ("deterministic", 128), ("causal+dropout", 192)]
)
@pytest.mark.parametrize(("queries", "keys"), [(2100, 130), (70, 2100)])
def test_gradients_with_few_tiles_on_one_side(target, queries, keys, features, head_size):
    sizes = {"queries": queries, "keys": keys, "head_size": head_size}
    case = target.case(features, batch=1, heads=1, kv_heads=1, **sizes)
    with scheduled(target, portable="many_passes" if "deterministic" in features else "one_pass"):
        target.check(case)


@on(select("torch", ["hopper"], [FLOAT16]))
@pytest.mark.parametrize(("keys", "head_size"), [(1, 16), (13, 16), (100, 136), (13, 264)])
def test_parts_of_a_gradient_that_cancel(target, keys, head_size):
    """With one key, a part is also too large for float16."""
    case = target.case(batch=1, queries=2048, keys=keys, heads=1, kv_heads=1, head_size=head_size)
    signs = np.repeat([1, -1], 1024).reshape(-1, 1, 1)
    dout = 3000 * (signs + case["dout"] / 64)
    changes = {"dout": dout, "q": case["q"] / 16, "v": case["v"] / 64}
    with scheduled(target, "gradient_parts"):
        target.check(case | {name: x.astype(target.dtype) for name, x in changes.items()})


@on(ON_HOPPER)
@pytest.mark.parametrize(
    ("features", "head_size", "value_size"),
    [("plain", 200, 200), ("window", 192, 128), ("negative_offset+bias_of_keys+softcap+dropout", 136, 256)],
)
def test_ds_stored_for_some_heads_at_a_time(target, features, head_size, value_size):
    """The first call needs several slices. In the last, most keys and half of the queries see nothing."""
    sizes = {"queries": 100, "keys": 530, "head_size": head_size, "value_size": value_size}
    case = target.case(features, batch=max(many(target, 23), 2), heads=6, kv_heads=3, **sizes)
    with scheduled(target, "stored_ds"):
        target.check(case)


@on(ON_HOPPER)
@pytest.mark.parametrize(
    ("features", "head_size", "queries", "keys"),
    [
        ("plain", 24, 130, 390),
        ("top_left+sinks", 72, 130, 390),
        ("plain", 128, 130, 650),
        ("causal", 40, 130, 1540),
        ("plain", 80, 127, 520),
        ("causal", 128, 190, 650),
    ],
)
def test_dq_cleared_and_rounded_by_the_main_loop(target, features, head_size, queries, keys):
    """On the most keys it is cleared at once, and otherwise as its items begin."""
    sizes = {"queries": queries, "keys": keys, "heads": 4, "kv_heads": 2, "head_size": head_size}
    with scheduled(target, "kept_dq"):
        target.check(target.case(features, batch=many(target, 71), **sizes))


@on(ON_HOPPER)
@pytest.mark.parametrize("keys", [400, 1700])
def test_many_heads_with_no_queries_have_no_dq_to_keep(target, keys):
    sizes = {"queries": 0, "keys": keys, "heads": 8, "kv_heads": 8, "head_size": 16}
    with scheduled(target, "one_pass -kept_dq"):
        target.check(target.case(batch=many(target, 71), **sizes))


@on(ON_HOPPER_IN_BOTH_TYPES)
@pytest.mark.parametrize("head_size", [72, 96, 128])
@pytest.mark.parametrize(
    ("features", "queries", "steps"),
    [
        ("plain", 127, "short_steps"),
        ("causal+sinks", 250, "short_steps"),
        ("kv_lengths+q_lengths", 100, "short_steps"),
        ("plain", 159, "-short_steps"),
        ("causal+sinks", 399, "-short_steps"),
    ],
)
def test_the_single_pass_takes_the_steps_that_waste_least(target, features, queries, steps, head_size):
    sizes = {"queries": queries, "keys": 700, "heads": 2, "kv_heads": 1, "head_size": head_size}
    with scheduled(target, f"one_pass {steps}"):
        target.check(target.case(features, batch=2, **sizes))


@on(ON_HOPPER)
@pytest.mark.parametrize(("features", "schedule"), [("causal", "many_passes"), ("plain", "one_pass")])
def test_passes_of_a_small_call_with_large_heads(target, features, schedule):
    with scheduled(target, schedule):
        target.check(
            target.case(features, batch=1, queries=450, keys=450, heads=2, kv_heads=1, head_size=104)
        )


def prefill(target, features, page_size, packed, **options):
    """Chunks of new tokens after cached ones. Packed, they stand among decoding steps and idle slots."""
    shape = target.shape(queries=150, heads=4, kv_heads=2)
    lengths, q_lengths = ([600, 90, 0, 170, 333], [150, 1, 0, 170, 1]) if packed else ([600, 150], None)
    options |= {"page_size": page_size, "q_lengths": q_lengths}
    return cache_case(shape, target.dtype, lengths, features, **options)


alone_and_packed = pytest.mark.parametrize("packed", [False, True], ids=["alone", "packed"])


@on(ON_GPUS)
@alone_and_packed
@pytest.mark.parametrize(
    ("page_size", "features"),
    [(8, "plain"), (16, "window_left+sinks"), (48, "softcap+alibi"), (256, "plain"), (None, "plain")],
)
def test_chunked_prefill(target, page_size, features, packed):
    case, expected = prefill(target, features, page_size, packed)
    with scheduled(target, "tiles paged" if page_size else "tiles", hopper="decode" if packed else ""):
        assert_accurate(target.run_cached(case), expected)


@on(ON_GPUS)
@alone_and_packed
@pytest.mark.parametrize("features", ["plain", "softcap"])
def test_paged_prefill_behind_left_padding(target, features, packed):
    case, expected = prefill(target, features, 16, packed, kv_starts=[203, 5, 0, 16, 0][: 5 if packed else 2])
    with scheduled(target, hopper="tiles gathered"):
        assert_accurate(target.run_cached(case), expected)


@on(ON_GPUS)
@alone_and_packed
def test_paged_prefill_after_pages_behind_the_window_are_freed(target, packed):
    case, expected = prefill(target, "window_left", 16, packed)
    freed = case["page_table"][0, : (600 - 150 - case["window"][0]) // 16]
    case["k_cache"][freed] = case["v_cache"][freed] = np.nan
    freed[:] = NO_PAGE
    assert_accurate(target.run_cached(case), expected)


@on(ON_GPUS)
@alone_and_packed
@pytest.mark.parametrize("page", [-1, NO_PAGE])
def test_a_bad_page_in_paged_prefill_spoils_only_its_sequence(target, page, packed, monkeypatch):
    monkeypatch.delenv("TWINATTN_CHECK", raising=False)
    case, expected = prefill(target, "plain", 16, packed)
    results = target.run_cached(case | {"page_table": replaced(case["page_table"], (0, 9), page)})
    assert_accurate_except(results, expected, slice(150) if packed else 0)


@on(ON_GPUS)
@pytest.mark.parametrize("slots", [199, 200, 201])
def test_one_chunk_among_many_idle_slots(target, slots):
    shape = target.shape(heads=2, kv_heads=1)
    case, expected = cache_case(shape, target.dtype, [500], page_size=16, q_lengths=[198])
    case["page_table"] = np.pad(case["page_table"], ((7, slots - 8), (0, 0)), constant_values=NO_PAGE)
    case["kv_lengths"] = np.pad(case["kv_lengths"], (7, slots - 8))
    case["cu_seqlens_q"] = integers([0] * 8 + [198] * (slots - 7))
    with scheduled(target, "tiles paged"):
        assert_accurate(target.run_cached(case), expected)
