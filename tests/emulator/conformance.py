"""Runs the conformance suite's portable tests on an emulated GPU.

python -m tests.emulator.conformance gfx942 [pytest's arguments]
"""

import sys
from unittest import mock

import pytest

from tests.emulator.device import GPUS, emulating
from tests.support import targets


class PortableTests:
    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            target = getattr(item, "callspec", None) and item.callspec.params.get("target")
            # Billions of elements would take days.
            return target and target[:2] == ("torch", "portable") and item.path.name != "test_large.py"

        items[:] = filter(wanted, items)


def main(gpu=None, *arguments):
    if gpu not in GPUS:
        sys.exit(f"the first argument must be one of {', '.join(GPUS)}, got {gpu}")
    on_the_host = {"device_of": lambda backend: "cpu", "why_unavailable": lambda backend: ""}
    with emulating(gpu), mock.patch.multiple(targets, **on_the_host):
        return pytest.main([*arguments, "-o", "testpaths=tests/conformance"], [PortableTests()])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
