"""Splits a call over a mesh along the axes that its op names, and gathers the others."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import NamedSharding, PartitionSpec

from twinattn._ops.op import extents
from twinattn.jax._batching import run_stacked
from twinattn.jax._launch import Call


def _mesh_axes(spec: PartitionSpec, axis: int) -> tuple[str, ...]:
    entry = tuple(spec)[axis] if axis < len(spec) else None
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


class _Layout:
    """The letters of every axis of a call. An axis that broadcasts, or is needed whole, has None."""

    def __init__(self, call: Call, operands: Sequence[Any]) -> None:
        axes = call.axes(operands)
        self.names = (*call.inputs, *call.wanted)
        self.shapes = [operand.shape for operand in operands]
        self.shapes += [shape for shape, _ in call.results(operands).values()]
        self.letters = [
            [
                letter if letter.isalpha() and size > 1 else None
                for letter, size in zip(axes[name], shape, strict=True)
            ]
            for name, shape in zip(self.names, self.shapes, strict=True)
        ]
        # The most pieces that a letter splits into. For heads, that is the number of KV heads.
        self.pieces = dict.fromkeys(extents(axes, dict(zip(self.names, self.shapes, strict=True))), 0)
        for letters, shape in zip(self.letters, self.shapes, strict=True):
            for letter, size in zip(letters, shape, strict=True):
                if letter:
                    self.pieces[letter] = math.gcd(self.pieces[letter], size)

    def split(self, mesh: Any, specs: Sequence[PartitionSpec]) -> dict[str, tuple[str, ...]]:
        """Each letter's mesh axes: those of the first array sharded along it, as far as they divide it."""
        chosen: dict[str, tuple[str, ...]] = {}
        for letters, spec in zip(self.letters, specs, strict=False):
            for axis, letter in enumerate(letters):
                if letter is None or chosen.get(letter):
                    continue
                taken = {name for names in chosen.values() for name in names}
                names = tuple(name for name in _mesh_axes(spec, axis) if name not in taken)
                while self.pieces[letter] % math.prod(mesh.shape[name] for name in names):
                    names = names[:-1]
                chosen[letter] = names
        return chosen

    def specs(self, split: dict[str, tuple[str, ...]]) -> list[PartitionSpec]:
        return [
            PartitionSpec(*(split.get(letter or "") or None for letter in letters))
            for letters in self.letters
        ]


def _propagation_rule(call: Call, operands: Sequence[Any]) -> SdyShardingRule:
    layout = _Layout(call, operands)
    mappings, unsplit, sizes = [], [], {}
    for index, (letters, shape) in enumerate(zip(layout.letters, layout.shapes, strict=True)):
        factors: list[Any] = []
        for axis, (letter, size) in enumerate(zip(letters, shape, strict=True)):
            if letter is None or layout.pieces[letter] == 1:
                unsplit.append(f"whole_{index}_{axis}")
                factors.append(unsplit[-1])
            elif size == layout.pieces[letter]:
                factors.append(letter)
            else:
                group = f"{letter}_group_{size}"
                sizes[group] = size // layout.pieces[letter]
                factors.append(CompoundFactor(letter, group))
        mappings.append(ArrayMapping(*factors))
    count = len(operands)
    return SdyShardingRule(
        tuple(mappings[:count]), tuple(mappings[count:]), need_replication_factors=tuple(unsplit), **sizes
    )


def _partition(call: Call, mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
    layout, count = _Layout(call, operands), len(operands)
    if mesh.empty:
        # Shardings that name no mesh: every device computes everything.
        whole = jax.sharding.NamedSharding(
            jax.sharding.Mesh(operands[0].sharding._device_assignment, "all"), PartitionSpec()
        )
        return whole.mesh, partial(run_stacked, call), [whole] * len(results), (whole,) * count
    split = layout.split(mesh, [array.sharding.spec for array in (*operands, *results)])
    shardings = [NamedSharding(mesh, spec) for spec in layout.specs(split)]

    def run_shard(*shards: jax.Array) -> list[jax.Array]:
        totals = []
        for letters, result in zip(layout.letters[count:], run_stacked(call, *shards), strict=True):
            summed = tuple(name for letter, names in split.items() if letter not in letters for name in names)
            if summed:
                wide = jax.numpy.promote_types(result.dtype, "float32")
                result = jax.lax.psum(result.astype(wide), summed).astype(result.dtype)
            totals.append(result)
        return totals

    return mesh, run_shard, shardings[count:], tuple(shardings[:count])


def _run_automatic(call: Call, *operands: jax.Array) -> list[jax.Array]:
    def results_of(mesh: Any, shapes: Sequence[Any], _: Any) -> list[NamedSharding]:
        layout = _Layout(call, shapes)
        split = layout.split(mesh, [shape.sharding.spec for shape in shapes])
        return [NamedSharding(mesh, spec) for spec in layout.specs(split)[len(shapes) :]]

    partitioned = custom_partitioning(lambda *arrays: run_stacked(call, *arrays))
    partitioned.def_partition(
        partial(_partition, call),
        infer_sharding_from_operands=results_of,
        sharding_rule=_propagation_rule(call, operands),
    )
    return partitioned(*operands)


def run_sharded(call: Call, *operands: jax.Array) -> list[jax.Array]:
    types = [jax.typeof(operand).sharding for operand in operands]
    mesh = next((sharding.mesh for sharding in types if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return _run_automatic(call, *operands)

    # With explicit axes, sharding is part of a result's type. A gradient or an update has its input's.
    layout = _Layout(call, operands)
    specs = layout.specs(layout.split(mesh, [sharding.spec for sharding in types]))[len(operands) :]
    given = dict(zip(call.inputs, types, strict=True))
    results = []
    for name, spec in zip(call.wanted, specs, strict=True):
        source = given.get(name) or (given.get(name[1:]) if name.startswith("d") else None)
        if source is not None:
            spec = PartitionSpec(*tuple(spec)[: call.stacked], *tuple(source.spec)[call.stacked :])
        results.append(NamedSharding(mesh, spec))
    run = partial(_run_automatic, call)
    return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=results)(*operands)
