"""Trains one small GPT in PyTorch and in JAX, from the same weights: `python -m examples.demo [FILE]`."""
