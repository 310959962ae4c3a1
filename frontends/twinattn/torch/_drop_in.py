"""`torch.nn.functional.scaled_dot_product_attention`, on our kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from twinattn import _native
from twinattn._ops.attention import FORWARD, LAYOUTS
from twinattn._ops.checks import FLOATS, dtype_of
from twinattn._ops.op import Numbers
from twinattn.torch._attention import _FORWARD, attention
from twinattn.torch._autograd import record
from twinattn.torch._checks import TorchChecker, autocast, autocasting, draw_seed, known, plain_number
from twinattn.torch._eager import ORDINARY_TYPES, REFUSALS, is_observed
from twinattn.torch._jagged import jagged_attention
from twinattn.torch._launch import HOST, Names, Tensors
from twinattn.torch._operator import Operator
from twinattn.torch._overloads import LIBRARY

_NAME = "scaled_dot_product_attention"
_FP8 = torch.float8_e4m3fn  # `attention` takes it, and PyTorch's function does not
_HEADS_FIRST = LAYOUTS.index("bhsd")


class _DropInOperator(Operator):
    """Lays results out as their inputs are, which through the dispatcher takes four transposes.

    If q lies token by token, so does the output, and merging its heads needs no copy.
    """

    def run(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors:
        q, v, empty_like = tensors["q"], tensors["v"], _native.empty_like
        if self.written:
            results = {
                "dq": empty_like(HOST, q, True, None, None),
                "dk": empty_like(HOST, tensors["k"], True, None, None),
                "dv": empty_like(HOST, v, True, None, None),
            }
            if "dbias" in wanted:
                results["dbias"] = empty_like(HOST, tensors["bias"], False, None, None)
        else:
            results = {"out": empty_like(HOST, q, True, v.shape[3], None)}
            if "stats" in wanted:
                real = torch.float64 if q.dtype is torch.float64 else torch.float32
                results["stats"] = empty_like(HOST, q, False, 2, real)
        self.launch(tensors, results, numbers)
        return results


_OPERATOR = _DropInOperator(FORWARD, sharing=_FORWARD)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Has the signature and meaning of PyTorch's function."""
    if autocasting():
        query, key, value = autocast(query), autocast(key), autocast(value)
        attn_mask = attn_mask if is_causal_bias(attn_mask) else autocast(attn_mask)
    if not is_observed():
        try:
            out = _run_directly(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        except REFUSALS:  # `_attend` broadcasts the inputs, or says what is wrong with them
            out = None
        if out is not None:
            return out
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    for argument in () if torch.compiler.is_dynamo_compiling() else arguments:
        if isinstance(argument, torch.fx.Proxy):
            keywords = {"scale": scale, "enable_gqa": enable_gqa}
            return argument.tracer.create_proxy(
                "call_function", scaled_dot_product_attention, arguments[:6], keywords
            )
    dropout_p = plain_number(dropout_p)
    q_offset: int | None = 0
    if is_causal_bias(attn_mask):
        q_offset = None if is_lower_right(attn_mask) else 0
        attn_mask, is_causal = None, True
    attend = _attend_traced if torch.jit.is_tracing() else _attend
    return attend(query, key, value, attn_mask, dropout_p, is_causal, q_offset, scale, enable_gqa)


def is_causal_bias(mask: Any) -> bool:
    """From `torch.nn.attention.bias`, which is slow to import. It holds no values."""
    return type(mask).__name__ == "CausalBias"


def is_lower_right(causal_bias: Any) -> bool:
    return causal_bias.variant.name == "LOWER_RIGHT"


def _run_directly(
    query: Any, key: Any, value: Any, mask: Any, dropout: Any, causal: Any, scale: Any, enable_gqa: Any
) -> Tensor | None:
    """Returns None, or raises, unless the native op takes the call as it stands."""
    if (
        type(query) not in ORDINARY_TYPES
        or type(key) not in ORDINARY_TYPES
        or type(value) not in ORDINARY_TYPES
    ):
        return None
    shape = query.shape
    if len(shape) != 4 or not (enable_gqa or shape[1] == key.shape[1]):
        return None
    tensors = {"q": query, "k": key, "v": value}
    numbers: Numbers = {"layout": _HEADS_FIRST, "q_offset": 0}
    if causal is not False:
        if causal is not True:
            return None
        numbers["causal"] = True
    if scale is not None:
        if type(scale) is not float:
            return None
        numbers["scale"] = scale
    if mask is not None:
        if type(mask) not in ORDINARY_TYPES or mask.ndim != 4:
            return None
        tensors["mask" if mask.dtype is torch.bool else "bias"] = mask
    if type(dropout) is not float and type(dropout) is not int:
        return None
    if dropout:
        numbers["dropout"], tensors["seed"] = float(dropout), draw_seed(query.device)
    if torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (mask is not None and mask.requires_grad)
    ):
        return record(_OPERATOR.node(tensors, ("out",)), _OPERATOR.run, tensors, numbers)[0]
    out = _native.empty_like(HOST, query, True, value.shape[3], None)
    _OPERATOR.launch(tensors, {"out": out}, numbers)
    return out


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    q_offset: int | None = None,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    if isinstance(query, Tensor) and query.layout == torch.jagged:
        options = dropout_p, is_causal, q_offset, scale, enable_gqa
        return jagged_attention(TorchChecker(_NAME), _attend, query, key, value, attn_mask, *options)
    leading = None
    if attn_mask is not None or not _needs_no_broadcast(query, key, value, enable_gqa):
        leading, query, key, value, attn_mask = _to_rank_4(query, key, value, attn_mask, enable_gqa)
    is_bool = attn_mask is not None and attn_mask.dtype == torch.bool
    # The output lies in memory as the query does, so that merging its heads afterwards needs no copy.
    by_token = known(query.stride(1) < query.stride(2))
    if by_token:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    try:
        out = attention(
            query,
            key,
            value,
            scale=scale,
            causal=is_causal,
            q_offset=q_offset,
            mask=attn_mask if is_bool else None,
            bias=None if is_bool else attn_mask,
            dropout=dropout_p,
            layout="bshd" if by_token else "bhsd",
        )
    except (ValueError, TypeError) as error:
        raise type(error)(f"scaled_dot_product_{error}") from None
    out = out.transpose(1, 2) if by_token else out
    return out if leading is None else out.reshape(*leading, *out.shape[-2:])


# `torch.jit.trace` would fix the example's broadcasting for every input, so it records the call as one op.
LIBRARY.define(
    f"{_NAME}(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "int? q_offset, float? scale, bool enable_gqa, Tensor? scale_array) -> Tensor"
)


@torch.library.impl(f"twinattn::{_NAME}", "CompositeImplicitAutograd", lib=LIBRARY)
def _run_traced(*arguments: Any) -> Tensor:
    *first, scale, enable_gqa, scale_array = arguments
    return _attend(*[*first, scale if scale_array is None else scale_array, enable_gqa])


def _attend_traced(*arguments: Any) -> Tensor:
    *first, scale, enable_gqa = arguments
    number, array = (None, scale) if isinstance(scale, Tensor) else (scale, None)
    return torch.ops.twinattn.scaled_dot_product_attention.default(*first, number, enable_gqa, array)


def _needs_no_broadcast(query: Any, key: Any, value: Any, enable_gqa: bool) -> bool:
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.ndim != 4 or tensor.is_nested or tensor.dtype is _FP8:
            return False
    q, k, v = query.shape, key.shape, value.shape
    return q[0] == k[0] and k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _to_rank_4(query: Any, key: Any, value: Any, mask: Any, enable_gqa: bool) -> tuple[Any, ...]:
    """Returns the output's leading axes, then the four tensors with one batch axis and one of heads."""
    check = TorchChecker(_NAME)
    query = check.array("query", query, FLOATS)
    tensors = [query, check.like("key", key, "query", query), check.like("value", value, "query", query)]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    if min(map(len, shapes)) < 2:
        check.wrong_value(f"query, key and value must have rank 2 or more, got shapes {shapes}")
    rank = max(map(len, shapes))
    padded = max(rank, 4)
    query, key, value = [tensor[(None,) * (padded - tensor.ndim)] for tensor in tensors]

    def broadcast(axis: int, among: tuple[Tensor, ...]) -> int:
        sizes = [tensor.shape[axis] for tensor in among if not known(tensor.shape[axis] == 1)]
        if any(known(size != sizes[0]) for size in sizes):
            advice = "; for grouped heads pass enable_gqa=True" if axis == -3 else ""
            check.wrong_value(
                f"the leading axes of query, key and value must broadcast, got {shapes}{advice}"
            )
        return sizes[0] if sizes else 1

    batch = [broadcast(axis, (query, key, value)) for axis in range(padded - 3)]
    heads = query.shape[-3] if enable_gqa else broadcast(-3, (query, key, value))
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        if key.shape[-3] == 0 or value.shape[-3] == 0:
            check.wrong_value(f"the head counts of key and value must divide query's, got shapes {shapes}")
        kv_heads = math.lcm(key.shape[-3], value.shape[-3])
        key, value = [tensor.repeat_interleave(kv_heads // tensor.shape[-3], -3) for tensor in (key, value)]
    kv_heads = broadcast(-3, (key, value))

    def merged(tensor: Tensor, heads: int) -> Tensor:
        return tensor.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        mask = check.array("attn_mask", mask, sorted({"bool", "float32", dtype_of(query)}))
        target = (*batch, heads, query.shape[-2], key.shape[-2])
        mask = check.broadcastable("attn_mask", mask, target, "(..., heads, queries, keys)")
        if len(batch) > 1:
            shared = all(known(size == 1) for size in mask.shape[:-3])
            mask = mask.flatten(0, -4) if shared else merged(mask, -1)
    leading = (*batch, heads)[padded - rank :]
    return leading, merged(query, heads), merged(key, kv_heads), merged(value, kv_heads), mask
