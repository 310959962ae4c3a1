"""twinattn for JAX."""

from twinattn._requirements import require_framework as _require_framework

_require_framework("jax", (0, 10))

__all__: list[str] = []
