"""`help()`, the API page and the type stubs keep up with the functions."""

import importlib
import inspect
import os
import re
import subprocess
import sys

import pytest

from tools import write_reference
from twinattn._reference import ENTRIES

MODULES = {
    "torch": "",
    "jax": "",
    "expr": "expr.",
    "compat.flash_attn": "flash_attn.",
    "compat.flash_attn.bert_padding": "flash_attn.",
    "compat.flash_attn.layers.rotary": "flash_attn.",
    "compat.flax": "flax.",
    "compat.transformer_engine": "transformer_engine.",
}


def functions_of(name):
    module = pytest.importorskip(f"twinattn.{name}")
    public = {name: getattr(module, name) for name in module.__all__}
    layers = {name: x for name, x in public.items() if hasattr(x, "forward")}
    calls = {f"{name}.forward": x.forward for name, x in layers.items()}
    return {name: x for name, x in public.items() if inspect.isfunction(x)} | layers | calls


@pytest.mark.parametrize("module", MODULES)
def test_help_describes_every_argument_the_result_and_the_errors(module):
    for name, function in functions_of(module).items():
        text = inspect.getdoc(function) or ""
        arguments = re.findall(r"^    (\w+): \S", text.partition("\nReturns:\n")[0], re.MULTILINE)
        assert arguments == [x for x in inspect.signature(function).parameters if x != "self"], name
        assert "\nReturns:\n" in text and "\nRaises:\n" in text and "docs/" not in text, name


def test_the_reference_describes_nothing_that_is_gone():
    public = {
        prefix + name: x for module, prefix in MODULES.items() for name, x in functions_of(module).items()
    }
    for name, entry in ENTRIES.items():
        assert entry.arguments.keys() <= inspect.signature(public[name]).parameters.keys(), name


def test_the_api_page_and_the_stubs_are_current():
    for package in ("torch", "jax", "ruff"):
        pytest.importorskip(package)
    page = write_reference.api_page()
    for path, text in (page, *map(write_reference.stub, ("torch", "jax")), write_reference.flash_attn_stub()):
        assert path.read_text() == text, "run PYTHONPATH=frontends python tools/write_reference.py"
    for name in {*functions_of("torch"), *functions_of("jax"), *functions_of("expr")}:
        assert re.search(rf"\b{name}[(`]", page[1]), name


def test_the_stubs_offer_the_strings_that_the_checks_accept():
    assert write_reference.CHOICES["layout"] == importlib.import_module("twinattn._ops.attention").LAYOUTS
    assert write_reference.CHOICES["backend"] == importlib.import_module("twinattn._ops.checks").BACKENDS[1:]


PROGRAM = """\
from twinattn.{framework} import attention, attention_varlen, unfused_attention, split_sequence
from {framework} import {array} as Array
def use(x: Array, flag: bool) -> None:
    out: Array = attention(x, x, x, layout="bhsd", causal=True, window=(3, None))
    out, lse = attention_varlen(x, x, x, x, x, return_lse=True)
    out, lse, weights = unfused_attention(x, x, x, return_lse=True, return_weights=True)
    attention(x, x, x, layout="bsdh")  # wrong
    attention(x, x, x, backend="hoper")  # wrong
    attention(x, x, x, casual=True)  # wrong
    attention(x, x, x, return_lse=True).sum()  # wrong
    attention(x, x, x, return_lse=flag).sum()  # wrong
    out, lse = unfused_attention(x, x, x, return_lse=True, return_weights=True)  # wrong
    split_sequence(x, 2, order="zig")  # wrong
"""
FLEX_PROGRAM = """\
from twinattn.compat.flex_attention import flex_attention
from torch import Tensor
def use(x: Tensor) -> None:
    flex_attention(x, x, x).sum()
    out, lse = flex_attention(x, x, x, return_lse=True)
    flex_attention(x, x, x, return_lse=True).sum()  # wrong
"""
FLASH_ATTN_PROGRAM = """\
from twinattn.compat.flash_attn import __version__, flash_attn_func, flash_attn_with_kvcache, install
from twinattn.compat.flash_attn.flash_attn_interface import flash_attn_varlen_func
from torch import Tensor
def use(x: Tensor, flag: bool) -> None:
    flash_attn_func(x, x, x, 0.1, causal=True).sum()
    out, lse, probs = flash_attn_func(x, x, x, 0.0, None, True, (-1, -1), 0.0, None, False, True)
    out, lse, probs = flash_attn_varlen_func(x, x, x, x, x, 8, max_seqlen_k=8, return_attn_probs=True)
    out, lse = flash_attn_with_kvcache(x, x, x, cache_seqlens=3, return_softmax_lse=True)
    either = flash_attn_func(x, x, x, return_attn_probs=flag)
    either.sum()  # wrong
    flash_attn_func(x, x, x, casual=True, return_attn_probs=True)  # wrong
    flash_attn_with_kvcache(x, x, x, return_softmax_lse=True).sum()  # wrong
    out, lse = flash_attn_varlen_func(x, x, x, x, x, 8, 8, return_attn_probs=True)  # wrong
"""
PROGRAMS = {
    "torch": PROGRAM.format(framework="torch", array="Tensor"),
    "jax": PROGRAM.format(framework="jax", array="Array"),
    "flex": FLEX_PROGRAM,
    "flash_attn": FLASH_ATTN_PROGRAM,
}


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_mypy_rejects_wrong_calls_and_no_others(program, tmp_path):
    pytest.importorskip("mypy")
    # Without the frameworks' own types this takes seconds, not minutes.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "-c", program],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(write_reference.ROOT / "frontends")},
        capture_output=True,
        text=True,
    ).stdout
    wrong = {number for number, line in enumerate(program.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(number) for number in re.findall(r":(\d+): error", report)} == wrong, report
