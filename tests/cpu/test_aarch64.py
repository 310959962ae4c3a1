"""The AArch64 build of the kernels, cross-compiled and run under QEMU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import cases
from tests.support.accuracy import assert_accurate
from tests.support.cases import Shape, without
from tests.support.targets import TYPES_SERVED, expect

ROOT = Path(__file__).parents[2]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, (COMPILER, EMULATOR))), reason=f"needs {COMPILER} and {EMULATOR}"
    ),
]


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    """Builds the whole kernel library with CMake, and gives a function that links a program to it."""
    pytest.importorskip("cmake")
    cmake, folder = [sys.executable, "-m", "cmake"], tmp_path_factory.mktemp("aarch64")
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": COMPILER,
        "TWINATTN_MODULE": "OFF",
        "Python_EXECUTABLE": sys.executable,
    }
    configure = [*cmake, "-S", ROOT, "-B", folder, *(f"-D{name}={value}" for name, value in settings.items())]
    subprocess.run(configure, env=os.environ | {"TWINATTN_BACKENDS": "cpu"}, check=True)
    subprocess.run([*cmake, "--build", folder, "-j", "2"], check=True)

    def link(*sources):
        program = folder / Path(sources[0]).stem
        command = [COMPILER, "-std=c++17", "-static", "-pthread", "-I.", *sources, folder / "libkernels.a"]
        subprocess.run([*command, "-o", program], cwd=ROOT, check=True)
        return program

    return link


@pytest.fixture(scope="module")
def driver(link):
    return link("tests/cpu/aarch64_driver.cc")


@pytest.mark.parametrize("name", ["attention_test", "ops_test"])
def test_the_native_tests_pass(link, name):
    subprocess.run([EMULATOR, link(f"tests/native/{name}.cc", "tests/native/harness.cc")], check=True)


@pytest.mark.parametrize("dtype", TYPES_SERVED["cpu"], ids=str)
@pytest.mark.parametrize("shape", [Shape(1, 70, 139, 4, 2, 42), Shape(1, 1, 600, 4, 2, 32)], ids=str)
def test_forward_and_backward(driver, native, dtype, shape):
    case = without(cases.make(shape, dtype, "causal"), "dlse")
    command = [EMULATOR, driver, *map(str, (native.DTYPES.index(dtype.name), *shape[1:6]))]
    inputs = b"".join(case[name].tobytes() for name in ("q", "k", "v", "dout"))
    values = np.frombuffer(
        subprocess.run(command, input=inputs, capture_output=True, check=True).stdout, dtype
    )

    results = {}
    for name, like in {"out": "q", "dq": "q", "dk": "k", "dv": "v"}.items():
        results[name], values = values[: case[like].size].reshape(case[like].shape), values[case[like].size :]
    expected = expect(case)
    assert_accurate(results, {name: expected[name] for name in results})
