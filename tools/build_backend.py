"""scikit-build-core, which also asks for NVIDIA's compiler wheels when CUDA is wanted and has no toolkit."""

import os
from typing import Any

import gpu_toolchain
from scikit_build_core import build as _base
from scikit_build_core.build import *  # noqa: F403


def _compiler_requirements() -> list[str]:
    try:
        platform = gpu_toolchain.choose(os.environ.get("TWINATTN_BACKENDS", "auto")).platform
    except gpu_toolchain.ToolchainError as error:
        raise SystemExit(str(error)) from None
    return gpu_toolchain.compiler_wheels() if platform == "cuda" and not gpu_toolchain.toolkit_nvcc() else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _compiler_requirements() + _base.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return _compiler_requirements() + _base.get_requires_for_build_editable(config_settings)
