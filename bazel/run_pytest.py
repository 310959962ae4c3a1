"""The program of every pytest target."""

import os
import sys

import pytest

if __name__ == "__main__":
    report = f"--junitxml={os.environ['XML_OUTPUT_FILE']}"
    selection = ["-k", name] if (name := os.environ.get("TESTBRIDGE_TEST_ONLY")) else []
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", report, *selection, *sys.argv[1:]]))
