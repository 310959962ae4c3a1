"""`custom_attention` under PyTorch's compiler, transforms and CUDA graphs."""

import gc
from unittest import mock

import pytest

from examples import variants
from tests.ops.custom import expressions
from tests.support.graphs import capturing
from twinattn import _native, expr
from twinattn._custom.tracing import trace

torch = pytest.importorskip("torch")
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from twinattn.torch import custom_attention  # noqa: E402


def inputs(device, tokens=70, stack=()):
    generator = torch.Generator().manual_seed(tokens)
    shape = (*stack, 2, tokens, 4, 64)
    q, k, v = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for _ in range(3))
    k, v = k[..., :2, :].contiguous(), v[..., :2, :].contiguous()
    ids = (torch.rand(shape[:-2], generator=generator) < 0.05).cumsum(-1).to(device, torch.int32)
    return q, k, v, ids


def attend(q, k, v, ids):
    return custom_attention(q, k, v, mask_fn=variants.documents, arrays=(ids,))


def with_gradients(function, q, k, v, *others):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*leaves, *others)
    return out, *torch.autograd.grad(out.sum(), leaves)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_whole_and_once_for_all_lengths(backend, device):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (70, 33, 129):
        x = inputs(device, tokens)
        assert_same(with_gradients(compiled, *x), with_gradients(attend, *x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_function_sees_new_numbers_in_a_closure(dynamic):
    def model(q, k, v, table, window, cap):
        def score_fn(s, b, h, i, j, table):
            kept = s
            s += 1
            return (
                kept / 8
                + cap * expr.tanh(s / cap)
                + table[h][(i - j) % table.shape[1]] * 2 ** -(h + 1)
                + s**2 / 9
            )

        def mask_fn(b, h, i, j, table):
            return (abs(i - j) < window) & ~(j == window) & (j != 3)

        return custom_attention(q, k, v, score_fn=score_fn, mask_fn=mask_fn, arrays=[table])

    torch._dynamo.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=dynamic)
    x = (*inputs("cpu")[:3], torch.arange(20.0).view(4, 5))
    for numbers in ((5, 2.0), (9, 2.0), (11, 3.5)):
        assert_same(compiled(*x, *numbers), model(*x, *numbers))


@pytest.mark.parametrize("name", expressions.SCORES)
def test_a_graph_holds_the_same_trace_and_nothing_else_of_it(name):
    def score_fn(*arguments):
        return expressions.SCORES[name](expr, *arguments)

    def model(q, k, v, table, wide):
        return custom_attention(q, k, v, score_fn=score_fn, arrays=(table, wide))

    torch._dynamo.reset()
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    x = (*inputs("cpu")[:3], torch.arange(20.0).view(4, 5), torch.arange(70) // 9 << 33)
    assert_same(torch.compile(model, backend=backend, fullgraph=True)(*x), model(*x))
    assert sum(node.op == "call_function" for node in graphs[0].graph.nodes) <= 8


@pytest.mark.parametrize("strict", [False, True], ids=["compile", "strict export"])
def test_a_graph_traces_each_operator_as_python_does(strict):
    def mask_fn(b, h, i, j, ids):
        d = e = i - j
        d += 3
        d //= 2
        d %= 5
        d ^= j
        d <<= 1
        d *= abs(abs(e) - 2)
        x = 9 - i + 3 // (j + 1) + 7 % (i + 1) + (1 << h) + (40 >> h) + (6 & j) + (5 | i) + (3 ^ j) + +d
        y = expr.clip(2 / (1 + i) + 2**h + j**2 / 7, low=-j, high=ids.shape[1])
        return (x % 3 == 1) ^ (3 < y) ^ (2 != ids[b][abs(e)]) | (True & (e >= 5))  # noqa: SIM300

    class Model(torch.nn.Module):
        def forward(self, q, k, v, ids):
            return custom_attention(q, k, v, mask_fn=mask_fn, arrays=(ids,))

    torch._dynamo.reset()
    model, x = Model(), inputs("cpu")
    if strict:
        traced = torch.export.export(model, x, strict=True).module()
    else:
        traced = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same(traced(*x), model(*x))


def test_a_graph_break_in_a_function_changes_neither_results_nor_errors():
    def interrupted(b, h, i, j):
        torch._dynamo.graph_break()
        return j <= i

    def model(mask_fn):
        return custom_attention(q, k, v, mask_fn=mask_fn)

    q, k, v, _ = inputs("cpu")
    torch._dynamo.reset()
    assert_same(torch.compile(model, backend="eager")(interrupted), model(variants.causal))
    for mask_fn in (lambda b, h, i, j: True if j < i else j == 0, lambda b, h, i, j: torch.abs(i - j) < 3):
        torch._dynamo.reset()
        with pytest.raises(TypeError, match="cannot trace mask_fn"):
            torch.compile(model, backend="eager")(mask_fn)


def test_a_whole_graph_says_why_a_function_cannot_be_traced():
    q, k, v, ids = inputs("cpu")
    torch._dynamo.reset()
    compiled = torch.compile(custom_attention, backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"cannot trace mask_fn.*passed in `arrays`"):
        compiled(q, k, v, mask_fn=lambda b, h, i, j: ids[b, i] == ids[b, j])


def test_opcheck():
    q, k, v, ids = inputs("cpu", 9)
    forward, backward = (
        getattr(torch.ops.twinattn, f"custom_attention_{n}") for n in ("forward", "backward")
    )
    variant = trace("test", None, variants.documents, [("int32", 2)]).text
    options = {"variant": variant, "array0": ids, "batch_ids": torch.arange(2, dtype=torch.int32)}
    out, _, stats = forward(q, k, v, **options)
    torch.library.opcheck(forward, (q.requires_grad_(), k, v), options)
    torch.library.opcheck(backward, (q.detach(), k, v, out, stats, out), options | {"wanted": "dq dk dv"})


@pytest.mark.parametrize("ids_axis", [None, 0])
def test_vmap_transform_keeps_each_calls_own_b(ids_axis, device):
    q, k, v, ids = inputs(device, stack=(3,))
    gradient = torch.func.grad(lambda *x: attend(*x).float().square().sum(), (0, 1, 2))
    got = torch.func.vmap(gradient, (0, 0, None, ids_axis))(q, k, v[0], ids[0] if ids_axis is None else ids)
    for n in range(3):
        assert_same([x[n] for x in got], gradient(q[n], k[n], v[0], ids[0 if ids_axis is None else n]))


def test_any_strides(device):
    q, k, v, ids = inputs(device)
    odd = torch.empty(q.numel() + 1, dtype=q.dtype, device=device)[1:].view(q.shape).copy_(q)
    strided = odd, k.transpose(1, 3).contiguous().transpose(1, 3), v[:1].expand_as(v), ids.T.contiguous().T
    assert_same(with_gradients(attend, *strided), with_gradients(attend, *(x.contiguous() for x in strided)))


def test_an_array_that_only_the_mask_reads_has_a_gradient_of_zero():
    q, k, v, ids = inputs("cpu")
    ids = ids.float().requires_grad_()
    assert_same(torch.autograd.grad(attend(q, k, v, ids).sum(), ids)[0], torch.zeros_like(ids))


def test_the_cpus_scratch_is_linear_in_the_length():
    def scratch(tokens):
        sizes, run = [], _native.run

        def noting_scratch(*arguments):
            def empty(shape, *others):
                sizes.append(shape[0])
                return arguments[-1].empty_on_cpu(shape, *others)

            run(*arguments[:-1], arguments[-1]._replace(empty_on_cpu=empty))

        with mock.patch.object(_native, "run", noting_scratch):
            with_gradients(attend, *inputs("cpu", tokens))
        return max(sizes)

    assert scratch(1536) - scratch(1024) == scratch(1024) - scratch(512) == 512 * 2 * 4 * 4


def test_the_cpu_skips_what_it_cannot_see():
    """NaN times 0 is NaN, so a hidden tile that was multiplied would show."""
    q, k, v, _ = inputs("cpu", 256)
    v[:, 128:] = torch.nan
    assert custom_attention(q, k, v, mask_fn=variants.causal)[:, :128].isfinite().all()


def check_replay_with_new_arrays(function, *x):
    # PyTorch does not collect before a capture, which another test's dead graph or executable would break.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        captured = with_gradients(function, *x)
    x[3].copy_(x[3].flip(0) // 2)
    graph.replay()
    assert_same(captured, with_gradients(function, *x))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_arrays():
    x = inputs("cuda", 300)
    with_gradients(attend, *x)
    check_replay_with_new_arrays(attend, *x)


@pytest.mark.gpu
def test_a_cuda_graph_may_capture_the_first_call(tmp_path, monkeypatch):
    def first_used_here(q, k, v, ids):
        return custom_attention(q, k, v, mask_fn=lambda b, h, i, j, d: d[b, i] >= d[b, j], arrays=(ids,))

    monkeypatch.setenv("TWINATTN_CACHE_DIR", str(tmp_path))
    check_replay_with_new_arrays(first_used_here, *inputs("cuda", 300))
    assert any(tmp_path.iterdir())
