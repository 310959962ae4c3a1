"""For stand-ins for `_native.run` that take addresses."""

from twinattn import _native


def taking_tensors(run):
    """`run` takes (op, descriptions, numbers, scratch, capacity), all in the CPU's memory.

    It returns 0, or the bytes of scratch that it lacks.
    """

    def adapted(op, tensors, results, numbers, host):
        views = {name: _native.describe(f"{op}: {name}", t) for name, t in (tensors | results).items()}
        if size := run(op, views, numbers, 0, 0):
            scratch = host.empty_on_cpu((size,), (1,), host.byte_type)
            assert run(op, views, numbers, scratch.data_ptr(), size) == 0

    return adapted
