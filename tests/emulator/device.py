"""Sends the PyTorch frontend's calls on CPU tensors to the GPU kernels, built for the host."""

import contextlib
import ctypes
import fcntl
import functools
import itertools
import re
import subprocess
import zlib
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

from tests.support.native import taking_tensors
from twinattn import _native

ROOT = Path(__file__).parents[2]
# Each GPU's warp width, and the KB of shared memory that one block can have.
GPUS = {"sm_80": (32, 163), "sm_86": (32, 99), "sm_90": (32, 227), "gfx90a": (64, 64), "gfx942": (64, 64)}


def attention_backend(gpu):
    return "hopper" if gpu == "sm_90" else "portable"


@functools.cache
def _library(width, leave_out):
    folder, name = ROOT / "build" / "emulator", f"library-{zlib.crc32(leave_out.encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        variables = [f"WIDTH={width}", f"NAME={name}", f"LEAVE_OUT={leave_out}"]
        subprocess.run(
            ["make", "-s", "-j2", "-f", "tests/emulator/Makefile", *variables], cwd=ROOT, check=True
        )
    library = ctypes.CDLL(str(folder / str(width) / f"{name}.so"))
    library.run.restype, library.served.restype, library.last_error.restype = c_int64, c_uint64, c_char_p
    library.schedule_name.restype, library.times_scheduled.restype = c_char_p, c_uint64
    return library


def with_source_lines(library, fault):
    """The text of a fault, with each stack of offsets turned into the kernels' files and lines."""

    @functools.cache
    def place(offsets):
        command = ["addr2line", "-i", "-e", library._name, *offsets.split(" @")[1:]]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        own = [line for line in lines if not re.search(r"emulator/(host/|\w+\.(cc|h):)", line)]
        return " at " + " < ".join(re.findall(r"(\w+\.(?:h|cu):\d+)", "\n".join(own)))

    return re.sub(r"( @[0-9a-f]+)+", lambda stack: place(stack[0]), fault.decode())


def _run(library, op, tensors, numbers, scratch, capacity):
    names = {name: name.encode() for name in (*tensors, *numbers)}
    for name, view in tensors.items():
        if view is not None:
            address, dtype, _, shape, strides = view
            axes = c_int64 * len(shape)
            library.add_tensor(
                names[name], c_void_p(address), dtype, len(shape), axes(*shape), axes(*strides)
            )
    for name, value in numbers.items():
        if value is not None:
            library.add_number(names[name], c_double(value))
    result = library.run(op.encode(), c_void_p(scratch), c_size_t(capacity))
    if result < 0:
        raise (ValueError, TypeError, RuntimeError)[-1 - result](
            with_source_lines(library, library.last_error())
        )
    return result


@contextlib.contextmanager
def emulating(gpu, *, multiprocessors=4, seed=0, leave_out=None):
    """`seed` picks the order in which warps run. Sources whose paths match `leave_out` are not built.

    Attention has only the backend that `gpu` would choose for 16-bit inputs. Both have the sparse kernels.
    """
    width, shared_kb = GPUS[gpu]
    other_backend = "attention/portable/([^s]|s[^p])" if attention_backend(gpu) == "hopper" else "hopper"
    library = _library(width, "|".join(filter(None, [other_backend, leave_out])))
    capability = int(gpu[3:]) if gpu.startswith("sm_") else 0
    library.configure(gpu.encode(), capability, multiprocessors, shared_kb * 1024, seed)
    library.flush_subnormals(gpu == "gfx90a")

    def calls_served():
        return {name: library.served(code) for code, name in enumerate(_native.BACKENDS)}

    def schedules_run():
        names = itertools.takewhile(bool, map(library.schedule_name, map(c_size_t, itertools.count())))
        return {name.decode(): library.times_scheduled(kind) for kind, name in enumerate(names)}

    run = taking_tensors(functools.partial(_run, library))
    with (
        mock.patch.multiple(_native, run=run, calls_served=calls_served, schedules_run=schedules_run),
        mock.patch("twinattn._ops.derivatives.fused._on_hopper", lambda *_: gpu == "sm_90"),
    ):
        yield library
