import importlib

import pytest

from tests.support import frontends
from tests.support.targets import Target


@pytest.fixture
def target(request):
    """The portable backend on an emulated GPU, behind the PyTorch frontend. Takes (GPU, type)."""
    pytest.importorskip("torch")
    gpu, dtype = request.param
    with importlib.import_module("tests.emulator.device").emulating(gpu):
        yield Target(frontends.load("torch"), "portable", dtype)
