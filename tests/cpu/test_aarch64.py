"""The NEON build of the attention kernels, cross-compiled and run under QEMU."""

import runpy
import shutil
import subprocess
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
def driver(tmp_path_factory):
    manifest = runpy.run_path(str(ROOT / "kernels/build.bzl"))
    flags = [
        *manifest["HOST_FLAGS"],
        *manifest["ISA_FLAGS"],
        "-DTWINATTN_ISA=baseline",
        "-static",
        f"-I{ROOT}",
    ]
    sources = [*ROOT.glob("kernels/cpu/*.cc"), *ROOT.glob("kernels/attention/cpu/*.cc")]
    program = tmp_path_factory.mktemp("aarch64") / "driver"
    subprocess.run(
        [COMPILER, *flags, *sources, ROOT / "tests/cpu/aarch64_driver.cc", "-o", program], check=True
    )
    return program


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
