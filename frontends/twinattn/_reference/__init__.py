"""The one text of the API reference. It becomes the docstrings at import, and docs/api.md by a tool."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from twinattn._reference import adapters, attention, drop_ins, expressions, others, transformer_engine
from twinattn._reference.entry import Entry

ENTRIES: dict[str, Entry] = {
    name: entry
    for part in (attention, others, drop_ins, expressions, adapters, transformer_engine)
    for name, entry in part.ENTRIES.items()
}


def meanings(name: str) -> dict[str, str]:
    entry = ENTRIES[name]
    return (meanings(entry.like) if entry.like else {}) | entry.arguments


def _item(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)


def docstring(name: str, function: Callable[..., Any]) -> str:
    entry, known = ENTRIES[name], meanings(name)
    parameters = [parameter for parameter in inspect.signature(function).parameters if parameter in known]
    sections = {
        "Args": [f"{parameter}: {known[parameter]}." for parameter in parameters],
        "Returns": [entry.returns],
        "Raises": [f"{error}: {cause}." for error, cause in entry.raises.items()],
    }
    parts = ["\n".join([f"{title}:", *map(_item, items)]) for title, items in sections.items() if items]
    return "\n\n".join([inspect.cleandoc(entry.about), *parts])


def document(module: Mapping[str, Any], prefix: str = "") -> None:
    """Gives the names in a module's `__all__` their docstrings. `module` is its `globals()`."""
    for name in module["__all__"]:
        if prefix + name in ENTRIES:
            module[name].__doc__ = docstring(prefix + name, module[name])
        if (method := f"{prefix}{name}.forward") in ENTRIES:
            module[name].forward.__doc__ = docstring(method, module[name].forward)
