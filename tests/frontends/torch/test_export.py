"""`torch.export` and AOTInductor, and the programs that release 0.1.0 saved."""

import os
import subprocess
import sys

import pytest
import torch

import twinattn.torch as tw
from tests.frontends.torch import released
from tests.frontends.torch.calls import assert_close, assert_same, every_call, integers, qkv, with_gradients

DYNAMIC = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("tokens", max=4096)}


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, lengths):
        out, lse = tw.attention(
            q * 2, k, v, causal=True, window=(9, None), kv_lengths=lengths, return_lse=True
        )
        return out + 1, lse, tw.attention(q, k, v, softcap=5.0)


class DecodingStep(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.k_cache, self.v_cache = (torch.nn.Buffer(x) for x in qkv(device)[1:])

    def forward(self, q, k, v, starts):
        tw.append_to_cache(self.k_cache, self.v_cache, k, v, starts)
        return tw.attention_with_cache(q, self.k_cache, self.v_cache, starts + 1)


def layer_inputs(device, batch, tokens):
    return *qkv(device, batch, tokens), integers(device, *range(tokens, tokens - batch, -1))


def export_layer(device, strict=False):
    shapes = (DYNAMIC, DYNAMIC, DYNAMIC, {0: DYNAMIC[0]})
    return torch.export.export(Layer(), layer_inputs(device, 2, 24), dynamic_shapes=shapes, strict=strict)


def saved_and_loaded(program, folder):
    torch.export.save(program, folder / "program.pt2")
    return torch.export.load(folder / "program.pt2").module()


@every_call
def test_a_saved_program_gives_the_same_values_and_gradients(make, device, tmp_path):
    function, inputs = make(device)
    loaded = saved_and_loaded(torch.export.export(Call(function), tuple(inputs)), tmp_path)
    compare = assert_same if device == "cpu" else assert_close
    compare(with_gradients(loaded, inputs), with_gradients(function, inputs))


def test_a_scale_has_a_gradient_though_its_example_needed_none(device):
    def function(q, k, v, scale):
        return (tw.attention(q, k, v, scale=scale, deterministic=True),)

    inputs = (*qkv(device), torch.tensor(0.3, device=device))
    exported = torch.export.export(Call(function), inputs).module()
    assert_close(with_gradients(exported, inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_unfused_attention_in_bfloat16_keeps_its_gradients(strict, device):
    def function(q, k, v):
        return (tw.unfused_attention(q, k, v, causal=True),)

    inputs = tuple(x.bfloat16() for x in qkv(device))
    exported = torch.export.export(Call(function), inputs, strict=strict).module()
    assert_close(with_gradients(exported, inputs), with_gradients(function, inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_batch_and_length_stay_dynamic_through_decompositions(strict, device, tmp_path):
    program = export_layer(device, strict).run_decompositions()
    assert torch.ops.twinattn.attention_forward.default in {node.target for node in program.graph.nodes}
    inputs = layer_inputs(device, 3, 70)
    assert_same(saved_and_loaded(program, tmp_path)(*inputs), Layer()(*inputs))


def check_decoding(build, device):
    def inputs(step):
        return *qkv(device, tokens=1), integers(device, step, 5 + step)

    eager, model = DecodingStep(device), DecodingStep(device)
    model.load_state_dict(eager.state_dict())
    built = build(torch.export.export(model, inputs(0)))
    for step in map(inputs, range(3)):
        assert_same(built(*step), eager(*step))


def test_an_exported_step_keeps_its_cache(device, tmp_path):
    check_decoding(lambda program: saved_and_loaded(program.run_decompositions(), tmp_path), device)


def compile_package(program, folder):
    return torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "package.pt2"))


@pytest.mark.slow
def test_an_aotinductor_package_runs_in_another_process(device, tmp_path):
    compile_package(export_layer(device), tmp_path)
    inputs = layer_inputs(device, 3, 70)
    torch.save(inputs, tmp_path / "inputs.pt")
    script = (
        "import sys, torch, twinattn.torch; import torch._inductor.codecache;"
        "layer = torch._inductor.aoti_load_package(sys.argv[1] + '/package.pt2');"
        "torch.save(layer(*torch.load(sys.argv[1] + '/inputs.pt')), sys.argv[1] + '/results.pt')"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment)
    assert_same([*torch.load(tmp_path / "results.pt")], [*Layer()(*inputs)])


@pytest.mark.slow
def test_an_aotinductor_package_keeps_its_cache(device, tmp_path):
    check_decoding(
        lambda program: torch._inductor.aoti_load_package(compile_package(program, tmp_path)), device
    )


def test_the_released_schemas_only_grow_at_the_end():
    """AOTInductor's packages and a user's own calls pass arguments by position."""
    for line in released.SAVED.with_suffix(".txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.twinattn, old.name.removeprefix("twinattn::")).default._schema
        count = len(old.arguments)
        assert [x.name for x in new.arguments[:count]] == [x.name for x in old.arguments], old.name
        assert all(x.has_default_value() for x in new.arguments[count:]), old.name
        assert new.is_backward_compatible_with(old), old.name


def test_a_program_saved_by_the_release_runs_and_trains():
    inputs = released.inputs()

    def run(module):
        def call(q, k, v, bias):
            caches = [cache.clone() for cache in inputs[3:5]]
            return *module(q, k, v, *caches, bias, *inputs[6:]), *caches

        return with_gradients(call, [*inputs[:3], inputs[5]])

    assert_close(run(torch.export.load(released.SAVED).module()), run(released.EveryOp()))
