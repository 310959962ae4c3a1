"""A launch's arguments as Triton types them, and as kernels/custom/plan.cu passes them."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

from twinattn._custom.encoding import text, words
from twinattn._custom.launches import Map, Number, Pointer, element_bytes

_VALUE, _TENSOR, _SCRATCH, _MAP = range(4)
# Triton appends pointers to two kinds of scratch, which these kernels do not use.
_TRAILING = 2
# The map itself, then four sizes and four strides.
_PER_MAP = 9


def leaves(argument: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if type(argument) is tuple:
        for index, part in enumerate(argument):
            yield from leaves(part, (*path, index))
    else:
        yield path, argument


def signature_of(argument: Any) -> Any:
    if isinstance(argument, Map):
        return f"tensordesc<{argument.type}[1, 1, {argument.rows}, {argument.width}]>"
    if isinstance(argument, Pointer | Number):
        return "*" * isinstance(argument, Pointer) + argument.type
    return "constexpr" if argument is None else tuple(map(signature_of, argument))


def specialisation_of(argument: Any) -> Any:
    """All that the compiler learns of an argument."""
    return signature_of(argument), [getattr(leaf, "multiple_of", 1) for _, leaf in leaves(argument)]


def parameter_count(arguments: Iterable[Any]) -> int:
    return _TRAILING + sum(_PER_MAP if isinstance(each, Map) else each is not None for each in arguments)


def _address(target: str | int) -> bytes:
    return words(_TENSOR) + text(target) if isinstance(target, str) else words(_SCRATCH, target)


def _map(argument: Map, swizzle: int, *box: int) -> bytes:
    size = element_bytes(argument.view.dtype)
    # An axis cannot be empty, and must have a valid stride even if it has one index.
    shape = [max(extent, 1) for extent in argument.view.shape]
    steps = zip(shape[:3], argument.view.strides, strict=False)
    strides = [
        stride if extent > 1 and 0 not in argument.view.shape else 16 // size for extent, stride in steps
    ]
    described = words(size, swizzle, *shape[::-1], *(size * stride for stride in strides[::-1]), *box[::-1])
    numbers = [words(_VALUE, value) for value in (*shape, *strides, 1)]
    return b"".join([words(_MAP), _address(argument.target), described, *numbers])


def encode_parameters(arguments: tuple[Any, ...], maps: list[list[int]]) -> bytes:
    """`maps` holds the swizzle and the box that Triton chose for each Map."""
    flat = [leaf for _, leaf in leaves(arguments)]
    parts, chosen = [words(parameter_count(flat))], iter(maps)
    for leaf in flat:
        if isinstance(leaf, Map):
            parts.append(_map(leaf, *next(chosen)))
        elif isinstance(leaf, Pointer):
            parts.append(_address(leaf.target))
        elif leaf is not None:
            parts.append(struct.pack("=qf4x" if leaf.type == "fp32" else "=qq", _VALUE, leaf.value))
    return b"".join(parts) + words(_VALUE, 0) * _TRAILING
