import importlib

import pytest

ISAS = ("baseline", "avx2", "avx512", "avx512bf16")


@pytest.fixture
def native():
    return importlib.import_module("twinattn._native")


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch, native):
    """Caps the instruction set for one test."""
    monkeypatch.delenv("TWINATTN_CPU_ISA", raising=False)
    if ISAS.index(request.param) > ISAS.index(native.cpu_isa()):
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("TWINATTN_CPU_ISA", request.param)
    assert native.cpu_isa() == request.param
    return request.param
