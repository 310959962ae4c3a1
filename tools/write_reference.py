"""Writes the type stubs from the functions' signatures, and docs/api.md's entries from `_reference`.

PYTHONPATH=frontends python tools/write_reference.py
"""

import ast
import importlib
import inspect
import itertools
import re
import subprocess
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinattn._reference import ENTRIES

ROOT = Path(__file__).resolve().parents[1]
ARRAY_TYPES = {"torch": "Tensor", "jax": "Array"}
ARRAY_IMPORTS = {"torch": "from torch import Tensor", "jax": "from jax import Array"}
STUB_HEADER = "# Written by tools/write_reference.py from the functions' signatures."
# The strings that a keyword may be.
CHOICES = {
    "layout": ("bshd", "sbhd", "bhsd"),
    "backend": ("hopper", "portable", "cpu"),
    "order": ("contiguous", "zigzag"),
    "method": ("ring", "all_to_all"),
    "implementation": ("xla", "cudnn"),
}
# Each of these adds one array to the result.
RESULT_FLAGS = ("return_lse", "return_weights", "return_max_logits", "return_residual")
# What flash-attn's functions return when their flag is set.
FLASH_ATTN_RESULTS = {
    "return_attn_probs": "tuple[Tensor, Tensor, Tensor]",
    "return_softmax_lse": "tuple[Tensor, Tensor]",
}
# An entry runs from a heading that is a function's name to the next mark.
ENTRY_ON_THE_PAGE = re.compile(r"(^#+ ([a-z_.]+)\n\n).*?(<!-- end -->)", re.DOTALL | re.MULTILINE)

Function = Callable[..., Any]


def _definition(function: Function) -> ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _type_of(parameter: ast.arg) -> str:
    written = ast.unparse(parameter.annotation) if parameter.annotation else "Any"
    if parameter.arg not in CHOICES:
        return written
    return re.sub(r"\bstr\b", f"Literal[{', '.join(map(repr, CHOICES[parameter.arg]))}]", written)


def _overloads(definition: ast.FunctionDef, array: str) -> str:
    """The keywords that do not decide the result are listed once, in a TypedDict."""
    arguments, name = definition.args, definition.name
    optional = [False] * (len(arguments.args) - len(arguments.defaults)) + [True] * len(arguments.defaults)
    leading = [
        f"{x.arg}: {_type_of(x)}" + " = ..." * has for x, has in zip(arguments.args, optional, strict=True)
    ]
    keywords = dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    flags = [x.arg for x in keywords if x.arg in RESULT_FLAGS]
    if not flags:
        named = [f"{x.arg}: {_type_of(x)}" + " = ..." * bool(default) for x, default in keywords.items()]
        returns = ast.unparse(definition.returns or ast.Name("Any"))
        return f"def {name}({', '.join([*leading, '*', *named])}) -> {returns}: ...\n"

    options = f"_{name.title().replace('_', '')}Options"
    lines = [f"class {options}(TypedDict, total=False):"]
    for x, default in keywords.items():
        if x.arg not in flags:
            lines.append(f"    {x.arg}: " + (_type_of(x) if default else f"Required[{_type_of(x)}]"))

    def result(extras: int) -> str:
        return f"tuple[{', '.join([array] * (1 + extras))}]" if extras else array

    def overload(kinds: list[str], returns: str) -> str:
        parameters = [*leading, "*", *(f"{flag}: {kind}" for flag, kind in zip(flags, kinds, strict=True))]
        return (
            f"@overload\ndef {name}({', '.join(parameters)}, **options: Unpack[{options}]) -> {returns}: ..."
        )

    for values in itertools.product((False, True), repeat=len(flags)):
        kinds = ["Literal[True]" if value else "Literal[False] = ..." for value in values]
        lines.append(overload(kinds, result(sum(values))))
    lines.append(overload(["bool = ..."] * len(flags), " | ".join(map(result, range(len(flags) + 1)))))
    return "\n".join(lines) + "\n"


def _imports(function: Function, names: set[str]) -> list[str]:
    """The statements by which the function's module gets any of these names."""
    statements = []
    for node in ast.parse(inspect.getsource(sys.modules[function.__module__])).body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in names]
            statements += [ast.unparse(node)] if node.names else []
    return statements


def _tidied(text: str, path: Path) -> str:
    for command in (["check", "--fix-only", "--select=I"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--quiet", f"--stdin-filename={path}"]
        text = subprocess.run(ruff, input=text, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    return text


def stub(framework: str) -> tuple[Path, str]:
    api = importlib.import_module(f"twinattn.{framework}")
    imports = ["from typing import Literal, Required, TypedDict, Unpack, overload", ARRAY_IMPORTS[framework]]
    definitions = []
    for name in api.__all__:
        function = inspect.unwrap(getattr(api, name))
        if inspect.signature(function).parameters.keys() & {*CHOICES, *RESULT_FLAGS}:
            definitions.append(_overloads(_definition(function), ARRAY_TYPES[framework]))
            imports += _imports(
                function, {x.id for x in ast.walk(ast.parse(definitions[-1])) if isinstance(x, ast.Name)}
            )
        else:
            imports.append(f"from {function.__module__} import {name}")
    text = "\n".join([STUB_HEADER, *dict.fromkeys(imports), f"__all__ = {api.__all__}", *definitions])
    path = ROOT / "frontends" / "twinattn" / framework / "__init__.pyi"
    return path, _tidied(text, path)


def _positional_overloads(definition: ast.FunctionDef, flag: str) -> list[str]:
    """Any argument may come by position, so no TypedDict can list them once."""
    arguments, extended = definition.args, FLASH_ATTN_RESULTS[flag]
    required = len(arguments.args) - len(arguments.defaults)
    results = {"Literal[False]": "Tensor", "Literal[True]": extended, "bool": f"Tensor | {extended}"}
    overloads = []
    for kind, returns in results.items():
        lines = [f"def {definition.name}("]
        for index, x in enumerate(arguments.args):
            parameter = f" {x.arg}: {kind if x.arg == flag else _type_of(x)}{' = ...' * (index >= required)},"
            if not index or len(lines[-1] + parameter) > 110:
                lines.append("   ")
            lines[-1] += parameter
        overloads += ["@overload", *lines, f") -> {returns}: ..."]
    return overloads


def flash_attn_stub() -> tuple[Path, str]:
    api = importlib.import_module("twinattn.compat.flash_attn")
    imports = ["from typing import Literal, overload", ARRAY_IMPORTS["torch"]]
    definitions = ["__version__: str", "# fmt: off"]
    for name in ("install", *api.__all__):
        function = getattr(api, name)
        if flags := inspect.signature(function).parameters.keys() & FLASH_ATTN_RESULTS:
            definitions += _positional_overloads(_definition(function), *flags)
        else:
            imports.append(f"from {function.__module__} import {name} as {name}")
    text = "\n".join([STUB_HEADER, *imports, f"__all__ = {api.__all__}", *definitions, ""])
    path = ROOT / "frontends" / "twinattn" / "compat" / "flash_attn" / "__init__.pyi"
    return path, _tidied(text, path)


def _signature(name: str, function: Function) -> str:
    plain = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    call = name + str(inspect.Signature(plain)).replace("'", '"')
    return textwrap.fill(call, 110, subsequent_indent=" " * (len(name) + 1), break_on_hyphens=False)


def _find(name: str) -> Function:
    module, _, function = name.rpartition(".")
    modules = [importlib.import_module(f"twinattn.{x}") for x in ([module] if module else ARRAY_TYPES)]
    return next(getattr(found, function) for found in modules if hasattr(found, function))


def _entry(name: str) -> str:
    entry, function = ENTRIES[name], _find(name)
    parameters = inspect.signature(function).parameters
    rows = [f"| `{x}` | {entry.arguments[x]} |" for x in parameters if x in entry.arguments]
    if parameters.keys() - entry.arguments.keys():
        rows.append(f"| the others | as in [`{entry.like}`](#{entry.like}) |")
    table = [
        "| argument | meaning |",
        "|---|---|",
        *rows,
        f"| **returns** | {entry.returns.removesuffix('.')} |",
    ]
    # The page describes the usual errors once.
    table += [
        f"| **raises** | `{x}`: {why} |"
        for x, why in entry.raises.items()
        if x not in ("ValueError", "TypeError")
    ]
    signature = f"```text\n{_signature(name.rpartition('.')[2], function)}\n```"
    return "\n\n".join([signature, inspect.cleandoc(entry.about), "\n".join(table)]) + "\n"


def _expressions() -> str:
    names = [f"expr.{name}" for name in importlib.import_module("twinattn.expr").__all__]
    rows = [f"| `{_signature(x[5:], _find(x))}` | {ENTRIES[x].about} |" for x in names if x in ENTRIES]
    return "\n".join(["| function of traced values and Python numbers | gives |", "|---|---|", *rows, ""])


def api_page() -> tuple[Path, str]:
    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}{_expressions() if match[2] == 'twinattn.expr' else _entry(match[2])}{match[3]}"

    path = ROOT / "docs" / "api.md"
    return path, ENTRY_ON_THE_PAGE.sub(filled, path.read_text())


if __name__ == "__main__":
    for path, text in (*map(stub, ARRAY_TYPES), flash_attn_stub(), api_page()):
        path.write_text(text)
