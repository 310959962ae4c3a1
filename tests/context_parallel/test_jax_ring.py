"""Ring attention under `shard_map`, on host devices."""

from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec  # noqa: E402

from tests.context_parallel.cases import CPU_CASES, EDGE_CASES, GPU_CASES  # noqa: E402
from tests.support.dtypes import FLOAT64  # noqa: E402
from tests.support.targets import device_of, merging_backend, served_by, why_unavailable  # noqa: E402
from twinattn.jax import context_parallel_attention, join_sequence, split_sequence  # noqa: E402

TOKENS = PartitionSpec(None, "ring")


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = np.array(jax.devices("cpu")[: np.prod([*sizes.values()])]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def both_passes(attend):
    def run(q, k, v, *cotangents):
        results, backward = jax.vjp(attend, q, k, v)
        return *results, *backward(cotangents)

    return jax.jit(run)


def ring(case, mesh, spec=TOKENS, **settings):
    attend = partial(context_parallel_attention, group="ring", **case.options)
    return jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, **settings)


def check(case, mesh, attend, spec=TOKENS):
    size = mesh.shape["ring"]
    dealt = [np.concatenate(split_sequence(x, size, order=case.order), 1) for x in case.arrays().values()]
    results = both_passes(attend)(*jax.device_put(dealt, NamedSharding(mesh, spec)))
    case.check(
        [np.asarray(join_sequence(np.split(np.asarray(x), size, 1), order=case.order)) for x in results]
    )


@pytest.mark.parametrize(
    ("case", "size"),
    [
        *((case, 4) for case in CPU_CASES),
        (CPU_CASES[0], 2),
        (CPU_CASES[0], 1),
        *(pytest.param(case, 4, marks=pytest.mark.slow) for case in EDGE_CASES if case.dtype != FLOAT64),
    ],
    ids=str,
)
def test_the_ring_matches_the_reference(case, size):
    mesh = mesh_of(ring=size)
    check(case, mesh, ring(case, mesh))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["explicit", "unchecked", "checkpoint", "vmap"])
def test_it_composes_with_other_axes_and_transforms(variant):
    case, spec = CPU_CASES[0], PartitionSpec(None, "ring", "model")
    mesh = mesh_of(AxisType.Explicit if variant == "explicit" else AxisType.Auto, ring=2, model=2)
    plain = attend = ring(case, mesh, spec, check_vma=variant != "unchecked")
    if variant == "checkpoint":
        attend = jax.checkpoint(plain)
    elif variant == "vmap":

        def attend(*qkv):
            return tuple(x[:, 0] for x in jax.vmap(plain)(*(x[:, None] for x in qkv)))

    with served_by("cpu"):
        check(case, mesh, attend, spec)


def test_memory_per_device_follows_the_slice_and_nothing_is_gathered(two_cores):
    def compiled(size):
        mesh = mesh_of(ring=size)
        rows = jax.ShapeDtypeStruct((1, 1024 * size, 2, 64), "float32", sharding=NamedSharding(mesh, TOKENS))
        lse = rows.update(shape=rows.shape[:-1])
        return both_passes(ring(CPU_CASES[0], mesh)).lower(rows, rows, rows, rows, lse).compile()

    program = compiled(4)
    assert "collective-permute" in program.as_text()
    assert "all-gather" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 14 * 1024 * 2 * 64 * 4


def test_a_longer_ring_is_the_same_program_with_more_trips():
    """So it holds the same buffers. An abstract mesh needs no devices."""

    def kernels_and_transfers(size):
        mesh = jax.sharding.AbstractMesh((size,), ("ring",), (AxisType.Auto,))
        rows = jax.ShapeDtypeStruct((1, 8 * size, 1, 8), "float32")
        lse = rows.update(shape=rows.shape[:-1])
        return str(both_passes(ring(CPU_CASES[0], mesh)).trace(rows, rows, rows, rows, lse).jaxpr).count(
            "ppermute"
        )

    assert kernels_and_transfers(4) == kernels_and_transfers(64) > 0


@pytest.mark.slow
@pytest.mark.parametrize("case", GPU_CASES, ids=str)
def test_a_ring_mapped_onto_one_device(case, backend):
    """`vmap` names an axis too, which lets one GPU stand for four."""
    if backend != "cpu" and jax.default_backend() == "cpu":
        pytest.skip("this installation of jax sees no GPU")
    if backend == "portable" and not why_unavailable("hopper"):
        pytest.skip("the ring picks the hopper backend here")
    attend = partial(context_parallel_attention, group="ring", **case.options)
    device = device_of(backend)
    with jax.default_device(jax.devices(device)[0]), served_by(backend, merging_backend(device)):
        stacks = [np.stack(split_sequence(x, 4, order=case.order)) for x in case.arrays().values()]
        results = jax.jit(jax.vmap(both_passes(attend), axis_name="ring"))(*stacks)
        case.check([np.asarray(join_sequence(list(np.asarray(x)), order=case.order)) for x in results])
