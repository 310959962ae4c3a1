"""Imports, signatures and `python -m twinattn`."""

import importlib
import inspect
import os
import subprocess
import sys

import pytest

from twinattn import _native
from twinattn.__main__ import main
from twinattn._ops.checks import BACKENDS
from twinattn._requirements import require_framework


def run_python(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_package_and_the_shared_checks_import_no_framework():
    code = "import sys, twinattn._native, twinattn._ops.cache; print({'torch', 'jax'} & set(sys.modules))"
    assert run_python(code) == "set()\n"


@pytest.mark.slow
def test_a_frontend_works_with_the_other_framework_absent(frontend):
    absent = "jax" if frontend.name == "torch" else "torch"
    hide = f"import sys; sys.modules['{absent}'] = None"
    report = run_python(f"{hide}; import runpy; runpy.run_module('twinattn', run_name='__main__')")
    assert f"twinattn.{absent} needs {absent}: pip install '{absent}>=" in report
    assert "forward and backward on cpu: ok" in report


def test_the_self_check_fails_on_wrong_results(frontend, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["twinattn"])
    assert main() == 0
    attention = frontend.api.attention
    monkeypatch.setattr(
        frontend.api, "attention", lambda *args, **keywords: attention(*args, **keywords) * 1.1
    )
    assert main() == 1
    assert "FAILED" in capsys.readouterr().out


def test_an_old_framework_is_refused(frontend):
    with pytest.raises(
        ImportError, match=f"needs a newer {frontend.name} than .*pip install '{frontend.name}>=99.0'"
    ):
        require_framework(frontend.name, (99, 0))


def test_a_folder_named_after_a_missing_framework_is_not_taken_for_it(tmp_path, monkeypatch):
    (tmp_path / "absent_framework").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="needs absent_framework: pip install"):
        require_framework("absent_framework", (1, 0))


def test_a_newer_ffi_than_jaxlib_offers_is_refused(monkeypatch):
    pytest.importorskip("jax")
    launch = importlib.import_module("twinattn.jax._launch")
    monkeypatch.setattr(_native, "xla_api_version", lambda: (0, 99))
    with pytest.raises(ImportError, match=r"built for XLA's FFI 0\.99, but jaxlib"):
        launch._check_ffi_version()


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_lowering_for_a_gpu_gives_the_call_or_says_what_to_build(platform):
    jax = pytest.importorskip("jax")
    q = jax.ShapeDtypeStruct((1, 8, 2, 16), "bfloat16")
    traced = jax.jit(importlib.import_module("twinattn.jax").attention).trace(q, q, q)
    if platform == _native.PLATFORMS[_native.GPU_PLATFORM]:
        assert "custom_call @twinattn" in traced.lower(lowering_platforms=(platform,)).as_text()
    else:
        with pytest.raises(ValueError, match=f"TWINATTN_BACKENDS={platform}"):
            traced.lower(lowering_platforms=(platform,))


def test_both_frontends_have_the_same_signatures():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    torch, jax = pytest.importorskip("twinattn.torch"), pytest.importorskip("twinattn.jax")
    assert set(torch.__all__) ^ set(jax.__all__) == {"scaled_dot_product_attention", "dot_product_attention"}
    for name in set(torch.__all__) & set(jax.__all__):
        assert parameters(getattr(torch, name)) == parameters(getattr(jax, name)), name
    assert parameters(jax.dot_product_attention) == parameters(sys.modules["jax"].nn.dot_product_attention)


def test_backend_codes_are_the_native_ones():
    assert BACKENDS[1:] == _native.BACKENDS[1:]
