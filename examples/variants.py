"""Variants for `custom_attention`, in either framework. `python -m examples.variants` draws them."""

import math
from collections.abc import Callable
from typing import Any

from twinattn import expr
from twinattn.expr import Expr

Function = Callable[..., Expr]


def causal(b: Expr, h: Expr, i: Expr, j: Expr, *arrays: Any) -> Expr:
    return j <= i


def prefix_lm(b: Expr, h: Expr, i: Expr, j: Expr, prefix_lengths: Any) -> Expr:
    """Every token sees the whole prefix, and the rest is causal. `prefix_lengths` is (B,)."""
    return (j < prefix_lengths[b]) | (j <= i)


def documents(b: Expr, h: Expr, i: Expr, j: Expr, document_ids: Any) -> Expr:
    """Causal within each of the documents that are packed into a sequence. `document_ids` is (B, S)."""
    return (document_ids[b, i] == document_ids[b, j]) & (j <= i)


def dilated_window(taps: int, dilation: int = 1) -> Function:
    """A token sees itself and every `dilation`-th token before it, `taps` in all."""

    def mask(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return (j <= i) & (i - j < taps * dilation) & ((i - j) % dilation == 0)

    return mask


def neighbourhood(height: int, width: int, side: int) -> Function:
    """In an image stored row by row, a pixel sees a square of odd `side`, which stops at the border."""
    reach = side // 2

    def near(query: Expr, key: Expr, extent: int) -> Expr:
        return abs(expr.clip(query, reach, extent - 1 - reach) - key) <= reach

    def mask(b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return near(i // width, j // width, height) & near(i % width, j % width, width)

    return mask


def distance_buckets(buckets: int, max_distance: int) -> list[int]:
    """T5's bucket of each distance: half of them are exact, and the others grow geometrically."""
    exact = buckets // 2
    growth = (buckets - exact) / math.log(max_distance / exact)
    far = [exact + int(math.log(distance / exact) * growth) for distance in range(exact, max_distance + 1)]
    return [min(bucket, buckets - 1) for bucket in (*range(exact), *far)]


def relative_buckets(score: Expr, b: Expr, h: Expr, i: Expr, j: Expr, table: Any, bucket_of: Any) -> Expr:
    """Adds a learned (H, buckets) bias. Indices are clamped, so far tokens share `bucket_of`'s last entry."""
    return score + table[h, bucket_of[abs(i - j)]]


def softcap(cap: float) -> Function:
    def score(score: Expr, b: Expr, h: Expr, i: Expr, j: Expr) -> Expr:
        return cap * expr.tanh(score / cap)

    return score


def main() -> None:
    pictures = {
        "prefix-LM": expr.draw_mask(prefix_lm, 24, arrays=[[8]]),
        "documents": expr.draw_mask(documents, 24, arrays=[[[0] * 10 + [1] * 4 + [2] * 10]]),
        "dilated window": expr.draw_mask(dilated_window(4, 3), 24),
        "neighbourhood": expr.draw_mask(neighbourhood(5, 5, 3), 25),
    }
    for name, picture in pictures.items():
        print(f"{name}\n{picture}\n")


if __name__ == "__main__":
    main()
