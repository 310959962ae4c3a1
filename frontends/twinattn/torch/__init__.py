"""twinattn for PyTorch."""

from twinattn._requirements import require_framework as _require_framework

_require_framework("torch", (2, 11))

__all__: list[str] = []
