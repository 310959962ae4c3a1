"""What the generated functions call, besides Triton's own."""

import triton
import triton.language as tl


@triton.jit
def clamped(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index counts from the end."""
    return tl.maximum(tl.minimum(tl.where(index < 0, index + size, index), size - 1), 0)


@triton.jit
def fetch(pointers: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """A load that Triton takes for arithmetic, so it may also run where its result is not needed.

    A load that Triton can see takes a stage of its pipeline, or forces its own layout on the whole softmax.
    """
    stored: tl.constexpr = pointers.dtype.scalar.element_ty
    if not HIDDEN:
        return tl.load(pointers)
    elif stored.primitive_bitwidth == 8:
        return tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=r,l", [pointers], tl.int32, True, 1)
    elif stored.primitive_bitwidth == 32:
        return tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];", "=r,l", [pointers], stored.value, True, 1
        )
    else:
        return tl.inline_asm_elementwise(
            "ld.global.nc.b64 $0, [$1];", "=l,l", [pointers], stored.value, True, 1
        )


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's own division truncates, so it is given no negative operand. Dividing by 0 gives 0."""
    x = tl.where(y < 0, -x, x)
    sign = x >> (x.dtype.primitive_bitwidth - 1)
    return tl.where(y == 0, 0, ((x ^ sign) // tl.maximum(tl.abs(y), 1)) ^ sign)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y == 0, 0, x - floor_divide(x, y) * y)


@triton.jit
def tanh(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    if COARSE:
        # One instruction, good to 11 bits.
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The series keeps a small x's relative accuracy.
        square = x * x
        series = 62 / 2835 - square * (1382 / 155925 - square * (21844 / 6081075))
        series = square * (square * (2 / 15 - square * (17 / 315 - square * series)) - 1 / 3)
        return tl.where(square < 0.16, x + x * series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def add_to(
    pointers: tl.tensor, dscore: tl.tensor, partial: tl.tensor, BY_I: tl.constexpr, BY_J: tl.constexpr
) -> None:
    """Sums first along each side on which the address stays the same."""
    terms = tl.where(dscore == 0, 0.0, dscore * partial)
    if not BY_I:
        terms = tl.sum(terms, 0, keep_dims=True)
    if not BY_J:
        terms = tl.sum(terms, 1, keep_dims=True)
    tl.atomic_add(pointers + tl.zeros(terms.shape, tl.int32), terms, terms != 0, sem="relaxed")
