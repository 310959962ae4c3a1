from collections.abc import Mapping
from typing import Any, TypedDict

# (address, code in DTYPES, device index, shape, strides in elements)
_Description = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]
# A PyTorch tensor, or a description.
_Tensor = Any
# `Host` in torch/_launch.py.
_Host = tuple[Any, ...]

class _Support(TypedDict):
    dtypes: tuple[str, ...]
    max_head_size: int  # 0 where no kernel depends on it
    features: tuple[str, ...]

DTYPES: tuple[str, ...]
BACKENDS: tuple[str, ...]
PLATFORMS: tuple[str, ...]
GPU_PLATFORM: int
# By (op family, backend).
SUPPORT: Mapping[tuple[str, str], _Support]

def run(
    op: str,
    tensors: Mapping[str, _Tensor | None],
    results: Mapping[str, _Tensor],
    numbers: Mapping[str, float | None],
    host: _Host,
    /,
) -> None: ...
def empty_like(
    host: _Host, like: _Tensor, keeps_order: bool, features: int | None, dtype: Any, /
) -> _Tensor: ...
def named(names: tuple[str, ...], values: tuple[_Tensor | None, ...], /) -> dict[str, _Tensor]: ...
def all_of_types(values: Mapping[str, Any], types: tuple[type, ...], /) -> bool: ...
def describe(name: str, tensor: _Tensor, /) -> _Description: ...
def overlapping(tensors: Mapping[str, _Tensor], written: tuple[str, ...], /) -> list[tuple[str, str]]: ...
def scratch_bytes(
    op: str,
    tensors: Mapping[str, _Tensor | None],
    numbers: Mapping[str, float | None],
    platform: int,
    threads: int,
    /,
) -> int: ...
def calls_served() -> dict[str, int]: ...
def schedules_run() -> dict[str, int]: ...
def unavailable(backend: int, platform: int, device: int, /) -> str: ...
def unserved(family: str, backend: str, dtype: str, head_size: int, features: tuple[str, ...], /) -> str: ...
def cpu_isa() -> str: ...
def gpu_count() -> int: ...
def gpu_name(device: int, /) -> str: ...
def xla_handler(on_gpu: bool, capturable: bool, /) -> Any: ...
def xla_api_version() -> tuple[int, int]: ...
