"""Pretrained models. Without the network their tests skip, except in CI, where they fail."""

import functools
import os

import pytest


@functools.cache
def _why_unavailable(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json", etag_timeout=5)
    except Exception as error:  # the hub's client has many, from several libraries
        return f"{name} could not be downloaded: {type(error).__name__}: {str(error)[:200]}"
    return ""


def require_model(name, optional=False):
    if reason := _why_unavailable(name):
        (pytest.fail if os.environ.get("CI") and not optional else pytest.skip)(reason)
    return name
