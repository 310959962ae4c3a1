"""Views that reach past their storage, written tensors that share memory, and new tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import twinattn.torch as tw
from tests.frontends.torch.calls import B, D, H, S, assert_same, integers, normal, qkv
from tests.frontends.torch.test_ops import OPS, backward_arguments
from twinattn import _native
from twinattn.torch._launch import HOST


def released(tensor, kept=0):
    """A view at an offset, whose storage then keeps only that fraction of its bytes."""
    buffer = torch.stack([tensor, tensor])
    view, storage = buffer[1], buffer.untyped_storage()
    storage.resize_(int(kept * storage.nbytes()))
    return view


def _calls(device):
    q, k, v = qkv(device)
    inputs, lengths = {"q": q, "k": k, "v": v}, integers(device, S, 3)
    options = {
        "mask": torch.ones(B, 1, S, S, dtype=torch.bool, device=device),
        "bias": normal(device, S, S),
        "sinks": normal(device, H, dtype=torch.float16),
        "kv_lengths": lengths,
        "scale": torch.tensor(0.5, device=device, requires_grad=True),
        "seed": integers(device, 1),
    }
    caches, cu = {"k_cache": k.clone(), "v_cache": v.clone()}, integers(device, 0, S)
    return {
        "attention": inputs | options | {"dropout": 0.1},
        "unfused_attention": inputs,
        "custom_attention": inputs,
        "attention_qkvpacked": {"qkv": normal(device, B, S, 3, H, D)},
        "attention_varlen": {"q": q[0], "k": k[0], "v": v[0], "cu_seqlens_q": cu, "cu_seqlens_k": cu},
        "attention_with_cache": {"q": q, **caches, "kv_lengths": lengths},
        "append_to_cache": {**caches, "k": k, "v": v, "starts": lengths * 0},
        "scaled_dot_product_attention": {"query": q, "key": q, "value": q},
        "softmax": {"x": q},
        "thd_to_bshd": {"x": q[0], "cu_seqlens": cu, "max_seqlen": S},
    }


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kept", [0, 0.99])
def test_a_view_past_its_storage_is_refused(device, kept, autocast):
    for function, arguments in _calls(device).items():
        for name, value in arguments.items():
            if torch.is_tensor(value):
                changed = arguments | {name: released(value.detach(), kept)}
                with (
                    torch.autocast(device, torch.float16, enabled=autocast),
                    pytest.raises(ValueError, match=rf"^{function}: \w+ of shape .* has no memory"),
                ):
                    getattr(tw, function)(**changed)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_transform_does_not_hide_a_released_view(device, transform):
    (q, k, v), sinks = qkv(device), released(normal(device, H, dtype=torch.float16))
    with pytest.raises(ValueError, match=r"^attention: sinks of shape .* has no memory"):
        transform(lambda x: (tw.attention(q, k, v, sinks=sinks) * x).sum())(normal(device, 1))
    with pytest.raises(ValueError, match=r"^attention: sinks of shape .* has no memory"):
        transform(lambda x: tw.attention(q, k, v, sinks=x.view(H)).sum())(released(sinks.new_ones(1, H)))


def test_ops_and_backward_passes_check_the_storage_too(device):
    q, k, v = qkv(device)
    with pytest.raises(ValueError, match=r"attention_forward: k of shape .* has no memory"):
        OPS.attention_forward(q, released(k), v)
    with pytest.raises(ValueError, match=r"merge_attention: outs\[0\] of shape .* has no memory"):
        tw.merge_attention([released(q)], [q[..., 0].float()])
    buffer = torch.stack([k, v])
    out = tw.attention(q.requires_grad_(), *buffer)
    buffer.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"attention_backward: k of shape .* has no memory"):
        out.sum().backward()


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.float16, torch.int32]))
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    return dtype, shape, [draw(st.integers(0, 30)) for _ in shape], draw(st.integers(0, 30))


@settings(max_examples=300)
@given(views(), views())
def test_overlap_is_exact(first, second):
    memory = torch.zeros(2048, dtype=torch.uint8)
    a, b = [memory.view(dtype).as_strided(*layout) for dtype, *layout in (first, second)]

    def bytes_of(view):
        starts = torch.arange(2048).as_strided(view.shape, view.stride(), view.storage_offset()).flatten()
        return {start * view.itemsize + byte for start in starts.tolist() for byte in range(view.itemsize)}

    assert bool(_native.overlapping({"a": a, "b": b}, ("a",))) == bool(bytes_of(a) & bytes_of(b))


OVERLAPPING = {
    "the same": lambda c: (c, c),
    "a view": lambda c: (c, c.view(c.shape)),
    "a token later": lambda c: (c[:, :-1], c[:, 1:]),
    "a sequence later": lambda c: (c[:-1], c[1:]),
    "some features": lambda c: (c[..., :10], c[..., 6:]),
    "transposed": lambda c: (c, c.transpose(1, 2)),
    "another storage": lambda c: (c, torch.from_dlpack(c)),
}


@pytest.mark.parametrize("route", ["function", "op", "compiled"])
@pytest.mark.parametrize("split", OVERLAPPING.values(), ids=OVERLAPPING)
def test_caches_that_overlap_are_refused(device, split, route):
    memory = normal(device, 3, 4, 4, D).zero_()
    k_cache, v_cache = split(memory)
    k, v = [torch.randn_like(cache[:, :2]) for cache in (k_cache, v_cache)]
    append = {
        "function": tw.append_to_cache,
        "op": OPS.append_to_cache,
        "compiled": torch.compile(tw.append_to_cache, backend="eager", fullgraph=True),
    }[route]
    with pytest.raises(ValueError, match="append_to_cache: k_cache and v_cache must not share memory"):
        append(k_cache, v_cache, k, v, integers(device, *[0] * len(k)))
    assert not memory.any()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_graph_refuses_one_cache_given_twice(device, compiler):
    (_, k, v), cache = qkv(device), normal(device, B, S, 2, D).zero_()
    append = torch.compile(tw.append_to_cache, backend=compiler, fullgraph=True)
    with pytest.raises(ValueError, match="must not share memory"):
        append(cache, cache, k, v, integers(device, 0, 0))
    assert not cache.any()


@pytest.mark.parametrize("axis", range(5))
def test_caches_may_interleave(device, axis):
    _, k, v = qkv(device)
    caches = torch.stack([k, v], axis).zero_().unbind(axis)
    assert_same(tw.append_to_cache(*caches, k, v, integers(device, 0, 0)), (k, v))


@pytest.mark.parametrize("features", [slice(None), slice(8), slice(4, 12)], ids=str)
def test_values_may_lie_within_the_keys(device, features):
    k = qkv(device)[1]
    cache = torch.zeros_like(k)
    tw.append_to_cache(cache, cache[..., features], k, k[..., features], integers(device, 0, 0))
    assert_same(cache, k)


def test_a_page_table_may_keep_one_pool_apart(device, monkeypatch):
    pool, (_, k, v) = normal(device, 5, S, 2, D).zero_(), qkv(device)
    call = pool[:-1], pool[1:], k, v, integers(device, 0, 0)
    monkeypatch.setenv("TWINATTN_CHECK", "1")
    with pytest.raises(ValueError, match="page 1 of k_cache, which is page 0 of v_cache"):
        tw.append_to_cache(*call, page_table=integers(device, [0], [1]))
    assert not pool.any()
    tw.append_to_cache(*call, page_table=integers(device, [0], [2]))
    assert_same((pool[0:4:2], pool[1:4:2]), (k, v))


def test_indices_that_lie_in_a_cache_are_read_first(device):
    caches = [torch.zeros(2, 4, 1, 2, device=device) for _ in "kv"]
    starts = caches[0].view(torch.int32)[0, 1, 0].copy_(integers(device, 1, 2))
    new = torch.ones(2, 1, 1, 2, device=device)
    tw.append_to_cache(*caches, new, new, starts)
    assert caches[0][..., 0, 0].tolist() == caches[1][..., 0, 0].tolist() == [[0, 1, 0, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize(("name", "other"), [("dk", "dv"), ("dq", "dout"), ("dv", "v")])
def test_a_gradient_shares_memory_with_nothing(device, name, other):
    arguments = backward_arguments(device)
    with pytest.raises(ValueError, match=f"{name} is written, so it must not share memory with {other}"):
        OPS.attention_backward(**arguments | {name: arguments[other]})


@pytest.mark.parametrize("gpu_is_current", [True, False])
def test_new_tensors_are_ordinary_and_on_their_inputs_device(device, gpu_is_current):
    host = HOST if gpu_is_current else HOST._replace(current_gpu=lambda: -1)
    like = normal(device, B, S, H, D).transpose(1, 2)[..., ::2]
    in_order = _native.empty_like(host, like, True, None, None)
    assert (in_order.shape, in_order.dtype) == (like.shape, like.dtype)
    assert in_order.transpose(1, 2).is_contiguous()
    changed = _native.empty_like(host, like, False, 2, torch.float64)
    assert (changed.shape, changed.dtype) == ((B, H, S, 2), torch.float64) and changed.is_contiguous()
    for tensor in (in_order, changed):
        assert tensor.device == like.device and tensor.untyped_storage().resizable()
