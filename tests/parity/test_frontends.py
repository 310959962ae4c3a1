"""On one device and backend, PyTorch and JAX give the same bits."""

import dataclasses

import pytest

from tests.support import frontends
from tests.support.accuracy import assert_identical
from tests.support.cases import EVERYTHING
from tests.support.packed import cache_case, varlen_case
from tests.support.targets import JAX_SAMPLE, on, select


def assert_frontends_agree(target, case, function="attention"):
    __tracebackhide__ = True
    torch = frontends.load("torch", target.frontend.device)
    if not torch.has_device():
        pytest.skip("this installation of torch sees no GPU")
    in_torch = dataclasses.replace(target, frontend=torch).run(case, function)
    assert_identical(target.run(case, function), in_torch)


@on(select("jax"))
@pytest.mark.parametrize("features", ["causal", EVERYTHING], ids=["causal", "everything"])
def test_attention(target, features):
    assert_frontends_agree(target, target.case(f"{features}+deterministic"))


@on(JAX_SAMPLE)
@pytest.mark.parametrize(
    ("head_size", "features"), [(59, "bias_of_keys+sinks"), (128, "scale"), (256, "window")]
)
def test_attention_with_one_kv_head(target, head_size, features):
    case = target.case(f"{features}+deterministic", batch=1, keys=700, kv_heads=1, head_size=head_size)
    assert_frontends_agree(target, case)


@on(JAX_SAMPLE)
def test_attention_varlen(target):
    features = "causal+dropout+sinks+deterministic"
    case, _ = varlen_case(target.shape(), target.dtype, [130, 0, 37], [200, 5, 37], features, spare=3)
    assert_frontends_agree(target, case, "attention_varlen")


@on(JAX_SAMPLE)
@pytest.mark.parametrize(
    "options", [{}, {"page_size": 16, "q_lengths": [1, 9, 0]}], ids=["contiguous", "paged"]
)
def test_attention_with_cache(target, options):
    shape = target.shape(queries=1, kv_heads=1)
    case, _ = cache_case(shape, target.dtype, [5000, 70, 0], "sinks", **options)
    assert_frontends_agree(target, case, "attention_with_cache")
