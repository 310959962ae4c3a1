"""A GPU call's program: its launches with their machine code, as kernels/custom/plan.cu reads them."""

import contextlib
import gc
import hashlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from functools import cache as once
from pathlib import Path

from twinattn._custom import cache
from twinattn._custom.cache import Binary
from twinattn._custom.encoding import text, words
from twinattn._custom.launches import Call, Launch
from twinattn._custom.parameters import encode_parameters, specialisation_of
from twinattn._custom.tilings import shared_memory, smaller

_ZERO, _LAUNCH = range(2)
_binaries: dict[str, Binary] = {}
# Triton parses Python source, which Python 3.11 cannot do on two threads at once.
_compiling = threading.Lock()


@once
def _toolchain() -> bytes:
    """Stands for Triton's release and our own source. Finding it does not import Triton."""
    triton = importlib.util.find_spec("triton")
    if triton is None or triton.origin is None:
        raise ModuleNotFoundError(
            "custom_attention: on a GPU it needs Triton: pip install 'twinattn[triton]'", name="triton"
        )
    files = [Path(triton.origin), *sorted(Path(__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _key(launch: Launch, architecture: str) -> str:
    arguments = {name: specialisation_of(argument) for name, argument in launch.arguments.items()}
    described = (architecture, launch.kernel, arguments, launch.functions, launch.constants, launch.tiling)
    return hashlib.sha256(_toolchain() + repr(described).encode()).hexdigest()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A compilation would set off full collections, and freeing an old graph or module breaks a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _compile(key: str, launch: Launch, architecture: str) -> Binary:
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise RuntimeError("custom_attention: Triton cannot compile for a GPU while TRITON_INTERPRET is 1")
    with _without_collection():
        from twinattn._custom.compiler import compile_kernel

        binary = compile_kernel(launch, architecture)
    cache.store(key, binary)
    return binary


def _binary_of(launch: Launch, architecture: str) -> tuple[str, Binary]:
    """Also returns its key."""
    key = _key(launch, architecture)
    with _compiling:
        if key not in _binaries:
            _binaries[key] = cache.load(key) or _compile(key, launch, architecture)
    return key, _binaries[key]


def fitting_launches(call: Call) -> list[tuple[Launch, str, Binary]]:
    """With the first tilings that fit the GPU's shared memory."""
    tilings, limit = call.kernels(), shared_memory(call.architecture)
    while True:
        launches = call.launches(tilings)
        binaries = [_binary_of(launch, call.architecture) for launch in launches]
        needs = {binary.name: binary.shared_bytes for _, binary in binaries}
        kernel = next((name for name in tilings if needs.get(name, 0) > limit), None)
        if kernel is None:
            return [(launch, *found) for launch, found in zip(launches, binaries, strict=True)]
        if (tiling := smaller(tilings[kernel])) is None:
            raise ValueError(
                f"custom_attention: these functions need {needs[kernel]} bytes of shared memory, "
                f"but {call.architecture} has {limit}"
            )
        tilings[kernel] = tiling


def gpu_program(call: Call) -> bytes:
    launches = fitting_launches(call)
    parts = [words(call.scratch_bytes)]
    parts += [words(_ZERO) + text(name) for name in call.views if name.startswith("darray")]
    for launch, key, binary in launches:
        parts.append(words(_LAUNCH, launch.programs, binary.threads, binary.shared_bytes))
        parts += [text(key), text(binary.name), text(binary.code)]
        parts.append(encode_parameters(tuple(launch.arguments[n] for n in binary.arguments), binary.maps))
    return b"".join(parts)
