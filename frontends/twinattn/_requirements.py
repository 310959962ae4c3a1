"""Import errors that say what to install."""

import importlib
import importlib.util
import re


def require_framework(name: str, oldest: tuple[int, int], module: str = "") -> None:
    """Raises unless the framework and our compiled module are both there."""
    advice = f"pip install '{name}>={oldest[0]}.{oldest[1]}'"
    try:
        version = getattr(importlib.import_module(name), "__version__", None)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        version = None
    if version is None:  # absent, or only a folder of that name in the working directory
        raise ModuleNotFoundError(f"twinattn.{module or name} needs {name}: {advice}", name=name)
    if tuple(int(part) for part in re.findall(r"\d+", version)[:2]) < oldest:
        raise ImportError(f"twinattn.{module or name} needs a newer {name} than {version}: {advice}")
    require_kernels()


def require_kernels() -> None:
    if importlib.util.find_spec("twinattn._native") is None:
        raise ImportError("twinattn's kernels are not built: run `pip install .` in its source folder")
