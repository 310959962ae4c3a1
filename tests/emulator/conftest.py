import pytest

pytest.importorskip("torch")

from tests.emulator.device import emulating
from tests.support import frontends


@pytest.fixture
def emulated(request):
    """The PyTorch adapter on CPU tensors, served by the emulated GPU that the test's parameter names."""
    with emulating(request.param):
        yield frontends.load("torch")
