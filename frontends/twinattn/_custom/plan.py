"""A GPU call's program: its launches with their machine code, as kernels/custom/plan.cu reads them."""

import hashlib
import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache as once
from itertools import repeat
from pathlib import Path

from twinattn._custom import cache
from twinattn._custom.cache import Binary
from twinattn._custom.encoding import text, words
from twinattn._custom.launches import Call, Launch
from twinattn._custom.parameters import encode_parameters, specialisation_of
from twinattn._custom.tilings import shared_memory, smaller

_ZERO, _LAUNCH = range(2)
_binaries: dict[str, Binary] = {}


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


def _compile(key: str, launch: Launch, architecture: str) -> None:
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise RuntimeError("custom_attention: Triton cannot compile for a GPU while TRITON_INTERPRET is 1")
    from twinattn._custom.compiler import compile_kernel

    _binaries[key] = compile_kernel(launch, architecture)
    cache.store(key, _binaries[key])


def binaries_of(launches: list[Launch], architecture: str) -> list[tuple[str, Binary]]:
    """Each with its key. Those that no cache holds are compiled side by side."""
    keys = [_key(launch, architecture) for launch in launches]
    for key in keys:
        if key not in _binaries and (binary := cache.load(key)):
            _binaries[key] = binary
    if missing := {key: launch for key, launch in zip(keys, launches, strict=True) if key not in _binaries}:
        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(_compile, missing, missing.values(), repeat(architecture)))
    return [(key, _binaries[key]) for key in keys]


def fitting_launches(call: Call) -> list[tuple[Launch, str, Binary]]:
    """With the first tilings that fit the GPU's shared memory."""
    tilings, limit = call.kernels(), shared_memory(call.architecture)
    while True:
        launches = call.launches(tilings)
        binaries = binaries_of(launches, call.architecture)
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
