"""The checks of context parallelism, and the order in which devices hold a sequence."""

from collections.abc import Callable
from typing import Any

from twinattn._ops.attention_checks import prepare_attention
from twinattn._ops.checks import Checker
from twinattn._ops.op import Array, Arrays, Numbers

ORDERS = ("contiguous", "zigzag")

Concatenate = Callable[[list[Array], int], Array]


def _is_zigzag(check: Checker, order: Any) -> bool:
    return ORDERS[check.choice("order", order, ORDERS)] == "zigzag"


def check_lengths(check: Checker, q: Array, k: Array, zigzag: bool, numbers: Numbers) -> None:
    if not numbers.get("causal"):
        return
    queries, keys = q.shape[1], k.shape[1]
    if check.known(queries != keys):
        check.wrong_value(f"causal needs q and k of one length, got {queries} and {keys} tokens")
    if zigzag and check.known(queries % 2 != 0):
        check.wrong_value(f"q must hold two equal chunks in zigzag order, got {queries} tokens")


def prepare_ring(
    check: Checker, q: Any, k: Any, v: Any, order: Any, **keywords: Any
) -> tuple[Arrays, Numbers, bool]:
    """Returns the attention op's arguments, and whether the order is zigzag."""
    arrays, numbers = prepare_attention(check, q, k, v, **keywords)
    zigzag = _is_zigzag(check, order)
    check_lengths(check, arrays["q"], arrays["k"], zigzag, numbers)
    return arrays, numbers, zigzag


def _axis(check: Checker, name: str, array: Array, axis: Any) -> int:
    if array.ndim == 0:
        check.wrong_value(f"{name} must have an axis of tokens, got shape ()")
    return check.integer("axis", axis, -array.ndim, array.ndim - 1) % array.ndim


def _chunks(check: Checker, name: str, array: Array, count: int, axis: int) -> list[Array]:
    length = array.shape[axis]
    if length % count != 0:
        check.wrong_value(
            f"{name}'s axis {axis} must divide into {count} equal chunks, got shape {tuple(array.shape)}"
        )
    size, before = length // count, (slice(None),) * axis
    return [array[(*before, slice(index * size, (index + 1) * size))] for index in range(count)]


def split(check: Checker, concatenate: Concatenate, x: Any, parts: Any, order: Any, axis: Any) -> list[Array]:
    x, parts = check.array("x", x), check.integer("parts", parts, 1)
    axis = _axis(check, "x", x, axis)
    if not _is_zigzag(check, order):
        return _chunks(check, "x", x, parts, axis)
    chunks = _chunks(check, "x", x, 2 * parts, axis)
    return [concatenate([chunks[rank], chunks[-1 - rank]], axis) for rank in range(parts)]


def join(check: Checker, concatenate: Concatenate, slices: Any, order: Any, axis: Any) -> Array:
    if not isinstance(slices, (list, tuple)):
        check.wrong_type(f"slices must be a list of arrays, got {check.kind_of(slices)}")
    if not slices:
        check.wrong_value("slices must hold at least 1 array, got 0")
    first, checked = check.array("slices[0]", slices[0]), []
    for index, part in enumerate(slices):
        name = f"slices[{index}]"
        checked.append(
            check.shape(name, check.like(name, part, "slices[0]", first), first.shape, "slices[0].shape")
        )
    axis = _axis(check, "slices[0]", first, axis)
    if not _is_zigzag(check, order):
        return concatenate(checked, axis)
    halves = [_chunks(check, "slices[0]", part, 2, axis) for part in checked]
    return concatenate([early for early, _ in halves] + [late for _, late in reversed(halves)], axis)
