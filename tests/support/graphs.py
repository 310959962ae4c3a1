"""CUDA graph capture in a process that may run JAX too."""

import torch


def capturing(graph):
    # JAX 0.11 polls its streams from a thread of its own, which breaks a capture in the default mode.
    return torch.cuda.graph(graph, capture_error_mode="thread_local")
