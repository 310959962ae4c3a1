"""Splits a call over a mesh along the axes that its op names, and gathers the others."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import NamedSharding, PartitionSpec

from twinattn._ops.sharding import MeshAxes, Splits
from twinattn.jax._batching import run_stacked
from twinattn.jax._launch import Call


def _splits(call: Call, operands: Sequence[Any]) -> Splits:
    """The name of an updated input stands for its result too."""
    shapes = {name: operand.shape for name, operand in zip(call.inputs, operands, strict=True)}
    return Splits(
        call.axes(operands), shapes | {name: shape for name, (shape, _) in call.results(operands).items()}
    )


def _choose(splits: Splits, mesh: Any, specs: dict[str, PartitionSpec]) -> dict[str, MeshAxes]:
    def given(name: str, axis: int) -> MeshAxes:
        spec = tuple(specs.get(name, ()))
        entry = spec[axis] if axis < len(spec) else None
        return entry if isinstance(entry, tuple) else () if entry is None else (entry,)

    return splits.choose(mesh.shape, given)


def _spec(splits: Splits, name: str, chosen: dict[str, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in splits.of(name, chosen)))


def _propagation_rule(call: Call, operands: Sequence[Any]) -> SdyShardingRule:
    """Query heads are the KV heads times a group."""
    splits = _splits(call, operands)
    mappings, unsplit, groups = [], [], {}
    for index, name in enumerate((*call.inputs, *call.wanted)):
        factors: list[Any] = []
        for axis, (letter, size) in enumerate(zip(splits.letters[name], splits.shapes[name], strict=True)):
            pieces = math.gcd(*splits.sizes[letter]) if letter else 1
            if letter is None or pieces <= 1:
                unsplit.append(f"whole_{index}_{axis}")
                factors.append(unsplit[-1])
            elif size == pieces:
                factors.append(letter)
            else:
                groups[f"{letter}_group"] = size // pieces
                factors.append(CompoundFactor(letter, f"{letter}_group"))
        mappings.append(ArrayMapping(*factors))
    count = len(operands)
    return SdyShardingRule(
        tuple(mappings[:count]), tuple(mappings[count:]), need_replication_factors=tuple(unsplit), **groups
    )


def _partition(call: Call, mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
    splits = _splits(call, operands)
    if mesh.empty:
        raise ValueError(f"{call.op.name}: sharded inputs must have a NamedSharding")
    arrays = dict(zip(call.wanted, results, strict=False)) | dict(zip(call.inputs, operands, strict=True))
    chosen = _choose(splits, mesh, {name: array.sharding.spec for name, array in arrays.items()})

    def run_shard(*shards: jax.Array) -> list[jax.Array]:
        totals = []
        for name, result in zip(call.wanted, run_stacked(call, *shards), strict=True):
            if summed := splits.summed(name, chosen):
                wide = jnp.promote_types(result.dtype, jnp.float32)
                result = jax.lax.psum(result.astype(wide), summed).astype(result.dtype)
            totals.append(result)
        return totals

    def shardings(names: Sequence[str]) -> list[NamedSharding]:
        return [NamedSharding(mesh, _spec(splits, name, chosen)) for name in names]

    return mesh, run_shard, shardings(call.wanted), tuple(shardings(call.inputs))


def _run_automatic(call: Call, *operands: jax.Array) -> list[jax.Array]:
    partitioned = custom_partitioning(lambda *arrays: run_stacked(call, *arrays))
    partitioned.def_partition(
        partial(_partition, call),
        infer_sharding_from_operands=lambda mesh, shapes, _: _partition(call, mesh, shapes, ())[2],
        sharding_rule=_propagation_rule(call, operands),
    )
    return partitioned(*operands)


def run_sharded(call: Call, *operands: jax.Array) -> list[jax.Array]:
    shardings = [jax.typeof(operand).sharding for operand in operands]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return _run_automatic(call, *operands)

    # With explicit axes, sharding is part of a result's type. A gradient or an update has its input's.
    splits = _splits(call, operands)
    given = {name: sharding.spec for name, sharding in zip(call.inputs, shardings, strict=True)}
    chosen, results = _choose(splits, mesh, given), []
    for name in call.wanted:
        spec = _spec(splits, name, chosen)
        if (source := given.get(name, given.get(name.removeprefix("d")))) is not None:
            spec = PartitionSpec(*tuple(spec)[: call.stacked], *tuple(source)[call.stacked :])
        results.append(NamedSharding(mesh, spec))
    run = partial(_run_automatic, call)
    return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=results)(*operands)
