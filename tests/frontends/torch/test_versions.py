"""A PyTorch that lacks the private names we use is served through public ones."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import twinattn.torch

# The names are gone only while twinattn binds them, since PyTorch itself needs them.
WITHOUT = """
import sys, torch, pytest
import torch._dynamo
hidden = []
for path in sys.argv[1].split():
    owner, _, name = path.rpartition(".")
    owner = eval(owner)
    if hasattr(owner, name):
        hidden.append((owner, name, getattr(owner, name)))
        delattr(owner, name)
import twinattn.torch
for owner, name, value in hidden:
    setattr(owner, name, value)
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-m", "not gpu", *sys.argv[2:]]))
"""
MISSING = {
    "state": "torch._C._are_functorch_transforms_active torch._C._len_torch_dispatch_stack "
    "torch._C._is_tracing torch._C._is_any_autocast_enabled torch._C._cuda_getCurrentRawStream "
    "torch.autograd.forward_ad._current_level torch.compiler._is_compiling_flag "
    "torch.autograd.profiler._is_profiler_enabled",
    "allocators": "torch._C._dynamo.guards._empty_strided_cpu torch._C._dynamo.guards._empty_strided_cuda",
    "single level": "torch._functorch.utils.enable_single_level_autograd_function",
}


@pytest.mark.slow
@pytest.mark.parametrize("names", MISSING.values(), ids=MISSING)
def test_without_private_names(names):
    tests = [
        str(Path(__file__).with_name("test_autograd.py")),
        "-k",
        "func_grad or vmap_of or nested or autocast",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT, names, *tests], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]


def test_private_names_stay_in_one_module():
    private = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]")
    files = Path(twinattn.torch.__file__).parent.glob("*.py")
    found = {path.name for path in files if private.search(path.read_text().replace("twinattn.torch", ""))}
    assert found <= {"_private.py"}
