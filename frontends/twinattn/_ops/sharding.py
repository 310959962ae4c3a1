"""How a call is split over a mesh of devices."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from twinattn._ops.op import Axes, Shape, extents

# A mesh axis is a name in JAX and an index in PyTorch.
MeshAxes = tuple[Any, ...]


class Splits:
    """The axes along which the inputs and results of one call can be split."""

    def __init__(self, axes: Axes, shapes: dict[str, Shape]) -> None:
        self.shapes = shapes
        # None for an axis that broadcasts, or that the op needs whole.
        self.letters = {
            name: [
                letter if letter.isalpha() and size != 1 else None
                for letter, size in zip(axes[name], shape, strict=True)
            ]
            for name, shape in shapes.items()
        }
        self.sizes: dict[str, list[int]] = {letter: [] for letter in extents(axes, shapes)}
        for name, shape in shapes.items():
            for letter, size in zip(self.letters[name], shape, strict=True):
                if letter:
                    self.sizes[letter].append(size)

    def choose(
        self, mesh_sizes: Mapping[Any, int], given: Callable[[str, int], MeshAxes]
    ) -> dict[str, MeshAxes]:
        """Each letter's mesh axes: those `given` for the first array that is sharded along it.

        They must divide every size of the letter, the KV heads too; those that do not are dropped.
        """
        chosen: dict[str, MeshAxes] = {}
        for name, letters in self.letters.items():
            for axis, letter in enumerate(letters):
                if letter is None or chosen.get(letter):
                    continue
                taken = {mesh_axis for used in chosen.values() for mesh_axis in used}
                mesh_axes = tuple(mesh_axis for mesh_axis in given(name, axis) if mesh_axis not in taken)
                while any(size % math.prod(mesh_sizes[m] for m in mesh_axes) for size in self.sizes[letter]):
                    mesh_axes = mesh_axes[:-1]
                chosen[letter] = mesh_axes
        return chosen

    def of(self, name: str, chosen: dict[str, MeshAxes]) -> list[MeshAxes]:
        """The mesh axes of each axis of an array."""
        return [chosen.get(letter or "", ()) for letter in self.letters[name]]

    def summed(self, name: str, chosen: dict[str, MeshAxes]) -> MeshAxes:
        """The mesh axes along which each device holds one term of a result."""
        return tuple(
            m for letter, mesh_axes in chosen.items() if letter not in self.letters[name] for m in mesh_axes
        )
