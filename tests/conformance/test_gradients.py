"""Which gradients are computed, and that they repeat."""

import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.dtypes import FLOAT32
from tests.support.targets import (
    BRIEF,
    CPU_AND_16_BIT,
    JAX_SAMPLE,
    TORCH_KERNELS,
    expect,
    gpu_only,
    on,
    served_by,
)


@on([*TORCH_KERNELS, ("jax", "cpu", FLOAT32)])
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_only_one_input_needs_a_gradient(target, name):
    case = target.case("causal+bias_of_keys+sinks", queries=140, keys=150)
    results = target.run(case, wrt=[name])
    assert_accurate({f"d{name}": results[f"d{name}"]}, expect(case))


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    "axes", ["", "b", "h", "q", "k", "bh", "qk", "bq", "hk", "bhq", "bhk"], ids=lambda a: a or "none"
)
def test_a_broadcast_bias_gets_the_summed_gradient(target, axes):
    case = target.case("causal+q_lengths+bias", queries=140, keys=150)
    kept = tuple(slice(None if axis in axes else 1) for axis in "bhqk")
    target.check(case | {"bias": case["bias"][kept]})


@on(BRIEF)
def test_a_loss_of_the_lse_alone(target):
    case = target.case("causal+sinks")
    target.check(case | {"dout": case["dout"] * target.dtype.type(0)}, dout=None)


@on(TORCH_KERNELS)
def test_backward_twice_on_one_graph(target):
    frontend, torch = target.frontend, target.frontend.xp
    case = target.case("causal+bias+sinks+dropout+deterministic")
    tensors = {name: frontend.array(value) for name, value in case.items()}
    inputs = {f"d{name}": tensors[name].requires_grad_() for name in ("q", "k", "v", "bias", "sinks")}
    arguments = cases.without(tensors, "dout", "dlse")
    out, lse = frontend.api.attention(**arguments, return_lse=True, backend=target.backend)

    def untouched():
        held = {name: x for name, x in tensors.items() if torch.is_tensor(x)} | {"out": out, "lse": lse}
        return {name: frontend.numpy(x).copy() for name, x in held.items()}

    def backward():
        cotangents = tensors["dout"], tensors["dlse"]
        gradients = torch.autograd.grad((out, lse), list(inputs.values()), cotangents, retain_graph=True)
        return dict(zip(inputs, map(frontend.numpy, gradients), strict=True))

    before = untouched()
    with served_by(target.backend):
        assert_identical(backward(), backward())
    assert_identical(untouched(), before)


def contended_case(target, features, head_size=64):
    """Many blocks add to the same gradients, so an order left to chance shows."""
    queries, keys = (700, 1500) if target.on_gpu else (150, 600)
    return target.case(features, queries=queries, keys=keys, heads=4, kv_heads=1, head_size=head_size)


@on(TORCH_KERNELS)
@pytest.mark.parametrize(
    ("features", "head_size"),
    [
        ("plain", 64),
        ("causal", 128),
        ("window", 256),
        ("bias_of_keys+sinks+dropout", 64),
        ("bias_rank2", 128),
    ],
)
def test_deterministic_gradients_repeat(target, features, head_size):
    case = contended_case(target, f"{features}+deterministic", head_size if target.on_gpu else 16)
    first = target.run(case)
    for _ in range(2):
        assert_identical(target.run(case), first)


@on(JAX_SAMPLE)
def test_deterministic_gradients_repeat_across_compilations(target):
    case = contended_case(target, "causal+sinks+deterministic")
    assert_identical(target.run(case), target.run(case))


@on(CPU_AND_16_BIT)
def test_the_global_deterministic_switch_is_honoured(target):
    torch, case = target.frontend.xp, contended_case(target, "bias_of_keys")
    expected = target.run(case | {"deterministic": True})
    # The public setter imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    try:
        assert_identical(target.run(case), expected)
    finally:
        torch._C._set_deterministic_algorithms(False)


@on(TORCH_KERNELS)
def test_the_forward_pass_always_repeats(target):
    case = cases.without(contended_case(target, "causal"), "dout", "dlse")
    assert_identical(target.run(case), target.run(case))


@on([*CPU_AND_16_BIT, *JAX_SAMPLE])
def test_checkpointing_replays_the_dropout_pattern(target):
    frontend, case = target.frontend, target.case("causal+dropout", queries=140, keys=150)

    def checkpointed(q, k, v, **options):
        def attend(*inputs):
            return frontend.api.attention(*inputs, **options)

        if frontend.name == "jax":
            return frontend.jax.checkpoint(attend)(q, k, v)
        checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
        return checkpoint(attend, q, k, v, use_reentrant=False)

    assert_accurate(target.run(case, checkpointed), expect(case))


@on(gpu_only(CPU_AND_16_BIT))
@pytest.mark.parametrize(
    ("features", "head_size"), [("causal", 64), ("causal+kv_lengths+alibi+dropout", 16), ("causal", 136)]
)
def test_a_large_group_dealt_out_in_uneven_parts(target, features, head_size):
    # On Hopper, 64 key tiles make each group of 7 go in parts of 2, 2, 2 and 1.
    sizes = {"batch": 16, "queries": 260, "keys": 130, "heads": 14, "kv_heads": 2}
    target.check(target.case(features, head_size=head_size, **sizes))
