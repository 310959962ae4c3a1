"""Empty axes, long grids and awkward strides."""

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate
from tests.support.strides import KINDS, restrided
from tests.support.targets import BRIEF, CPU_AND_16_BIT, TORCH_KERNELS, expect, on


@on(BRIEF)
@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
@pytest.mark.parametrize("features", ["causal", "bias_float32+sinks+dropout"])
def test_an_empty_axis(target, axis, features):
    case = target.case(features, **{"queries": 5, "keys": 7, axis: 0})
    # There may be nothing to launch, so no backend is required to have run.
    arguments = cases.without(case, "dout", "dlse") | {"return_lse": True, "backend": target.backend}
    wrt = [name for name in ("q", "k", "v", "bias", "sinks") if name in case]
    (out, lse), gradients = target.frontend.vjp("attention", arguments, (case["dout"], case["dlse"]), wrt)
    assert_accurate({"out": out, "lse": lse} | {f"d{name}": g for name, g in gradients.items()}, expect(case))


@on(CPU_AND_16_BIT)
@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_more_than_65535_sequences_or_heads(target, axis):
    many = {"batch": 66_000} if axis == "batch" else {"heads": 66_000, "kv_heads": 66_000}
    sizes = {"batch": 1, "queries": 1, "keys": 2, "heads": 1, "kv_heads": 1, "head_size": 8} | many
    target.check(target.case("sinks", **sizes))


@on(TORCH_KERNELS)
@pytest.mark.parametrize("first", range(len(KINDS)), ids=KINDS)
def test_each_tensor_has_its_own_strides(target, first):
    case = target.case("causal", queries=140, keys=150, head_size=40, value_size=32)
    kinds = {name: KINDS[(first + n) % len(KINDS)] for n, name in enumerate(("q", "k", "v", "dout", "dlse"))}
    target.check(case, **restrided(target.frontend, case, **kinds))


@on(TORCH_KERNELS)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_strided_options(target, kind):
    case = target.case("bias+mask+sinks+alibi_per_sequence+offsets+kv_lengths", queries=140, keys=152)
    names = ["bias", "mask", "alibi_slopes"] + ["sinks", "q_offset", "kv_lengths"] * (kind != "heads_first")
    target.check(case, **restrided(target.frontend, case, **dict.fromkeys(names, kind)))


@on(TORCH_KERNELS)
def test_slices_of_one_packed_tensor(target):
    case = target.case("causal", keys=target.shape().queries)
    packed = target.frontend.array(np.concatenate([case[name] for name in "qkv"], axis=2))
    target.check(case, **dict(zip("qkv", packed.split([4, 2, 2], dim=2), strict=True)))


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    "axes",
    [
        {"dout": (0, 1, 2, 3), "dlse": (0, 1, 2)},
        {"k": (2,), "v": (0,), "dout": (1,)},
        {"q": (0, 2), "k": (0,), "v": (1,)},
        {"bias": (0, 2)},
    ],
    ids=["summed_loss", "shared_heads", "shared_batch", "expanded_bias"],
)
def test_strides_of_zero(target, axes):
    case, expanded = target.case("causal+bias" if "bias" in axes else "causal", queries=140, keys=150), {}
    for name, repeated in axes.items():
        shape = case[name].shape
        one = case[name][tuple(slice(1 if axis in repeated else None) for axis in range(len(shape)))]
        case[name], expanded[name] = np.broadcast_to(one, shape), target.frontend.array(one).expand(shape)
    target.check(case, **expanded)
