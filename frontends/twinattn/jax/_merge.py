"""Joins partial attention results."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from twinattn._ops.merge import MERGE, check_parts
from twinattn.jax._checks import JaxChecker
from twinattn.jax._operator import Operator

_MERGE = Operator(MERGE)


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Returns `(out, lse)` over all the keys, given those over disjoint parts of them.

    Give `sinks` to one part only. A part's rows whose LSE is -inf are ignored, whatever they hold.
    """
    outs, lses = check_parts(JaxChecker("merge_attention"), outs, lses)
    results = _MERGE({"outs": jnp.stack(outs), "lses": jnp.stack(lses)}, {})
    return results["out"], results["lse"]
