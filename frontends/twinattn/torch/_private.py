"""Every private name of PyTorch that we use. Where a version lacks one, a slower public route serves."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function_unary

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str, otherwise: Any = None) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return otherwise if found is None else found


def _perhaps() -> bool:
    return True


# Each of these may say yes when it does not know. The call then goes through the dispatcher.
transforms_active = _find("_C._are_functorch_transforms_active", _perhaps)
_dispatch_modes_active = _find("_C._len_torch_dispatch_stack", _perhaps)
_is_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_forward_ad: Any = forward_ad if hasattr(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)
_compiler: Any = (
    torch.compiler
    if hasattr(torch.compiler, "_is_compiling_flag")
    else SimpleNamespace(_is_compiling_flag=True)
)
_profiler: Any = (
    profiler if hasattr(profiler, "_is_profiler_enabled") else SimpleNamespace(_is_profiler_enabled=True)
)


def forward_mode_active() -> bool:
    return _forward_ad._current_level >= 0


_graphs_enter_levels = False


def tangents_possible(traced: bool = False) -> bool:
    """For kernels. Python knows of a graph's own dual level only while Dynamo traces that graph."""
    global _graphs_enter_levels
    if _forward_ad._current_level < 0:
        return _graphs_enter_levels or transforms_active()
    _graphs_enter_levels = _graphs_enter_levels or traced
    return True


def is_observed() -> bool:
    """Whether a tracer, mode, transform or profiler is active, which sees only what the dispatcher sees."""
    return (
        is_dynamo_compiling()
        or _compiler._is_compiling_flag
        or transforms_active()
        or _dispatch_modes_active()
        or has_torch_function_unary(None)  # only a mode gives None one
        or _is_tracing()
        or _forward_ad._current_level >= 0
        or _profiler._is_profiler_enabled
    )


autocasting = _find(
    "_C._is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)
current_stream = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
# Inductor's allocators skip the dispatcher, which takes longer than they do. Without them, these are None.
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_on_current_gpu = _find("_C._dynamo.guards._empty_strided_cuda")
# The public one imports Dynamo at once, which takes a second.
disable_dynamo = _find("_disable_dynamo", torch.compiler.disable)


def constant_under_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo. Failing that, the graph breaks."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_check_padding = _find("nn.functional._check_key_padding_mask")


def _check_padding_traceably(mask: Tensor, keys: int, batch: int) -> None:
    if not (torch.compiler.is_dynamo_compiling() and mask.shape == (batch, keys)):
        _check_padding(mask, keys, batch)


def set_traceable_padding_check(traceable: bool) -> None:
    """Dynamo cannot follow `nn.MultiheadAttention`'s own check, whose message closes over dynamic sizes."""
    if _check_padding is not None:
        check = _check_padding_traceably if traceable else _check_padding
        torch.nn.functional._check_key_padding_mask = check  # type: ignore[attr-defined]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for use outside `torch.func`, without the Python that wraps it before PyTorch 2.14."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def direct_backward(function: type[torch.autograd.Function]) -> None:
    """Lets the engine call `function.backward` itself, without the Python that looks it up each time."""
    if node_type := getattr(function, "_backward_cls", None):
        node_type.apply = function.backward


# A node of this kind acts at one level of a `torch.func` transform, as a built-in op's does, so it can serve
# in an op's Autograd kernel. Without it, an ordinary `autograd.Function` goes around the op.
_allow_single_level = _find("_functorch.utils.enable_single_level_autograd_function")
_enable_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled")
SingleLevelFunction = (
    _find("autograd.function._SingleLevelFunction") if _allow_single_level and _enable_forward_mode else None
)


def apply_at_one_level(function: Any, *arguments: Any) -> Any:
    with _allow_single_level():
        return function.apply(*arguments)


@contextlib.contextmanager
def outer_levels_recording() -> Iterator[None]:
    """A node's forward pass turns both modes off, but the transforms around it still need them."""
    with torch.enable_grad(), _enable_forward_mode(True):
        yield


def fix_offset(view: Tensor) -> None:
    """Inductor takes a mutated view's symbolic offset for 0, and would write `cache[1]` over `cache[0]`.

    Guarding on the sizes that the offset depends on makes it a constant.
    """
    offset = view.storage_offset()
    if not isinstance(offset, torch.SymInt):
        return
    try:
        expression, environment = offset.node.expr, offset.node.shape_env
        # A graph input's own offset is safe, and guarding on it would compile once for every layer's cache.
        if "STORAGE_OFFSET" not in repr(environment.var_to_sources.get(expression)):
            for symbol in expression.free_symbols:
                environment.evaluate_expr(symbol)
    except AttributeError:
        int(offset)


def parameter_names(op: Any) -> list[str]:
    """The one name here with no public route: only its schema knows an op's parameters."""
    return [parameter.name for parameter in op._schema.arguments]


def ragged_axis(nested: Tensor) -> int:
    axis = getattr(nested, "_ragged_idx", None)
    return [isinstance(size, torch.SymInt) for size in nested.shape].index(True) if axis is None else axis


def known_lengths(nested: Tensor) -> tuple[int | None, int | None]:
    """The shortest and the longest of a jagged tensor's sequences, if it has counted them."""
    return getattr(nested, "_maybe_min_seqlen", None), getattr(nested, "_maybe_max_seqlen", None)


# An op's schema has no type for a process group, so it takes the name, as PyTorch's collectives do.
_groups_seen: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
group_named = _find("distributed.distributed_c10d._resolve_process_group", _groups_seen.__getitem__)


def name_of(group: Any) -> str:
    if not is_compiling():
        _groups_seen[group.group_name] = group
    return group.group_name
