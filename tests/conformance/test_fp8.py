"""`fp8=True` and float8 inputs.

Results are held to float64 attention on the operands that the quantiser's rule gives. That leaves a backend
with wider products only its 16-bit roundings. Hopper also rounds the weights to E4M3, and truncates its sums.
"""

import numpy as np
import pytest

from tests.support import fp8
from tests.support.accuracy import assert_identical
from tests.support.cases import boundaries, integers, replaced, within, without
from tests.support.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, finfo, normal, unit_roundoff
from tests.support.packed import pack
from tests.support.schedules import scheduled
from tests.support.strides import KINDS, restrided
from tests.support.targets import on, select

FLOAT16_KERNELS = select("torch", dtypes=[FLOAT16])
BFLOAT16_KERNELS = select("torch", dtypes=[BFLOAT16])
BOTH_TYPES = FLOAT16_KERNELS + BFLOAT16_KERNELS
JAX = select("jax", dtypes=[BFLOAT16])
# The root mean square of a rounding to E4M3 is 0.027 of the value.
E4M3_ERROR = 0.035
EVERYTHING = "offsets+window_left+q_lengths+kv_lengths+sinks+scale"


def make(target, features="plain", **sizes):
    case = target.case(features, **{"queries": 200, "keys": 421, "heads": 2, "kv_heads": 1} | sizes)
    # The sinks' gradient could otherwise cancel, and its relative error would then be a matter of luck.
    return case | {"dlse": np.abs(case["dlse"])} if "sinks" in case else case


def run(target, case, function="attention"):
    return target.run(case | {"fp8": True}, function)


def assert_close(target, results, expected, largest_score=8):
    """Bounds each result's error as a whole, and in each row. A row of zeros must be exact."""
    __tracebackhide__ = True
    narrow = target.backend == "hopper"
    limit = E4M3_ERROR if narrow else 2.5 * unit_roundoff(results["out"].dtype)
    for name, got in results.items():
        got, exact = got.astype(FLOAT64), expected[name]
        assert got.shape == exact.shape, name
        if name == "lse":
            # A GPU's tanh is good to 2^-11.
            relative = 2**-9 if narrow else 2**-11 if target.on_gpu else 2**-18
            np.testing.assert_allclose(got, exact, rtol=0, atol=relative * largest_score)
            continue
        errors, sizes = np.linalg.norm(got - exact, axis=-1), np.linalg.norm(exact, axis=-1)
        # Part of the sinks' gradient is a sum of terms that cancel.
        assert np.linalg.norm(errors) <= limit * np.linalg.norm(sizes) * (4 if name == "dsinks" else 1), name
        assert (errors <= 4 * limit * np.maximum(sizes, sizes.mean()) * (sizes > 0)).all(), name


def check(target, case, **options):
    __tracebackhide__ = True
    assert_close(target, run(target, case), fp8.rounded_results(case), **options)


def with_outliers(rng, shape):
    return normal(rng, shape, FLOAT32) + 10 * normal(rng, shape, FLOAT32) * (rng.random(shape) < 0.001)


@on(BFLOAT16_KERNELS)
@pytest.mark.parametrize("inputs", ["normal", "outliers", "offset_keys"])
def test_the_error_against_unrounded_attention(target, inputs):
    rng = np.random.default_rng(0)
    shapes = [(1, tokens, 1, 128) for tokens in (512, 4096, 4096)]
    q, k, v = (with_outliers(rng, s) if inputs == "outliers" else normal(rng, s, FLOAT32) for s in shapes)
    k += 8 * normal(rng, 128, FLOAT32) * (inputs == "offset_keys")
    case = {name: x.astype(target.dtype) for name, x in zip("qkv", (q, k, v), strict=True)}
    with scheduled(target, hopper="fp8"):
        error = fp8.relative_error(run(target, case)["out"], fp8.exact_results(case)["out"])
    print(f"error {error:.4f}")
    assert 0.02 < error < 0.06


@pytest.mark.slow
@on(BFLOAT16_KERNELS)
def test_a_long_sum_of_one_sign(target):
    case = without(make(target, batch=1, heads=1, queries=16, keys=131072, head_size=128), "dout", "dlse")
    case["v"] = (case["v"] + 1).astype(target.dtype)
    error = fp8.relative_error(run(target, case)["out"], fp8.exact_results(case)["out"])
    print(f"error {error:.4f}")
    assert error < 0.02


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize(
    "features", ["plain", "causal", "window", "negative_offset+sinks", "softcap+sinks", "deterministic"]
)
def test_each_feature(target, features):
    case = make(target, features)
    check(target, case | {"k": (case["k"] + case["k"][:, :1]).astype(target.dtype)})


@on(BOTH_TYPES + JAX)
def test_features_together(target):
    check(target, make(target, EVERYTHING, heads=4, kv_heads=2))


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize(
    ("head_size", "value_size"), [(7, 3), (64, 64), (72, 40), (128, 128), (40, 136), (256, 256)]
)
def test_head_sizes(target, head_size, value_size):
    with scheduled(target, hopper="fp8"):
        check(target, make(target, "causal+sinks", batch=1, head_size=head_size, value_size=value_size))


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1200), (130, 2), (129, 65), (40, 64)])
def test_lengths(target, queries, keys):
    check(target, make(target, queries=queries, keys=keys))


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_inputs(target, empty):
    results = run(target, make(target, **{empty: 0}))
    assert np.isneginf(results.pop("lse")).all()
    assert not any(result.any() for result in results.values())


@on(BOTH_TYPES)
@pytest.mark.parametrize("head_size", [24, 128, 256])
def test_every_backend_rounds_to_the_same_bits(target, head_size):
    """With one key to a query, out is the rounded v, and dq and dk are multiples of the rounded k and q."""
    case = make(target, "window_of_one", batch=1, heads=1, queries=300, keys=300, head_size=head_size)
    sizes = 2.0 ** np.random.default_rng(1).integers(-14, 3, (1, 300, 1, 1))
    case["v"] = (case["v"] * sizes * 2.0 ** -(np.arange(300) // 128 * 5).reshape(-1, 1, 1)).astype(
        target.dtype
    )
    case |= {"dout": np.zeros_like(case["dout"]), "dlse": np.ones_like(case["dlse"])}
    results, expected = run(target, case), fp8.rounded_results(case)
    np.testing.assert_array_equal(results["out"].astype(FLOAT64), expected["out"])
    assert_close(target, without(results, "dv"), expected)


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("scale", [0.0, -0.2, np.array(0.2, FLOAT32)], ids=["zero", "negative", "array"])
def test_unusual_scales(target, scale):
    check(target, make(target, "causal") | {"scale": scale})


@on(BOTH_TYPES)
@pytest.mark.parametrize("value", [0, 1.5, -(2**-12), 57344])
def test_constant_tensors(target, value):
    case = without(make(target, "causal"), "dout", "dlse")
    case |= {name: np.full_like(case[name], value) for name in "qkv"}
    results = run(target, case)
    # Hopper's sums truncate.
    np.testing.assert_allclose(
        results["out"].astype(FLOAT64), value, rtol=0.01 * (target.backend == "hopper")
    )
    np.testing.assert_allclose(results["lse"], fp8.exact_results(case)["lse"], rtol=1e-5)


@on(BOTH_TYPES)
def test_the_largest_numbers_stay_finite(target):
    case = without(make(target, "window_of_one", queries=150, keys=150), "dout", "dlse")
    largest = min(float(finfo(target.dtype).max), 1e17)
    case |= {name: (np.sign(case[name].astype(FLOAT32)) * largest).astype(target.dtype) for name in "qkv"}
    results = run(target, case)
    assert np.isfinite(results["lse"]).all()
    np.testing.assert_allclose(results["out"].astype(FLOAT64), case["v"].repeat(2, 2).astype(FLOAT64), 2**-4)


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("features", ["plain", "causal+sinks"])
def test_huge_logits(target, features):
    """In the first sequence each query matches one key, with a score near 1e5."""
    case = make(target, features, heads=1, queries=200, keys=200, head_size=64)
    huge = (110 * case["k"][0].astype(FLOAT32)).astype(target.dtype)
    case |= {name: replaced(case[name], 0, huge) for name in "qk"}
    results, expected = run(target, case), fp8.rounded_results(case)
    # Float32 holds such a score to 0.01, and so its weight to 1%.
    for name in ("out", "dq", "dk", "dv"):
        assert fp8.relative_error(results[name][0], expected[name][0]) < 0.05, name
    np.testing.assert_allclose(results["lse"][0], expected["lse"][0], rtol=2**-8)
    results, expected = without(results, "dsinks"), without(expected, "dsinks")
    assert_close(target, {n: x[1] for n, x in results.items()}, {n: x[1] for n, x in expected.items()})


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 700), (24, 700), (140, 100)])
def test_large_scores_in_one_sequence_of_three(target, queries, keys, packed):
    """Hopper's backward pass repeats the forward pass of that sequence alone, in any 16-bit kernel."""
    case = make(target, "sinks", batch=3, queries=queries, keys=keys)
    case["q"] = replaced(case["q"], (1, 0), 16 * case["q"][1, 0])
    # That row is nearly one-hot, so dP - delta would be all rounding. The LSE's gradient shows its weights.
    case["dout"] = replaced(case["dout"], (1, 0), 0)
    expected = fp8.rounded_results(case)
    if packed:
        case, expected = (
            {name: x if "sinks" in name else np.concatenate(x) for name, x in arrays.items()}
            for arrays in (case, expected)
        )
        case |= {"cu_seqlens_q": boundaries([queries] * 3), "cu_seqlens_k": boundaries([keys] * 3)}
    with scheduled(target, hopper="fp8"):
        results = run(target, case, "attention_varlen" if packed else "attention")
    assert_close(target, results, expected, largest_score=64)


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_blocks_of_very_different_sizes(target, head_size):
    case = make(target, "window", batch=1, keys=1300, queries=300, head_size=head_size)
    sizes = 2.0 ** np.array([0, -9, 5, 5, -3, 6, 0, 0, 4, -9, 1]).repeat(128)[:1300].reshape(-1, 1, 1)
    case |= {"v": (case["v"] * sizes).astype(target.dtype)}
    check(target, case | {"k": (case["k"] * np.minimum(sizes, 1.5)).astype(target.dtype)})


@on(BFLOAT16_KERNELS)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize(
    "sizes", [[1.5] + [2**-10, 0] * 12, [2.0**100, 2.0**-100, 1, 2.0**100]], ids=["small_terms", "far_apart"]
)
def test_a_sum_of_many_runs(target, sizes, head_size):
    """Each block of values has another scale. The small terms would vanish from a bfloat16 total."""
    v = np.array(sizes, FLOAT32).repeat(fp8.BLOCK * head_size).reshape(1, -1, 1, head_size)
    case = {"q": np.zeros_like(v[:, :16]), "k": np.zeros_like(v), "v": v}
    out = run(target, {name: x.astype(target.dtype) for name, x in case.items()})["out"]
    np.testing.assert_allclose(out.astype(FLOAT64), np.mean(sizes), rtol=unit_roundoff(BFLOAT16))


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("poison", [np.nan, 6e4])
def test_padding_changes_no_bit(target, poison):
    case = make(target, "causal+sinks+deterministic", batch=3)
    case |= {"q_lengths": integers([130, 0, 200]), "kv_lengths": integers([300, 77, 0])}
    poisoned = {}
    for name in ("q", "dout", "dlse", "k", "v"):
        lengths = case["kv_lengths" if name in "kv" else "q_lengths"]
        poisoned[name] = replaced(case[name], ~within(lengths, case[name].shape[1]), poison)
    results = run(target, case)
    assert_close(target, results, fp8.rounded_results(case))
    assert_identical(run(target, case | poisoned), results)


@on(FLOAT16_KERNELS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_key_spoils_just_the_rows_that_see_it(target, poison):
    case = without(make(target, "causal", queries=300, keys=300), "dout", "dlse")
    out = run(target, case | {"k": replaced(case["k"], (0, 150, 0, 3), poison)})["out"]
    assert np.isnan(out[0, 150:]).all() and np.isfinite(out[0, :150]).all() and np.isfinite(out[1]).all()


@on(FLOAT16_KERNELS)
def test_no_token_affects_an_earlier_block(target):
    case = without(make(target, "causal", batch=1, queries=600, keys=600), "dout", "dlse")
    results = run(target, case)
    for first in (256, 512):
        later = np.s_[:, first:]
        changed = run(target, case | {n: replaced(case[n], later, 300 * case[n][later] + 9) for n in "qkv"})
        assert_identical(*({n: x[:, :first] for n, x in both.items()} for both in (changed, results)))


@on(FLOAT16_KERNELS + JAX)
@pytest.mark.parametrize("features", ["causal+sinks", "window+softcap"])
def test_packed_sequences(target, features):
    q_lengths, k_lengths = integers([200, 0, 37, 1, 129, 9]), integers([300, 11, 0, 140, 128, 9])
    case = make(target, features, batch=6, keys=300)
    ranges = {"q_offset": k_lengths - q_lengths, "q_lengths": q_lengths, "kv_lengths": k_lengths}

    def packed(arrays, fill):
        names = {"q", "k", "v", "dout", "dlse", "out", "lse", "dq", "dk", "dv"} & set(arrays)
        return arrays | {
            n: pack(arrays[n], k_lengths if n[-1] in "kv" else q_lengths, 5, -np.inf if n == "lse" else fill)
            for n in names
        }

    edges = {"cu_seqlens_q": boundaries(q_lengths), "cu_seqlens_k": boundaries(k_lengths)}
    with scheduled(target, hopper="fp8"):
        results = run(target, packed(case, np.nan) | edges, "attention_varlen")
    assert_close(target, results, packed(fp8.rounded_results(case | ranges), 0))


def float8_case(target, features, scales, **sizes):
    """Returns the call's arguments, and its results in float64."""
    case = without(make(target, features, heads=4, kv_heads=2, **sizes), "dout", "dlse")
    stored, real = {}, {}
    for name in "qkv":
        scale = np.broadcast_to(scales.get(f"{name}_scale", 1), (2, 2)).astype(FLOAT32)
        scale = scale.repeat(case[name].shape[2] // 2, 1)[:, None, :, None]
        stored[name] = (case[name].astype(FLOAT32) / scale).astype(FLOAT8)
        real[name] = stored[name].astype(FLOAT64) * scale
    return case | stored | scales, fp8.exact_results(case | real)


SCALES = {
    "none": {},
    "numbers": {"q_scale": 0.021, "k_scale": 0.3, "v_scale": 1.7},
    "arrays": {
        "q_scale": np.array([[0.02, 0.5], [0.11, 1.3]], FLOAT32),
        "k_scale": np.array([0.07, -0.4], FLOAT32),
        "v_scale": np.array([[0.9], [0.013]], FLOAT32),
    },
}


def check_float8(target, results, expected):
    __tracebackhide__ = True
    assert results["out"].dtype == BFLOAT16
    # A GPU's wider products round q times both scales to bfloat16.
    assert_close(target, results, expected, largest_score=32 if target.backend == "portable" else 8)


@on(BFLOAT16_KERNELS + JAX)
@pytest.mark.parametrize(
    ("scales", "features", "head_size"),
    [
        ("none", "causal", 64),
        ("numbers", "softcap", 256),
        ("arrays", EVERYTHING, 128),
        ("arrays", "plain", 21),
    ],
)
def test_float8_inputs(target, scales, features, head_size):
    case, expected = float8_case(target, features, SCALES[scales], head_size=head_size)
    if "kv_lengths" in case:
        case |= {name: replaced(case[name], ~within(case["kv_lengths"], 421), np.nan) for name in "kv"}
    with scheduled(target, hopper="fp8"):
        check_float8(target, target.run(case), expected)


@on(BFLOAT16_KERNELS)
@pytest.mark.parametrize("peak", [0, 200])
def test_small_weights_beside_a_peak(target, peak):
    """One key has 2^16 times the weight of each other one, and only they have values."""
    q, k = np.zeros((1, 16, 1, 64), FLOAT32), np.zeros((1, 2048, 1, 64), FLOAT32)
    q[..., 0], k[0, peak, 0, 0] = 1, 16
    stored = {"q": q, "k": k, "v": replaced(np.ones_like(k), (0, peak), 0)}
    with scheduled(target, hopper="fp8"):
        out = target.run({name: x.astype(FLOAT8) for name, x in stored.items()} | {"scale": np.log(2)})["out"]
    np.testing.assert_allclose(out.astype(FLOAT64), 2047 / (2047 + 2**16), rtol=0.02)


@on(BFLOAT16_KERNELS)
def test_packed_float8_inputs(target):
    case, expected = float8_case(target, "causal", SCALES["arrays"], queries=150, keys=150, head_size=80)
    case |= {name: np.concatenate(case[name]) for name in "qkv"}
    edges = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], boundaries([150, 150]))
    results = target.run(case | edges, "attention_varlen")
    check_float8(target, results, {name: np.concatenate(x) for name, x in expected.items()})


@on(BFLOAT16_KERNELS)
@pytest.mark.parametrize("float8", [False, True], ids=["fp8", "float8"])
def test_strides_change_no_bit(target, float8):
    features = "causal+sinks+deterministic"
    case = (
        float8_case(target, "causal", {}, head_size=32)[0]
        if float8
        else make(target, features) | {"fp8": True}
    )
    results = target.run(case)
    for kind in KINDS[1:]:
        assert_identical(target.run(case | restrided(target.frontend, case, q=kind, k=kind, v=kind)), results)
