"""One way to call either frontend with NumPy arrays and get NumPy arrays back."""

import contextlib
import functools
import importlib
from unittest import mock

import numpy as np

from tests.support.dtypes import BFLOAT16, FLOAT8, FLOAT64
from twinattn import _native

NAMES = ("torch", "jax")
# PyTorch exchanges these with NumPy only as integers.
_AS_INTEGERS = {BFLOAT16: "int16", FLOAT8: "uint8"}


def _as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


class Frontend:
    """`device` is "cpu" or "cuda". `api` is the twinattn module, and `xp` is `torch` or `jax.numpy`."""

    name: str

    def __init__(self, device):
        self.device = device

    @property
    def api(self):
        return importlib.import_module(f"twinattn.{self.name}")

    def call(self, function, **arguments):
        """Calls `function`, or the public function of that name. Returns an array or a tuple of them."""
        results, _ = self.vjp(function, arguments)
        return results if len(results) > 1 else results[0]

    def vjp(self, function, arguments, cotangents=(), wrt=()):
        """Returns a tuple of results, and a dict of the gradients of the arguments named in `wrt`.

        `cotangents` follows the results; a missing one or None leaves that result out of the loss.
        """
        function = getattr(self.api, function) if isinstance(function, str) else function
        return self._vjp(lambda **keywords: _as_tuple(function(**keywords)), arguments, cotangents, wrt)


class Torch(Frontend):
    """Runs eagerly. Arguments that are tensors already keep their strides."""

    name = "torch"
    invalid_index_error = ValueError

    def __init__(self, device):
        super().__init__(device)
        self.xp = importlib.import_module("torch")
        self.allocated_bytes = 0  # for outputs and scratch, in all calls so far

    def has_device(self):
        return self.device == "cpu" or self.xp.cuda.is_available()

    def array(self, value):
        if isinstance(value, tuple | list):
            return type(value)(map(self.array, value))
        if not isinstance(value, np.ndarray):
            return value
        if integer := _AS_INTEGERS.get(value.dtype):
            return self.array(value.view(integer)).view(getattr(self.xp, value.dtype.name))
        return self.xp.from_numpy(value.copy()).to(self.device)

    def numpy(self, tensor):
        for dtype, integer in _AS_INTEGERS.items():
            if tensor.dtype == getattr(self.xp, dtype.name):
                return self.numpy(tensor.detach().view(getattr(self.xp, integer))).view(dtype)
        return tensor.detach().cpu().numpy()

    @contextlib.contextmanager
    def poisoned_allocations(self):
        """Fills new outputs and scratch with NaN's bits, so that whatever a kernel leaves unwritten shows."""
        torch = self.xp

        def poisoning(allocate):
            def allocate_poisoned(*args, **kwargs):
                tensor = allocate(*args, **kwargs)
                if tensor.device.type == self.device:
                    tensor.untyped_storage().fill_(0xFF)
                    self.allocated_bytes += tensor.untyped_storage().nbytes()
                return tensor

            return allocate_poisoned

        allocators = {torch: ["empty", "empty_like", "empty_strided"]}
        allocators[torch.Tensor] = ["new_empty", "new_empty_strided"]
        allocators[_native] = ["empty_like"]
        run = _native.run

        def run_on_poisoned_scratch(*arguments):
            *call, host = arguments
            quick = {
                name: poisoning(getattr(host, name)) for name in ("empty_on_cpu", "empty_on_current_gpu")
            }
            run(*call, host._replace(**quick))

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(_native, "run", run_on_poisoned_scratch))
            for owner, names in allocators.items():
                for name in names:
                    stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
            yield

    def _vjp(self, function, arguments, cotangents, wrt):
        arguments = {name: self.array(value) for name, value in arguments.items()}
        arguments |= {name: arguments[name].detach().requires_grad_() for name in wrt}
        gradients = ()
        with self.poisoned_allocations():
            results = function(**arguments)
            if wrt:
                used = [
                    (r, self.array(c)) for r, c in zip(results, cotangents, strict=False) if c is not None
                ]
                outputs, seeds = zip(*used, strict=True)
                gradients = self.xp.autograd.grad(outputs, [arguments[name] for name in wrt], seeds)
        return tuple(map(self.numpy, results)), dict(zip(wrt, map(self.numpy, gradients), strict=True))


class Jax(Frontend):
    """Runs under `jit`, tracing every array. Float64 arguments turn 64-bit mode on for the call."""

    name = "jax"

    def __init__(self, device):
        super().__init__(device)
        self.jax = importlib.import_module("jax")
        self.xp = self.jax.numpy
        self.invalid_index_error = self.jax.errors.JaxRuntimeError

    def has_device(self):
        return self.device == "cpu" or self.jax.default_backend() != "cpu"

    def array(self, value):
        return self.jax.device_put(value, self.jax.devices("cpu" if self.device == "cpu" else "gpu")[0])

    def numpy(self, array):
        return np.array(array)

    def _vjp(self, function, arguments, cotangents, wrt):
        jax = self.jax

        def holds_arrays(value):
            return any(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(value))

        def run(arrays, cotangents):
            def of_wrt(variables):
                return function(**(arguments | arrays | variables))

            if not wrt:
                return of_wrt({}), {}
            results, pullback = jax.vjp(of_wrt, {name: arrays[name] for name in wrt})
            padded = zip(results, (*cotangents, *[None] * len(results)), strict=False)
            return results, pullback(tuple(self.xp.zeros_like(r) if c is None else c for r, c in padded))[0]

        arrays = {name: value for name, value in arguments.items() if holds_arrays(value)}
        wide = any(leaf.dtype == FLOAT64 for leaf in jax.tree.leaves(arrays))
        with jax.enable_x64(wide):
            # keep_unused: a call whose results are empty must still run on the inputs' device.
            results = jax.jit(run, keep_unused=True)(*self.array((arrays, tuple(cotangents))))
            return jax.tree.map(self.numpy, results)


@functools.cache
def load(name, device="cpu"):
    return {"torch": Torch, "jax": Jax}[name](device)
