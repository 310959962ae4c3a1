"""Compiled kernels on disk. A file appears whole or not at all, so any number of processes may share them."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple


class Binary(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    arguments: list[str]  # in the kernel's order
    maps: list[list[int]]
    code: bytes


def folder() -> Path:
    if chosen := os.environ.get("TWINATTN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "twinattn"


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()


def load(key: str) -> Binary | None:
    """A damaged file counts as absent."""
    try:
        checksum, _, body = (folder() / key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    header, _, code = body.partition(b"\n")
    return Binary._make([*json.loads(header), code])


def store(key: str, binary: Binary) -> None:
    """A folder that cannot be written only costs the next process a compilation."""
    body = json.dumps(binary[:-1]).encode() + b"\n" + binary.code
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder(), prefix="partial-") as private:
            partial = Path(private) / key
            partial.write_bytes(_checksum(key, body) + b"\n" + body)
            partial.replace(folder() / key)
