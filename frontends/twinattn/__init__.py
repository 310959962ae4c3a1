"""Attention and softmax kernels. The functions are in `twinattn.torch` and `twinattn.jax`."""

__version__ = "0.1.0"
__all__ = ["__version__"]
