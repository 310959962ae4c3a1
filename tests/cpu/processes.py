"""Checks that need a fresh process: `python -m tests.cpu.processes NAME`."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tests.cpu.direct import out_and_gradients


def thread_names():
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]


def openmp_runtimes():
    files = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return {file for file in files if file.name.startswith(("libgomp", "libomp", "libiomp"))}


def assert_in_child(condition):
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def own_threads():
    expected = out_and_gradients(1)
    for threads in (1, 2, 5):
        assert np.array_equal(out_and_gradients(threads), expected)
        assert thread_names().count("twinattn") == threads - 1
    assert not openmp_runtimes()


def own_threads_with_many_callers():
    expected = out_and_gradients(1)
    with ThreadPoolExecutor(4) as callers:
        for results in callers.map(out_and_gradients, [2, 3, 4, 1] * 6):
            assert np.array_equal(results, expected)
    assert thread_names().count("twinattn") == 3


def own_threads_after_fork():
    expected = out_and_gradients(3)

    def works():
        return np.array_equal(out_and_gradients(3), expected) and thread_names().count("twinattn") == 2

    # The fork falls while other calls hold the pool.
    with ThreadPoolExecutor(1) as caller:
        busy = caller.map(out_and_gradients, [3] * 10)
        assert_in_child(works)
        assert all(np.array_equal(results, expected) for results in busy)


def pytorchs_threads():
    import torch

    from twinattn.torch import attention

    q = torch.from_numpy(out_and_gradients(1)[0])
    runtimes = openmp_runtimes()
    torch.set_num_threads(1)
    idle = len(thread_names())
    expected = attention(q, q, q).numpy()
    assert len(thread_names()) == idle

    def works():
        return np.array_equal(attention(q, q, q).numpy(), expected)

    torch.set_num_threads(3)
    idle = len(thread_names())
    assert works()
    assert len(thread_names()) == idle + 2
    assert ("twinattn" in thread_names()) == (not runtimes)
    assert openmp_runtimes() == runtimes

    # Our use of its team must not leave PyTorch itself hanging in a child.
    assert_in_child(lambda: works() and torch.ones(1 << 20).sum() == 1 << 20)
    assert works()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
