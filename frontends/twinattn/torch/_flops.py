"""Tells `FlopCounterMode` what the ops cost, by PyTorch's convention for its own attention.

Only the matrix products count. Every pair of a query and a key in one sequence counts, hidden or not, and the
backward pass includes the scores that it computes again. With `indices`, every entry counts as a whole block.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from twinattn._ops.attention import LAYOUTS, values_shape
from twinattn.torch._private import group_named, parameter_names

Arguments = dict[str, Any]
# The pairs summed over the query heads, then D and Dv.
Work = tuple[int, int, int]
# How many matrix products have the size D, and how many Dv.
Products = tuple[int, int]


def _values(tensor: Tensor) -> list[int] | None:
    """None for a fake or meta tensor, which has no values: the count is then an upper bound."""
    return tensor.tolist() if type(tensor) is Tensor and not tensor.is_meta else None


def _pairs(queries: list[int], keys: list[int]) -> int:
    return sum(a * b for a, b in zip(queries, keys, strict=True))


def _attention(call: Arguments) -> Work:
    q, k, v = call["qkv"].unbind(call.get("axis", 0)) if "qkv" in call else (call[name] for name in "qkv")
    if "cu_seqlens_q" not in call:
        keys = k.shape[LAYOUTS[call.get("layout", 0)].index("s")]
        return math.prod(q.shape[:-1]) * keys, q.shape[-1], v.shape[-1]
    queries, keys = (_values(call[name].diff()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    pairs = q.shape[0] * k.shape[0] if queries is None or keys is None else _pairs(queries, keys)
    return pairs * q.shape[1], q.shape[-1], v.shape[-1]


def _sparse(call: Arguments, keys: str = "k", values: str = "v") -> Work:
    q, per_query = call["q"], call["indices"].shape[-1] * call.get("block_size", 1)
    return math.prod(q.shape[:-1]) * per_query, q.shape[-1], values_shape(call, call, keys, values)[-1]


def _cached(call: Arguments) -> Work:
    if "indices" in call:
        return _sparse(call, "k_cache", "v_cache")
    q, keys = call["q"], _values(call["kv_lengths"])
    queries = (
        _values(call["cu_seqlens_q"].diff()) if "cu_seqlens_q" in call else [q.shape[1]] * len(keys or ())
    )
    if queries is None or keys is None:
        pages = call["page_table"].shape[1] if "page_table" in call else 1
        pairs = math.prod(q.shape[:-2]) * pages * call["k_cache"].shape[1]
    else:
        pairs = _pairs(queries, keys)
    return pairs * q.shape[-2], q.shape[-1], values_shape(call, call, "k_cache", "v_cache")[-1]


def _ring(call: Arguments) -> Work:
    """This rank's queries meet every rank's keys."""
    pairs, head_size, value_size = _attention(call)
    return pairs * group_named(call["group"]).size(), head_size, value_size


def _tangent_products(order: int) -> Products:
    """S and its derivatives along one or two of the directions, then O's product rule. Order 0 is forward."""
    return 1 + 2 * order + order * (order - 1), 1 + order


def _gradient_products(order: int) -> Products:
    """S, dQ and dK, then dP and dV, along the directions. Order 0 is the backward pass."""
    return _tangent_products(order)[0] + 2 * (1 + order), 2 + order


def _register(name: str, work_of: Callable[[Arguments], Work], products: Products) -> None:
    packet = getattr(torch.ops.twinattn, name)
    names = parameter_names(packet.default)
    of_keys, of_values = products

    @register_flop_formula(packet, get_raw=True)
    def formula(*arguments: Any, out_val: Any = None, **keywords: Any) -> int:
        given = dict(zip(names, arguments, strict=False)) | keywords
        pairs, head_size, value_size = work_of({key: x for key, x in given.items() if x is not None})
        return 2 * pairs * (of_keys * head_size + of_values * value_size)


def register_flop_formulas() -> None:
    """Call it once the ops are defined."""
    passes = {"forward": _tangent_products(0), "backward": _gradient_products(0)}
    # A joint op gives the output with its tangent.
    steps = passes | {"backward_functional": passes["backward"], "forward_joint1": (3, 3)}
    for order in range(3):
        steps[f"forward_tangent{order + 1}"] = _tangent_products(order + 1)
        steps[f"forward_gradient{order}"] = _gradient_products(order)
    for family in ("attention", "attention_qkvpacked"):
        for step, products in steps.items():
            _register(f"{family}_{step}", _attention, products)
        _register(f"{family}_of_fp8", _attention, passes["forward"])
    for step, products in passes.items():
        _register(f"custom_attention_{step}", _attention, products)
        _register(f"context_parallel_{step}", _ring, products)
        _register(f"sparse_attention_{step}", _sparse, products)
        _register(f"sparse_attention_latent_{step}", _sparse, products)
    for name in ("attention_with_cache", "attention_with_latent_cache"):
        _register(name, _cached, passes["forward"])
