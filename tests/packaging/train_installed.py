"""Trains through an installed twinattn, in an environment that holds only the framework named."""

import importlib
import importlib.resources
import sys

import twinattn
from twinattn import _native

SHAPE, STEPS, RATE = (2, 48, 4, 32), 5, 10.0


def train_torch():
    import torch

    from twinattn.torch import attention

    torch.manual_seed(0)
    x, weights = torch.randn(SHAPE), (torch.randn(3, 32, 32) / 6).requires_grad_()
    optimizer = torch.optim.SGD([weights], lr=RATE)
    for _ in range(STEPS):
        loss = (attention(*(x @ w for w in weights), causal=True) - x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_jax():
    import jax

    from twinattn.jax import attention

    x = jax.random.normal(jax.random.key(0), SHAPE)
    weights = jax.random.normal(jax.random.key(1), (3, 32, 32)) / 6

    @jax.jit
    @jax.value_and_grad
    def step(weights):
        return ((attention(*(x @ w for w in weights), causal=True) - x) ** 2).mean()

    for _ in range(STEPS):
        loss, gradient = step(weights)
        weights -= RATE * gradient
        yield float(loss)


def main(framework):
    assert twinattn.__file__.startswith(sys.prefix), twinattn.__file__
    assert importlib.resources.files("twinattn").joinpath("py.typed").is_file()

    absent = {"torch": "jax", "jax": "torch"}[framework]
    try:
        importlib.import_module(f"twinattn.{absent}")
    except ImportError as error:
        assert f"pip install '{absent}" in str(error), error
    else:
        raise AssertionError(f"{absent} is installed")

    losses = list({"torch": train_torch, "jax": train_jax}[framework]())
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    assert losses[-1] < 0.9 * losses[0]
    assert _native.calls_served()["cpu"] >= 2 * STEPS


if __name__ == "__main__":
    main(sys.argv[1])
