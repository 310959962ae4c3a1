"""Makes `import flash_attn` give this package."""

import importlib
import importlib.metadata
import re
import sys
from pathlib import Path
from typing import Any

VERSION = "2.8.3"

_PACKAGE = "twinattn.compat.flash_attn"
_MODULES = ("", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary")


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        metadata = f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\nSummary: {_PACKAGE}\n"
        return {"METADATA": metadata, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    """diffusers and Transformers ask the installed distributions whether flash-attn is there."""

    def find_distributions(self, context: Any = None) -> list[_Distribution]:
        name = getattr(context, "name", None)
        return [_Distribution()] if name is None or re.fullmatch("flash[-_.]attn", name.lower()) else []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """ring-flash-attn imports a test of flash-attn's version from where Transformers 4 had it."""
        if name == "ring_flash_attn.adapters.hf_adapter":
            old_home = importlib.import_module("transformers.modeling_flash_attention_utils")
            vars(old_home).setdefault("is_flash_attn_greater_or_equal_2_10", lambda: True)


def install() -> None:
    """Makes `import flash_attn` give this package in this process. Call it before importing its users.

    It raises a `RuntimeError` if another `flash_attn` is already imported.
    """
    present = sys.modules.get("flash_attn")
    if present is sys.modules[_PACKAGE]:
        return
    if present is not None:
        raise RuntimeError(
            f"install: must be called before flash_attn is imported, got {present!r} in sys.modules"
        )
    sys.modules.update({"flash_attn" + name: importlib.import_module(_PACKAGE + name) for name in _MODULES})
    sys.meta_path.insert(0, _Finder())
