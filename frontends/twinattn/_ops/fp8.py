"""Rounding to FP8, in float32 arithmetic. `xp` is `torch` or `jax.numpy`.

A cast there and back would not do: XLA removes it, and Triton lacks E4M3 on older GPUs.
"""

from typing import Any, NamedTuple

from twinattn._ops.op import Array

_EXPONENT_BITS = 0x7F800000
# Below this a scale could overflow float32.
_SMALLEST_AMAX = 2.0**-100


class Format(NamedTuple):
    largest: float
    smallest_normal: float
    epsilon: float


E4M3 = Format(448.0, 2.0**-6, 2.0**-3)
E5M2 = Format(57344.0, 2.0**-14, 2.0**-2)

# The arrays of unfused attention whose values are rounded to E4M3, and whose gradients are rounded to E5M2.
ROUNDED_VALUES = ("q", "k", "v", "weights", "out")
ROUNDED_GRADIENTS = ("out", "scores", "q", "k", "v")


def largest_magnitude(xp: Any, x: Array) -> Array:
    """Among the finite elements of an array that is not empty."""
    return xp.amax(xp.where(xp.isfinite(x), xp.abs(x), 0))


def scale_for(xp: Any, amax: Array, fp8: Format) -> Array:
    """What maps `amax` to the format's largest value; 1 for an `amax` of 0."""
    return xp.where(amax == 0, 1, xp.full_like(amax, fp8.largest) / xp.clip(amax, _SMALLEST_AMAX, None))


def quantize(xp: Any, x: Array, scale: Array, fp8: Format) -> Array:
    """`x * scale`, saturated and rounded to nearest even. `x` and the result are float32."""
    scaled = xp.clip(x * scale, -fp8.largest, fp8.largest)
    power = (scaled.view(xp.int32) & _EXPONENT_BITS).view(xp.float32)
    spacing = xp.clip(power, fp8.smallest_normal, None) * fp8.epsilon
    return xp.round(scaled / spacing) * spacing


def round_trip(xp: Any, x: Array, scale: Array, fp8: Format) -> Array:
    """NaN and Inf pass through, so that a loss scaler still sees an overflow."""
    return xp.where(xp.isfinite(x), quantize(xp, x, scale, fp8) / scale, x)


def round_with_current_scale(xp: Any, x: Array, fp8: Format) -> Array:
    if 0 in x.shape:
        return x
    return round_trip(xp, x, scale_for(xp, largest_magnitude(xp, x), fp8), fp8)
