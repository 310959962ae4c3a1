"""The same PyTorch tensor, laid out in other ways. The gaps hold NaN, or ones where the type has no NaN."""

KINDS = (
    "contiguous",
    "heads_first",
    "reversed_axes",
    "sliced",
    "unaligned_rows",
    "odd_offset",
    "every_other",
)


def restride(tensor, kind):
    def filler(*shape):
        return tensor.new_full(shape, float("nan") if tensor.is_floating_point() else 1)

    *leading, last = tensor.shape
    if kind == "contiguous":
        return tensor
    if kind == "heads_first":
        return tensor.movedim(tensor.ndim - 2, 0).contiguous().movedim(0, tensor.ndim - 2)
    if kind == "reversed_axes":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.permute(axes).contiguous().permute(axes)
    if kind == "sliced":
        view = filler(*leading, last + 16)[..., 8 : last + 8]
    elif kind == "unaligned_rows":
        view = filler(*leading, last + 3)[..., :last]
    elif kind == "odd_offset":
        view = filler(tensor.numel() + 1)[1:].view(tensor.shape)
    else:
        view = filler(*leading, 2 * last)[..., ::2]
    return view.copy_(tensor)


def restrided(frontend, case, **kinds):
    """The named arrays of a case, as tensors of those kinds."""
    return {name: restride(frontend.array(case[name]), kind) for name, kind in kinds.items()}
